"""The server under test: its process, and what its health port says."""

import asyncio
import contextlib
import secrets
import signal
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc
import msgspec
import psutil
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from smg_grpc_servicer.flags import SETTINGS_ON_STDIN
from smg_grpc_servicer.proto.status_pb2 import GetStatusRequest, ServerStatus
from smg_grpc_servicer.proto.status_pb2_grpc import StatusStub
from smg_grpc_servicer.selftest import processes
from smg_grpc_servicer.selftest.client import Client
from smg_grpc_servicer.selftest.findings import CheckError
from smg_grpc_servicer.settings import Settings

_LOOPBACK = "127.0.0.1"
_CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.max_receive_message_length", -1),
)
# What a kubelet allows a probe by default.
_PROBE_SECONDS = 1
_SECONDS_TO_EXIT = 30


def on_loopback(settings: Settings) -> Settings:
    """The operator's settings, with ports and a key of the self-test's own."""
    with socket.create_server((_LOOPBACK, 0)) as one, socket.create_server((_LOOPBACK, 0)) as other:
        port, health_port = one.getsockname()[1], other.getsockname()[1]
    return msgspec.structs.replace(
        settings,
        host=_LOOPBACK,
        port=port,
        health_port=health_port,
        metrics_port=None,
        api_key=secrets.token_hex(16),
        admin_api_key=None,
        open_admin="off",
        ssl_certfile=None,
        ssl_keyfile=None,
        ssl_keyfile_password=None,
        ssl_ca_certs=None,
        enable_ssl_refresh=False,
        log_format="text",
        drain_delay=0.0,
        drain_timeout=0.0,
    )


class Server:
    """It can be started again after its end."""

    def __init__(self, settings: Settings, log: Path, say: Callable[[str], None]) -> None:
        self.settings = settings
        self._log = log
        self._say = say
        self._process: asyncio.subprocess.Process | None = None
        # Of all its lives, as far as they were seen.
        self.family: set[psutil.Process] = set()
        self.instance_ids: set[str] = set()
        self._last_phase = ""
        assert settings.health_port
        self._channels = [
            grpc.aio.insecure_channel(settings.address(port), _CHANNEL_OPTIONS)
            for port in (settings.port, settings.health_port)
        ]
        self._metadata = (("authorization", f"Bearer {settings.api_key}"),)
        self.client = Client(self._channels[0], self._metadata)
        log.write_text("")

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.returncode is None

    async def start(self) -> None:
        """Returns once it serves, however long it loads."""
        with self._log.open("a") as log:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "smg_grpc_servicer", "serve", SETTINGS_ON_STDIN),
                stdin=asyncio.subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        assert self._process.stdin is not None
        self._process.stdin.write(msgspec.json.encode(self.settings) + b"\n")
        await self.wait_until_serving()

    async def wait_until_serving(self) -> None:
        await self.wait_for(lambda status: status.phase == "serving")
        self._note_family()
        # A worker hears of it a moment after the supervisor.
        await self.wait_for_probe("readiness", True, self.settings.stall_timeout, serving_port=True)

    async def status(self) -> ServerStatus:
        while True:
            if not self.is_running:
                cause = processes.last_line(self._log).rpartition("error: ")[2]
                raise CheckError(f"the server has exited: {cause}")
            with contextlib.suppress(grpc.RpcError):
                status: ServerStatus = await StatusStub(self._channels[1]).GetStatus(
                    GetStatusRequest(), timeout=_PROBE_SECONDS, metadata=self._metadata
                )
                self.instance_ids.add(status.instance_id)
                if status.phase not in (self._last_phase, "failed"):
                    self._last_phase = status.phase
                    self._say(f"the server is {status.phase}")
                return status
            await asyncio.sleep(processes.LOOK_EVERY)

    async def wait_for(self, holds: Callable[[ServerStatus], object]) -> ServerStatus:
        while not holds(status := await self.status()):  # noqa: ASYNC110 - it is another process
            await asyncio.sleep(processes.LOOK_EVERY)
        return status

    async def wait_for_standby(self) -> None:
        """Its imports would disturb a measurement. A standby that never comes fails no check."""
        status = await self.status()
        if self.settings.standby == "on" and status.recovery.restarts_allowed:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(status.timeouts.restart_seconds):
                    await self.wait_for(lambda status: status.recovery.standby == "ready")

    async def probe(self, service: str, *, serving_port: bool = False) -> bool:
        stub: Any = HealthStub(self._channels[0 if serving_port else 1])
        try:
            reply = await stub.Check(HealthCheckRequest(service=service), timeout=_PROBE_SECONDS)
        except grpc.RpcError:
            return False
        return bool(reply.status == HealthCheckResponse.SERVING)

    async def wait_for_probe(
        self, service: str, passes: bool, seconds: float, *, serving_port: bool = False
    ) -> bool:
        deadline = time.monotonic() + seconds
        while await self.probe(service, serving_port=serving_port) != passes:
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(processes.LOOK_EVERY)
        return True

    async def why_unready(self) -> str:
        verdicts = (await self.status()).verdicts
        return next(each.reason for each in verdicts if each.service == "readiness")

    async def schedulers(self) -> list[psutil.Process]:
        pids = {each.pid for each in (await self.status()).processes if each.role == "scheduler"}
        self._note_family()
        return [each for each in processes.still_running(self.family) if each.pid in pids]

    async def stop(self) -> None:
        """As an operator would, so that what it leaves behind can be seen."""
        if self._process is not None and self.is_running:
            self._note_family()
            self._process.terminate()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), _SECONDS_TO_EXIT)

    async def close(self) -> None:
        await self.stop()
        processes.send_signal(self.family, signal.SIGKILL)
        await processes.survivors(self.family)
        for channel in self._channels:
            await channel.close()

    def _note_family(self) -> None:
        if self._process is not None and self.is_running:
            self.family.update(processes.family_of(self._process.pid))
