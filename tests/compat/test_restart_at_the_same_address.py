"""A replica ends and starts again behind the real router, which must forget its old cache."""

import json

import pytest
from smg_grpc_proto.generated import common_pb2 as common

from tests.support.calls import failure
from tests.support.faults import FaultyServer
from tests.support.models import distilgpt2, greedy_reference, reference_model, tiny_gpt2
from tests.support.router import Router
from tests.support.server import free_ports, nothing_left_of
from tests.support.waiting import wait_until


@pytest.mark.long
def test_the_watchdog_ends_a_replica_and_the_router_resyncs_with_the_next(tmp_path):
    port = free_ports()
    kv_events = json.dumps({"publisher": "zmq", "endpoint": f"ipc://{tmp_path}/kv"})

    def start(*flags):
        flags += ("--model-path", tiny_gpt2(), "--served-model-name", "tiny", "--port", port)
        return FaultyServer(tmp_path, *flags, "--kv-events-config", kv_events, port=port)

    def subscribe(server, cursor):
        request = common.SubscribeKvEventsRequest(start_sequence_number=cursor)
        return server.stub.SubscribeKvEvents(request, timeout=20)

    def applied():
        return router.metric("smg_kv_event_batches_total", "applied")

    flags = ("--policy", "cache_aware", "--model-path", distilgpt2())
    # The one real scheduler of the tests that runs without overlap on a single rank.
    with (
        start(
            "--disable-overlap-schedule", "--watchdog-timeout", 3, "--engine-restarts", 0
        ) as first,
        Router(tmp_path, f"grpc://{first.wait_ready().address}", *flags) as router,
    ):
        router.wait_ready()
        expected = greedy_reference(reference_model(tiny_gpt2()), [5, 6, 7], 4)
        assert list(first.generate([5, 6, 7]).output_ids) == expected
        old_cursor = next(subscribe(first, 0)).sequence_number
        wait_until(applied)
        with nothing_left_of(first):
            first.inject(blocks=True)
            assert failure(first.stream)[0] == "UNAVAILABLE"
            assert first.wait_exit() == 1
        assert first.log.endswith(
            "error: scheduler dp0 tp0 pp0 finished no step within SGLang's --watchdog-timeout\n"
        )

        before = applied()
        with start() as second:
            second.wait_ready()
            # More batches than the first ever published, so that its cursor would be a valid one.
            for token in range(100, 120):
                second.generate([token] * 3, 1)
            assert failure(subscribe, second, old_cursor)[0] == "OUT_OF_RANGE"
            wait_until(lambda: router.metric("smg_kv_event_resyncs_total", "out_of_range"), 60)
            wait_until(lambda: applied() >= before + 10)
            assert router.metric("smg_kv_event_batches_total", "load_only")
