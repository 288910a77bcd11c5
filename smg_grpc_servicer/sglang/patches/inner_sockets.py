"""Keeps the sockets between the processes of one node off the network. None has a password."""

import importlib.util
import json
import os
import socket
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from smg_grpc_servicer.sglang.patches.patching import replace, require, wrap
from smg_grpc_servicer.sglang.seam import Sglang

_LOOPBACK = "127.0.0.1"
# As torch has it for a process group.
_RENDEZVOUS_TIMEOUT = timedelta(minutes=30)


def keep_kv_events_local(sgl: Sglang, server_args: Any) -> None:
    """They have the prompts' token ids. Call this before the arguments are published."""
    args = sgl.resolving_view(server_args)
    if args.nnodes > 1 or not args.kv_events_config:
        return
    config = sgl.KVEventsConfig.from_cli(args.kv_events_config)
    if "endpoint" not in config.model_fields_set:
        local = {"endpoint": config.endpoint.replace("*", _LOOPBACK), "bind": True}
        text = json.dumps(local | json.loads(args.kv_events_config))
        sgl.declare_resolution(server_args, __name__, kv_events_config=text)


def keep_inner_sockets_local(args: Any) -> None:
    """For a scheduler."""
    if args.nnodes > 1:
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # That loader gets the weights from another machine, over NCCL.
    if args.load_format != "remote_instance":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if not os.environ.get("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"):
        _bind_the_rendezvous(is_named=bool(args.dist_init_addr))
    _bind_the_expert_store()
    # Where the stages of a prefill pipeline agree. 0.5.21 has no such store.
    stages = "sglang.srt.disaggregation.pp_consensus_store"
    if args.pp_size > 1 and importlib.util.find_spec(stages):
        replace(importlib.import_module(stages), "get_local_ip_auto", lambda: _LOOPBACK)


def _bind_the_rendezvous(*, is_named: bool) -> None:
    import torch.distributed

    store_class = require(torch.distributed, "TCPStore")

    @wrap(torch.distributed, "init_process_group")
    def with_a_bound_store(initialize: Any, *args: Any, **options: Any) -> Any:
        address = urlsplit(options.get("init_method") or "")
        if address.scheme != "tcp":
            return initialize(*args, **options)
        del options["init_method"]
        store = _bound_store(
            store_class,
            host_name=address.hostname if is_named else _LOOPBACK,
            port=address.port,
            world_size=options["world_size"],
            is_master=options["rank"] == 0,
            timeout=options.get("timeout") or _RENDEZVOUS_TIMEOUT,
        )
        return initialize(*args, store=store, **options)


def _bind_the_expert_store() -> None:
    """The further store of --moe-a2a-backend nixl."""
    import torch.distributed
    from sglang.srt.distributed import parallel_state

    @wrap(parallel_state, "_create_global_tcp_store")
    def on_loopback(create: Any, *args: Any, **kwargs: Any) -> None:
        store_class = torch.distributed.TCPStore

        def local_store(**options: Any) -> Any:
            return _bound_store(store_class, **options | {"host_name": _LOOPBACK})

        replace(torch.distributed, "TCPStore", local_store)
        try:
            create(*args, **kwargs)
        finally:
            replace(torch.distributed, "TCPStore", store_class)


def _bound_store(store_class: Any, **options: Any) -> Any:
    """Left to itself, a store listens on all interfaces, whatever host it is given."""
    if options["is_master"]:
        host, port = options["host_name"], options["port"]
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        options["master_listen_fd"] = socket.create_server(address, family=family).detach()
    return store_class(**options)
