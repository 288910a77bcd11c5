"""What a server was asked to do. The supervisor shares one copy with all of its processes."""

import msgspec

from smg_grpc_servicer.patch_table import OPTIONAL

_USUAL_RESTARTS = 3
_LATENCY_BUCKETS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.25, 0.3, 0.5, 0.6),
    *(1.0, 2.0, 2.5, 5.0, 10.0, 20.0, 30.0, 40.0, 60.0, 80.0, 160.0, 320.0),
)


class Settings(msgspec.Struct, kw_only=True, frozen=True):
    host: str = "127.0.0.1"
    port: int = 30000
    # 0 lets the kernel choose, and None turns the port off.
    metrics_port: int | None = 30001
    health_port: int | None = 30002
    workers: int = 1
    node_rank: int = 0
    log_level: str = "info"
    log_format: str = "text"
    log_requests: bool = False
    log_requests_level: int = 0
    log_requests_format: str = "text"
    enable_metrics: bool = False
    latency_buckets: tuple[float, ...] = _LATENCY_BUCKETS
    cache_dir: str | None = None

    stall_timeout: float = 10.0
    hang_timeout: float = 180.0
    # These four are None unless given. Read them through `health.time_limits`.
    control_timeout: float | None = None
    resume_timeout: float | None = None
    restart_timeout: float | None = None
    warmup_timeout: float | None = None
    # The least that a restart is given by default. Tests scale it down.
    least_restart_timeout: float = 120.0
    drain_delay: float = 0.0
    drain_timeout: float = 60.0

    # None allows the usual number wherever restarts work. Read it through `restarts_allowed`.
    engine_restarts: int | None = None
    queue_while_recovering: str = "off"
    release_on_stall: str = "off"
    standby: str = "on"
    weight_cache_mode: str = "off"
    # None stands for the host's name.
    node_name: str | None = None

    skip_server_warmup: bool = False
    warmup_budget: float = 60.0
    warmup_image: str = "on"
    warmup_features: str = "auto"
    warmup_prompt_lengths: list[int] | None = None
    warmup_batch_sizes: list[int] | None = None

    max_inflight_requests: int = 8192
    max_paused_requests: int = 1024
    max_message_mib: int = 256
    max_output_mib: int = 64
    image_transport: str = "auto"

    api_key: str | None = None
    admin_api_key: str | None = None
    open_admin: str = "off"
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_keyfile_password: str | None = None
    enable_ssl_refresh: bool = False

    # Read it through `patches`.
    disable_patches: tuple[str, ...] = ()

    # "module:function" of the launcher behind the engine interface. Tests put a double here.
    engine: str = "smg_grpc_servicer.sglang.launch:launch"
    # What is left of the command line and of the --config file, for SGLang to parse.
    engine_argv: list[str] = []
    engine_config: dict[str, object] = {}
    # Set when SGLang parsed the command line: an inherited descriptor that holds its result.
    engine_args_fd: int | None = None

    @property
    def tick(self) -> float:
        """Seconds between two reports, or two verdicts."""
        return min(0.25, self.stall_timeout / 10)

    @property
    def patches(self) -> dict[str, bool]:
        """Whether each is on. A misspelt name raises, where a set would say no."""
        return {name: name not in self.disable_patches for name in OPTIONAL}

    @property
    def request_lines_format(self) -> str:
        return "json" if self.log_format == "json" else self.log_requests_format

    @property
    def is_follower(self) -> bool:
        return self.node_rank > 0

    @property
    def queues_while_recovering(self) -> bool:
        return self.queue_while_recovering == "on"

    def restarts_allowed(self, nodes: int) -> int:
        """In an hour."""
        if self.engine_restarts is not None:
            return self.engine_restarts
        return _USUAL_RESTARTS if nodes == 1 and not self.is_follower else 0

    def address(self, port: int, host: str | None = None) -> str:
        host = host or self.host
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
