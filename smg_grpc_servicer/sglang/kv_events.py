"""Subscribes to each rank's KV-cache event publisher."""

import functools
import logging

import zmq

from smg_grpc_servicer.manager.engine import EngineEvents
from smg_grpc_servicer.manager.zmq_reader import read_forever
from smg_grpc_servicer.sglang.seam import Sglang

logger = logging.getLogger(__name__)

_WILDCARDS = {"tcp://*:": "tcp://127.0.0.1:", "0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


class KvSubscriber:
    """Made before the schedulers publish, so that it misses nothing."""

    def __init__(self, sgl: Sglang, config_json: str | None, rank_count: int) -> None:
        self.sockets: list[zmq.Socket[bytes]] = []
        config = sgl.KVEventsConfig.from_cli(config_json) if config_json else None
        if config is None or config.publisher != "zmq":
            return
        try:
            for rank in range(rank_count):
                endpoint = sgl.ZmqEventPublisher.offset_endpoint_port(config.endpoint, rank)
                self.sockets.append(_subscribe(endpoint, getattr(config, "bind", None)))
        except zmq.ZMQError as error:
            logger.warning(
                "SubscribeKvEvents is off: another collector has the endpoint (%s)", error
            )
            while self.sockets:
                self.sockets.pop().close()

    def start(self, events: EngineEvents) -> None:
        def read_one(rank: int) -> None:
            _topic, number, payload = self.sockets[rank].recv_multipart()
            events.on_kv_events(rank, int.from_bytes(number, "big"), payload)

        for rank, socket in enumerate(self.sockets):
            read_forever(socket, functools.partial(read_one, rank))


def _subscribe(endpoint: str, publisher_binds: bool | None) -> "zmq.Socket[bytes]":
    if publisher_binds is None:
        # SGLang's rule. Otherwise the publisher connects, and expects us to bind.
        publisher_binds = any(mark in endpoint for mark in ("*", "::", "0.0.0.0", "ipc://"))
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.SUB)
    socket.setsockopt(zmq.RCVHWM, 0)
    socket.setsockopt(zmq.IPV6, "[" in endpoint)
    socket.subscribe(b"")
    if not publisher_binds:
        socket.bind(endpoint)
        return socket
    for wildcard, loopback in _WILDCARDS.items():
        endpoint = endpoint.replace(wildcard, loopback)
    socket.connect(endpoint)
    return socket
