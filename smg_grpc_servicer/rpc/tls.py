"""Server credentials from SGLang's ssl flags."""

import logging
import os
import ssl
from pathlib import Path

import grpc

from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.settings import Settings

logger = logging.getLogger(__name__)


def check_tls_files(settings: Settings) -> None:
    """gRPC itself would only fail every handshake, without saying why."""
    if settings.ssl_certfile is None:
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        password = settings.ssl_keyfile_password or ""
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password)
    except OSError as error:
        raise FatalError(
            f"cannot use --ssl-certfile {settings.ssl_certfile} with --ssl-keyfile "
            f"{settings.ssl_keyfile} (unreadable, not a pair, or a wrong password): {error}"
        ) from None
    if settings.ssl_ca_certs is not None:
        try:
            context.load_verify_locations(settings.ssl_ca_certs)
        except OSError as error:
            raise FatalError(
                f"cannot use --ssl-ca-certs {settings.ssl_ca_certs}: {error}"
            ) from None


class Credentials:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._seen = self._file_versions()
        self.for_server = grpc.dynamic_ssl_server_credentials(
            self._load(),
            self._reload,  # type: ignore[arg-type]  # The stubs forget that it may return None.
            require_client_authentication=bool(settings.ssl_ca_certs),
        )

    def _reload(self) -> grpc.ServerCertificateConfiguration | None:
        """gRPC calls this before each handshake. None keeps the certificate in use."""
        if not self._settings.enable_ssl_refresh:
            return None
        try:
            versions = self._file_versions()
            if versions == self._seen:
                return None
            self._seen = versions
            configuration = self._load()
        except (FatalError, OSError) as error:
            logger.warning("keeping the old TLS certificate: %s", error)
            return None
        logger.info("reloaded the TLS certificate")
        return configuration

    def _file_versions(self) -> list[tuple[int, int, int]]:
        settings = self._settings
        paths = filter(None, (settings.ssl_keyfile, settings.ssl_certfile, settings.ssl_ca_certs))
        return [(stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in map(os.stat, paths)]

    def _load(self) -> grpc.ServerCertificateConfiguration:
        settings = self._settings
        check_tls_files(settings)
        key = Path(str(settings.ssl_keyfile)).read_bytes()
        if settings.ssl_keyfile_password and b"ENCRYPTED" in key:
            key = _decrypt(key, settings.ssl_keyfile_password)
        chain = Path(str(settings.ssl_certfile)).read_bytes()
        roots = Path(settings.ssl_ca_certs).read_bytes() if settings.ssl_ca_certs else None
        return grpc.ssl_server_certificate_configuration([(key, chain)], roots)


def _decrypt(key: bytes, password: str) -> bytes:
    # Imported here: it would cost every worker several MiB.
    from cryptography.hazmat.primitives import serialization

    return serialization.load_pem_private_key(key, password.encode()).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
