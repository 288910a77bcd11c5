"""Keepalive, TLS and keys."""

import datetime
import ipaddress
import socket

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from tests.support.calls import completes, failure, generate_request
from tests.support.server import run_cli


def write_certificate(directory, name, password=None):
    """A self-signed one, which is its own authority. Returns the two PEM texts."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(
        subject, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
    )
    certificate = (
        builder.add_extension(names, False)
        .sign(key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )
    encryption = (
        serialization.BestAvailableEncryption(password)
        if password
        else serialization.NoEncryption()
    )
    key_text = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption
    )
    (directory / f"{name}.crt").write_bytes(certificate)
    (directory / f"{name}.key").write_bytes(key_text)
    return certificate, key_text


def tls_flags(directory):
    return "--ssl-certfile", directory / "server.crt", "--ssl-keyfile", directory / "server.key"


def serves(server, *credentials):
    stub = SglangSchedulerStub(
        server.connect(credentials=grpc.ssl_channel_credentials(*credentials))
    )
    try:
        return bool(completes(stub.Generate(generate_request(), timeout=5)))
    except grpc.RpcError as error:
        assert error.code().name == "UNAVAILABLE"  # noqa: PT017
        return False


def test_pings_on_an_idle_connection_get_no_goaway(start):
    """gRPC's default is GOAWAY at the third early ping, whether 30 s or no time lies between."""
    server = start()
    ping, goaway, acknowledged = 6, 7, 1

    def frame(kind, payload=b""):
        return len(payload).to_bytes(3) + bytes([kind, 0, 0, 0, 0, 0]) + payload

    with socket.create_connection(("127.0.0.1", server.port), timeout=5) as connection:
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4))
        incoming = connection.makefile("rb")
        for _ in range(10):
            connection.sendall(frame(ping, bytes(8)))
            while (header := incoming.read(9))[3:5] != bytes([ping, acknowledged]):
                assert header[3] != goaway
                incoming.read(int.from_bytes(header[:3]))
            incoming.read(8)


def test_tls_with_an_encrypted_key_reloads(start, tmp_path):
    old, _ = write_certificate(tmp_path, "server", b"open sesame")
    server = start(
        *tls_flags(tmp_path), "--ssl-keyfile-password", "open sesame", "--enable-ssl-refresh"
    )
    assert server.status().warmup.workers[0].state == "done"
    assert serves(server, old)
    assert failure(server.stream)[0] == "UNAVAILABLE"
    assert run_cli("probe", server.address, "--ca-cert", tmp_path / "server.crt").returncode == 0
    (tmp_path / "server.crt").write_text("half written")
    assert serves(server, old)
    new, _ = write_certificate(tmp_path, "server", b"open sesame")
    assert (serves(server, new), serves(server, old)) == (True, False)


def test_mutual_tls(start, tmp_path):
    root, _ = write_certificate(tmp_path, "server")
    certificate, key = write_certificate(tmp_path, "client")
    strangers_certificate, strangers_key = write_certificate(tmp_path, "stranger")
    server = start(*tls_flags(tmp_path), "--ssl-ca-certs", tmp_path / "client.crt")
    assert serves(server, root, key, certificate)
    assert not serves(server, root)
    assert not serves(server, root, strangers_key, strangers_certificate)


def test_a_wrong_key_password_is_one_line(tmp_path):
    write_certificate(tmp_path, "server", b"open sesame")
    result = run_cli("serve", "--model-path", tmp_path, *tls_flags(tmp_path))
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "wrong password" in result.stderr


def outcome(server, method, key):
    path = f"/{method.containing_service.full_name}/{method.name}"
    call = server.channel.unary_stream(path)(
        b"", metadata=[("authorization", f"Bearer {key}")], timeout=5
    )
    try:
        call.initial_metadata() if method.name == "SubscribeKvEvents" else list(call)
        return "admitted" if call.cancel() or not call.exception() else call.code().name
    except grpc.RpcError as error:
        return (
            error.code().name
            if error.code().name in ("UNAUTHENTICATED", "PERMISSION_DENIED")
            else "admitted"
        )


ADMIN = {"StartProfile", "StopProfile", "LoadLoRAAdapter", "UnloadLoRAAdapter"}
CONTROL = {"FlushCache", *ADMIN}


@pytest.mark.parametrize("keys", [("user",), ("admin",), ("user", "admin")])
def test_which_calls_need_which_key(start, keys):
    variables = {"user": "SMG_SERVICER_API_KEY", "admin": "SMG_SERVICER_ADMIN_API_KEY"}
    server = start(env={variables[key]: f"{key}\n" for key in keys})
    methods = pb.DESCRIPTOR.services_by_name["SglangScheduler"].methods
    assert len(methods) == 15
    for method in methods:
        if method.name in ADMIN and "admin" not in keys:
            assert outcome(server, method, "user") == "PERMISSION_DENIED"
            continue
        needed = "admin" if method.name in CONTROL and "admin" in keys else "user"
        is_open = method.name == "HealthCheck" or needed not in keys
        assert outcome(server, method, "wrong") == ("admitted" if is_open else "UNAUTHENTICATED"), (
            method.name
        )
        assert outcome(server, method, needed) == "admitted"
    if len(keys) == 2:
        as_user = [("authorization", "Bearer user")]
        assert (
            failure(server.stub.FlushCache, common.FlushCacheRequest(), metadata=as_user)[0]
            == "PERMISSION_DENIED"
        )
        assert "UNAUTHENTICATED" in run_cli("status", server.address).stderr
        assert run_cli("status", server.address, "--api-key", "user").returncode == 0
    assert server.check("readiness", server.address)
    assert "Traceback" not in server.log


def test_reflection_lists_each_ports_services(start):
    server = start()

    def services(channel):
        request = reflection_pb2.ServerReflectionRequest(list_services="")
        (response,) = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
            iter([request])
        )
        return {
            service.name.rpartition(".")[2] for service in response.list_services_response.service
        }

    on_both = {"Health", "Status", "Admin", "ServerReflection"}
    assert services(server.health_channel) == on_both
    assert services(server.channel) == {"SglangScheduler", "Streams", *on_both}
