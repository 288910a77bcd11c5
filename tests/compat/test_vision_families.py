"""Tiny random Gemmas, which attend both ways within an image, and a family that is refused.

tests/full has every family.
"""

import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.support.calls import failure
from tests.support.image_chats import (
    Chat,
    ask_together_and_alone,
    chats_cut_everywhere,
    check_a_cached_part_of_an_image,
    picture,
)
from tests.support.router import Router
from tests.support.server import Server
from tests.support.vision_models import tiny_gemma3_mm, tiny_gemma4, tiny_pixtral

CHUNK = 24


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Started together, since a start keeps only one core busy."""
    directory = tmp_path_factory.mktemp("families")
    flags = ("--limit-mm-data-per-request", '{"image": 2}', "--enable-multimodal")
    # With a pool for the windows, only the last tokens of a prompt would stay cached.
    flags += ("--chunked-prefill-size", CHUNK, "--disable-hybrid-swa-memory")
    with (
        Server(directory, "--model-path", tiny_gemma3_mm(), *flags) as gemma3,
        Server(directory, "--model-path", tiny_gemma4()) as gemma4,
        Server(directory, "--model-path", tiny_pixtral()) as pixtral,
    ):
        yield {tiny_gemma3_mm: gemma3, tiny_gemma4: gemma4, tiny_pixtral: pixtral}


def test_images_give_the_tokens_of_transformers(servers):
    folder = tiny_gemma3_mm()
    chats = [Chat(folder, "Look: ", *map(picture, seeds)) for seeds in ([1], [2], [1, 3])]
    assert len({tuple(chat.tokens) for chat in chats}) == 3
    server = servers[tiny_gemma3_mm].wait_ready()
    assert "image" in server.status().warmup.workers[0].steps_run
    answers = [chat.ask(server) for chat in chats]
    first = chats[2].spans()[0]
    assert answers[2].cached_tokens >= first["offset"] + first["length"]

    code, details = failure(server.stub.Generate, Chat(folder, *[picture(1)] * 3).request())
    assert (code, "--limit-mm-data-per-request" in details) == ("INVALID_ARGUMENT", True)
    args = server.stub.GetServerInfo(pb.GetServerInfoRequest()).server_args
    assert (args["mm_item_limits"], args["supports_vision"]) == ("image=2", True)


def test_neither_a_chunk_nor_the_cache_cuts_an_images_attention_short(servers):
    server = servers[tiny_gemma3_mm].wait_ready()
    ask_together_and_alone(server, chats_cut_everywhere(tiny_gemma3_mm(), CHUNK))
    check_a_cached_part_of_an_image(server, tiny_gemma3_mm())


def test_gemma_4_through_the_router(servers, tmp_path):
    chat = Chat(tiny_gemma4(), "Look: ", picture(1, 200, 90), " and ", picture(2))
    server = servers[tiny_gemma4].wait_ready()
    with Router(tmp_path, f"grpc://{server.address}", "--model-path", tiny_gemma4()) as router:
        chat.ask_through(router.wait_ready())


def test_a_family_that_we_cannot_serve_is_text_only_and_says_so(servers):
    reason = "this server cannot pass images to LlavaForConditionalGeneration"
    server = servers[tiny_pixtral].wait_ready()
    assert server.generate().completion_tokens == 4
    assert f"WARNING serving text only: {reason}" in server.log
    assert not server.stub.GetModelInfo(pb.GetModelInfoRequest()).supports_vision
    request = Chat(tiny_gemma3_mm(), picture(1)).request()
    assert failure(server.stub.Generate, request) == ("INVALID_ARGUMENT", reason)
