"""A chat with images: as transformers answers it, as a gRPC request, and through the router."""

import base64
import copy
import functools
import io
import itertools
import random
import urllib.error

import pytest
import torch
from PIL import Image
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.calls import completes, generate_request
from tests.support.waiting import wait_until

TOKENS = 5
# Causal attention within an image, or another image, moves a logprob by far more.
TOLERANCE = 2e-3


def picture(seed, width=56, height=56):
    """Squares of random colours, so that the order of an image's patches matters."""
    squares = Image.frombytes("RGB", (4, 4), random.Random(seed).randbytes(48))
    return squares.resize((width, height), Image.Resampling.NEAREST)


def tensor_data(tensor):
    data = tensor.contiguous().view(torch.uint8).numpy().tobytes()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return pb.TensorData(data=data, shape=tensor.shape, dtype=dtype)


@functools.cache
def _load(folder):
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype="float32").eval()
    return model, AutoProcessor.from_pretrained(folder)


class Chat:
    """One message, whose parts are texts and pictures."""

    def __init__(self, folder, *parts):
        self.folder, self.parts = folder, parts
        self.model, self.processor = _load(folder)
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in parts
        ]
        text = self.processor.apply_chat_template([{"role": "user", "content": content}])
        pictures = [part for part in parts if not isinstance(part, str)]
        self.inputs = self.processor(
            text=[text], images=[pictures] if pictures else None, return_tensors="pt"
        )
        self.ids = self.inputs["input_ids"][0].tolist()
        self.tokens, self.logprobs = self._answer()

    def _answer(self):
        output = self.model.generate(
            # Llama 4's processor gives bfloat16.
            **copy.copy(self.inputs).to(torch.float32),
            max_new_tokens=TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        logprobs = [step[0].log_softmax(-1).max().item() for step in output.logits]
        return output.sequences[0, len(self.ids) :].tolist(), logprobs

    def spans(self):
        spans, offset = [], 0
        for token, run in itertools.groupby(self.ids):
            length = len(list(run))
            if token == self.model.config.image_token_id:
                spans.append({"offset": offset, "length": length})
            offset += length
        return spans

    def request(self, **fields):
        if "pixel_values" in self.inputs:
            extras = {
                name: tensor_data(tensor)
                for name, tensor in self.inputs.items()
                if name.startswith("image_")
            }
            fields["mm_inputs"] = pb.MultimodalInputs(
                pixel_values=tensor_data(self.inputs["pixel_values"]),
                model_specific_tensors=extras,
                mm_placeholders=self.spans(),
            )
        return generate_request(self.ids, TOKENS, return_logprob=True, **fields)

    def check(self, stream):
        """That a server's answer is that of transformers. Returns its `complete`."""
        (complete,) = completes(stream)
        assert list(complete.output_ids) == self.tokens
        logprobs = list(complete.output_logprobs.token_logprobs)
        assert logprobs == pytest.approx(self.logprobs, abs=TOLERANCE)
        return complete

    def ask(self, server):
        return self.check(server.stub.Generate(self.request(), timeout=120))

    def post(self, router, name=None):
        return router.post(
            "/v1/chat/completions",
            model=name or self.folder,
            messages=[{"role": "user", "content": list(map(as_content, self.parts))}],
            max_tokens=TOKENS,
            temperature=0,
            logprobs=True,
            skip_special_tokens=False,
            # For some families the router would take the whole answer for reasoning.
            separate_reasoning=False,
        )

    def ask_through(self, router, name=None, tolerance=TOLERANCE):
        try:
            reply = self.post(router, name)
        except urllib.error.HTTPError as error:
            pytest.fail(f"{error.code}: {error.read().decode()}")
        (choice,) = reply["choices"]
        assert reply["usage"]["prompt_tokens"] == len(self.ids)
        # The router holds back a last token that is only part of a character.
        is_partial = self.processor.decode(self.tokens).endswith("\N{REPLACEMENT CHARACTER}")
        shown = TOKENS - is_partial
        assert choice["message"]["content"] == self.processor.decode(self.tokens[:shown]), choice
        logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
        assert logprobs == pytest.approx(self.logprobs[:shown], abs=tolerance)

    def refusal_of(self, router, name=None):
        """The status and the body of the router's error."""
        with pytest.raises(urllib.error.HTTPError) as caught:
            self.post(router, name)
        return caught.value.code, caught.value.read().decode()


def ask_in_one_batch(server, chats):
    with server.frozen("scheduler"):
        streams = [server.stub.Generate(chat.request(), timeout=120) for chat in chats]
        wait_until(lambda: server.metric("requests_in_flight") >= len(chats))
    return [chat.check(stream) for chat, stream in zip(chats, streams, strict=True)]


def chats_cut_everywhere(folder, chunk):
    """Moves two images along the prompt, so that chunks would end at all kinds of places."""
    return [Chat(folder, "Only text")] + [
        Chat(folder, f"{words}" + " a" * words, picture(words), picture(0), " well?")
        for words in range(0, chunk + 8, chunk // 6)
    ]


def ask_together_and_alone(server, chats):
    ask_in_one_batch(server, chats[::2])
    for chat in chats[1::2]:
        chat.ask(server)


def check_a_cached_part_of_an_image(server, folder):
    chat = Chat(folder, "Cached: ", picture(7))
    chat.ask(server)
    (span,) = chat.spans()
    # The cache is used only up to the first prompt token that needs a logprob.
    middle = span["offset"] + span["length"] // 2
    complete = chat.check(server.stub.Generate(chat.request(logprob_start_len=middle)))
    assert span["offset"] < complete.cached_tokens <= middle


def as_content(part):
    if isinstance(part, str):
        return {"type": "text", "text": part}
    file = io.BytesIO()
    part.save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}
