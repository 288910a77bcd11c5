"""What the real router can and cannot do with our keys and TLS."""

from tests.contract.test_transport import tls_flags, write_certificate
from tests.support.router import Router
from tests.support.waiting import wait_until


def test_the_router_sends_no_bearer_token(start, tmp_path):
    """If this fails, a newer router does, and docs/compatibility.md is out of date."""
    server = start("--api-key", "key")
    with Router(tmp_path, f"grpc://{server.address}", "--api-key", "key"):
        wait_until(lambda: 'code="UNAUTHENTICATED",method="GetModelInfo"' in server.scrape(), 30)
        assert 'code="OK",method="GetModelInfo"' not in server.scrape()


def test_the_router_reaches_us_over_tls(start, tmp_path):
    write_certificate(tmp_path, "server")
    server = start(*tls_flags(tmp_path))
    with Router(tmp_path, f"grpcs://{server.address}", "--ca-cert-paths", tmp_path / "server.crt"):
        wait_until(lambda: 'code="OK",method="GetModelInfo"' in server.scrape(), 15)
