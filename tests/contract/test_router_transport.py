"""The router's gaps. If one of these fails, docs/router.md is out of date."""

from tests.contract.test_transport import tls_flags, write_certificate
from tests.support.router import Router
from tests.support.waiting import wait_until


def test_the_router_sends_no_bearer_token(start, tmp_path):
    server = start("--api-key", "key")
    with Router(tmp_path, f"grpc://{server.address}", "--api-key", "key"):
        wait_until(lambda: 'code="UNAUTHENTICATED",method="GetModelInfo"' in server.scrape(), 30)
        assert 'code="OK",method="GetModelInfo"' not in server.scrape()


def test_the_router_speaks_plaintext_even_to_a_grpcs_url(start, tmp_path):
    write_certificate(tmp_path, "server")
    server = start(*tls_flags(tmp_path))
    with Router(tmp_path, f"grpcs://{server.address}", "--ca-cert-paths", tmp_path / "server.crt"):
        wait_until(lambda: "WRONG_VERSION_NUMBER" in server.log, 30)
        assert 'method="HealthCheck"' not in server.scrape()
