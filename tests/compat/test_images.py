"""A tiny random Qwen2-VL on two tensor-parallel ranks, with a /dev/shm of its own to fill."""

import contextlib
import os
from pathlib import Path

import pytest
import torch
from PIL import Image
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from transformers import AutoProcessor, Qwen2VLForConditionalGeneration

from smg_grpc_servicer.ipc import calls
from tests.support.calls import completes, failure, generate_request
from tests.support.models import retrained, tiny_qwen_vl
from tests.support.namespaces import needs_unshare, with_own_shm
from tests.support.readers import Reader, stays_live_until_read
from tests.support.server import CLI, Server
from tests.support.waiting import wait_until

pytestmark = needs_unshare
TOKENS = 5


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--model-path", tiny_qwen_vl(), "--tp-size", 2)
    flags += ("--warmup-features", "on", "--open-admin", "on", "--standby", "off")
    with Server(
        tmp_path_factory.mktemp("vision"),
        *flags,
        command=(*with_own_shm("256m"), *CLI, "serve"),
        env={"SGLANG_TORCH_PROFILER_DIR": "/dev/shm"},
    ) as server:
        server.shm = Path(f"/proc/{server.process.pid}/root/dev/shm")
        yield server.wait_ready()


@pytest.fixture(autouse=True)
def _leaves_no_segment(server):
    yield
    wait_until(lambda: not list(server.shm.glob("smg_image_*")))
    assert server.check("readiness")


def prepare(*colours):
    images = [Image.new("RGB", (56 * (n + 1), 84), colour) for n, colour in enumerate(colours)]
    text = "Look: " + "<|vision_start|><|image_pad|><|vision_end|>" * len(images) + " is"
    return AutoProcessor.from_pretrained(tiny_qwen_vl())(
        text=[text], images=images, return_tensors="pt"
    )


def reference(inputs):
    model = Qwen2VLForConditionalGeneration.from_pretrained(tiny_qwen_vl()).eval()
    with torch.no_grad():
        return model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[
            0, -TOKENS:
        ].tolist()


def image_request(inputs, tokens=TOKENS, **fields):
    def tensor(name):
        values = inputs[name].numpy()
        return pb.TensorData(data=values.tobytes(), shape=values.shape, dtype=str(values.dtype))

    ids = inputs["input_ids"][0].tolist()
    starts = [position + 1 for position, token in enumerate(ids) if token == 50259]
    lengths = (inputs["image_grid_thw"].prod(-1) // 4).tolist()
    mm_inputs = pb.MultimodalInputs(
        pixel_values=tensor("pixel_values"),
        model_specific_tensors={"image_grid_thw": tensor("image_grid_thw")},
        mm_placeholders=[
            {"offset": at, "length": n} for at, n in zip(starts, lengths, strict=True)
        ],
    )
    return generate_request(ids, tokens, mm_inputs=mm_inputs, **fields)


@contextlib.contextmanager
def filled(server, but_for):
    filler = server.shm / "filler"
    with filler.open("wb") as file:
        stats = os.statvfs(server.shm)
        os.posix_fallocate(file.fileno(), 0, stats.f_bavail * stats.f_frsize - but_for)
    try:
        yield
    finally:
        filler.unlink()


def answers(server, request):
    return [list(each.output_ids) for each in completes(server.stub.Generate(request, timeout=60))]


def test_shared_memory_and_inline_give_the_tokens_of_transformers(server):
    inputs = prepare("red")
    expected = reference(inputs)
    assert server.stub.GetModelInfo(pb.GetModelInfoRequest()).supports_vision
    assert answers(server, image_request(inputs)) == [expected]
    wait_until(lambda: server.metric("image_requests_total", transport="shared_memory") == 1)

    assert server.stub.FlushCache(common.FlushCacheRequest()).success
    with filled(server, but_for=8 << 20):
        (complete,) = completes(server.stub.Generate(image_request(inputs)))
    assert (list(complete.output_ids), complete.cached_tokens) == (expected, 0)
    wait_until(lambda: server.metric("image_requests_total", transport="inline_shm_full") == 1)


def test_the_prefix_cache_tells_images_apart(server):
    red, blue = prepare("red"), prepare("blue")
    assert reference(red) != reference(blue)
    assert [answers(server, image_request(each)) for each in (red, blue)] == [
        [reference(red)],
        [reference(blue)],
    ]


def test_an_image_stays_cached_when_a_second_is_added(server):
    first, both = prepare("orange"), prepare("orange", "purple")
    assert answers(server, image_request(first)) == [reference(first)]
    request = image_request(both)
    (complete,) = completes(server.stub.Generate(request))
    assert list(complete.output_ids) == reference(both)
    span = request.mm_inputs.mm_placeholders[0]
    assert complete.cached_tokens > span.offset + span.length


def test_warm_up_sends_two_sizes_of_image(server):
    assert {"image", "larger image"} <= set(server.status().warmup.workers[0].steps_run)


def test_two_images_and_three_samples(server):
    inputs = prepare("green", "white")
    assert answers(server, image_request(inputs, sampling={"n": 3})) == [reference(inputs)] * 3


def test_a_slow_rank_still_gets_its_bytes(server):
    inputs = prepare("yellow")
    with server.frozen("scheduler", 1):
        kept, cancelled = (server.stub.Generate(image_request(inputs)) for _ in range(2))
        wait_until(lambda: len(list(server.shm.glob("smg_image_*"))) == 2)
        cancelled.cancel()
        wait_until(lambda: server.metric("requests_in_flight") == 1)
    assert list(completes(kept)[0].output_ids) == reference(inputs)


def test_a_missing_segment_fails_that_request_only(server):
    with server.frozen("manager"):
        stream = server.stub.Generate(image_request(prepare("black")))
        wait_until(lambda: list(server.shm.glob("smg_image_*")))[0].unlink()
        bystander = server.stream()
    assert failure(list, stream)[0] == "INTERNAL"
    assert completes(bystander)[0].completion_tokens == 4


def test_tensors_that_do_not_fit_the_model_are_refused(server):
    request = image_request(prepare("red"))
    rows, width = request.mm_inputs.pixel_values.shape
    request.mm_inputs.pixel_values.shape[:] = [rows * 2, width // 2]
    code, details = failure(server.stub.Generate, request)
    assert (code, f"must be [{rows}, {width}]" in details) == ("INVALID_ARGUMENT", True)


@pytest.mark.parametrize(("pixel", "words"), [("nan", "must be finite"), (1e38, "give logits")])
def test_pixels_that_give_nan_fail_their_own_request(server, pixel, words):
    inputs = prepare("red")
    inputs["pixel_values"][0] = float(pixel)
    request = image_request(inputs, sampling={"temperature": 0.7, "top_p": 0.9})
    code, details = failure(server.stub.Generate, request)
    assert (code, words in details) == ("INVALID_ARGUMENT", True)
    assert answers(server, image_request(prepare("pink"))) == [reference(prepare("pink"))]


def test_both_ranks_give_up_on_a_slow_constraint_together(server):
    code, details = failure(server.stream, tokens=40, sampling={"regex": r"(\w+ ?){1,50}\."})
    assert (code, "too costly" in details) == ("FAILED_PRECONDITION", True)
    assert server.generate().completion_tokens == 4


def test_a_profile_on_a_full_disk_fails_its_call(server):
    request = common.StartProfileRequest(output_dir="/dev/shm/profile", with_stack=False)
    assert server.stub.StartProfile(request).success
    server.generate()
    with filled(server, but_for=0):
        reply = server.stub.StopProfile(common.StopProfileRequest())
    assert (reply.success, "No space left on device" in reply.message) == (False, True)
    assert server.stub.StartProfile(request).success
    assert server.stub.StopProfile(common.StopProfileRequest()).success


def test_vision_markers_without_an_image_are_only_text(server):
    assert server.generate([50259, 50257, 50260, 50259]).completion_tokens == 4
    request = image_request(prepare("red"))
    request.tokenized.input_ids.extend([50259, 50258, 50259])
    assert failure(server.stub.Generate, request)[0] == "INVALID_ARGUMENT"


def test_image_streams_outlive_a_rank_and_the_new_engine_has_the_newest_weights(server, tmp_path):
    request = image_request(prepare("red", "blue"), 120, sampling={"n": 2})
    old = answers(server, request)
    server.admin(calls.UpdateWeights(retrained(tiny_qwen_vl(), tmp_path / "new")))
    expected = answers(server, request)
    assert expected != old
    reader = Reader(server.stub.Generate(request, timeout=300))
    wait_until(lambda: len(reader.tokens()) > 3)
    server.kill(position=1)
    stays_live_until_read(server, [reader], 200)
    assert [list(each.output_ids) for each in reader.completes()] == expected
    wait_until(lambda: server.metric("requests_resumed_total") == 1)
    assert "starts anew" not in server.log
