"""Our requests and control calls, as SGLang's messages."""

import itertools
from array import array
from typing import Any

from smg_grpc_servicer.errors import invalid
from smg_grpc_servicer.ipc.facts import EngineFacts
from smg_grpc_servicer.ipc.work import Embed, Generate
from smg_grpc_servicer.sglang.patches.continuations import as_return_address
from smg_grpc_servicer.sglang.seam import Sglang
from smg_grpc_servicer.sglang.vision import multimodal_inputs

# Clients name rooms in 32 bits, so rooms above them are free for further samples and for probes.
_ROOM_BITS = 32


class Inputs:
    def __init__(
        self,
        sgl: Sglang,
        facts: EngineFacts,
        tokenizer: Any,
        position_processor: Any,
    ) -> None:
        self._sgl = sgl
        self._facts = facts
        self._tokenizer = tokenizer
        self._position_processor = position_processor
        self._lone_rooms = itertools.count(1 << 48)
        self._hidden_states_mode = True if facts.hidden_states == "full" else "last"

    def request(self, rid: str, work: Generate | Embed, sample: int) -> Any:
        fields = self._generate(work, sample) if isinstance(work, Generate) else self._embed(work)
        sgl, earlier = self._sgl, _earlier_tokens(work, sample)
        kind = sgl.TokenizedGenerateReqInput
        if isinstance(work, Embed):
            kind = sgl.TokenizedEmbeddingReqInput
        is_new = not (work.is_retry or work.is_replay or work.is_warmup)
        return kind(
            rid=rid,
            input_text="",
            http_worker_ipc=None if earlier is None else as_return_address(earlier, is_new=is_new),
            mm_inputs=work.images
            and multimodal_inputs(
                sgl,
                work.images,
                work.input_ids,
                sample,
                self._position_processor,
                self._facts.vision,
            ),
            routed_dp_rank=self._pinned_rank(work),
            lora_id=work.lora_id,
            time_stats=sgl.APIServerReqTimeStats(
                disagg_mode=sgl.DisaggregationMode(self._facts.disaggregation)
            ),
            **fields,
        )

    def probe(self, rid: str, dp_rank: int) -> Any:
        work: Generate | Embed = Embed(input_ids=[0], dp_rank=dp_rank)
        if self._facts.is_generation:
            # The first comes from the prefill: a decode server computes only the second, and
            # only that one is drafted and verified.
            facts = self._facts
            is_whole = facts.disaggregation == "null"
            tokens = (
                2 if facts.disaggregation == "decode" or (facts.speculation and is_whole) else 1
            )
            sampling = {"max_new_tokens": tokens, "temperature": 0.0, "ignore_eos": True}
            work = Generate(input_ids=[0], dp_rank=dp_rank, sampling=sampling)
        request = self.request(rid, work, 0)
        # A busy scheduler drops the probe and echoes only this.
        request.http_worker_ipc = rid
        return request

    def _pinned_rank(self, work: Generate | Embed) -> int | None:
        # The decode server would look for the KV cache on the room's rank.
        has_room = isinstance(work, Generate) and work.bootstrap is not None
        if self._facts.dp_size == 1 or (has_room and self._facts.follows_room):
            return None
        return work.dp_rank

    def _generate(self, work: Generate, sample: int) -> dict[str, Any]:
        interval = self._facts.sending_interval(work)
        sampling = work.sampling_of(sample) | {"stream_interval": interval}
        if (earlier := _earlier_tokens(work, sample)) and self._facts.continues == "unpenalized":
            # Such a scheduler counts towards the minimum as it does for the penalties.
            sampling = sampling | {
                "min_new_tokens": max(0, sampling["min_new_tokens"] - len(earlier))
            }
        fields = {
            "input_ids": array("q", work.input_ids),
            "input_embeds": None,
            "token_type_ids": None,
            "sampling_params": self._sampling(sampling),
            # Otherwise the first token would come only with the fiftieth, and drafts could skip
            # every multiple of the interval.
            "stream": True,
            "return_logprob": work.return_logprob,
            "logprob_start_len": work.logprob_start_len,
            "top_logprobs_num": work.top_logprobs_num,
            "token_ids_logprob": work.token_ids_logprob,
            "return_hidden_states": work.return_hidden_states and self._hidden_states_mode,
            "require_reasoning": work.require_reasoning,
            "custom_logit_processor": work.logit_processor,
            "extra_key": work.cache_key,
        }
        if work.bootstrap is not None:
            fields["bootstrap_host"] = work.bootstrap.host
            fields["bootstrap_port"] = work.bootstrap.port
            fields["bootstrap_room"] = work.bootstrap.room + (sample << _ROOM_BITS)
        elif self._facts.disaggregation != "null":
            fields["bootstrap_host"] = self._sgl.FAKE_BOOTSTRAP_HOST
            fields["bootstrap_room"] = next(self._lone_rooms)
        return fields

    def _embed(self, work: Embed) -> dict[str, Any]:
        ids, types = work.input_ids, work.token_type_ids
        if work.text_pair is not None:
            limit = self._facts.max_input_tokens
            cut = {"truncation": True, "max_length": limit} if self._facts.truncates_input else {}
            encoded = self._tokenizer(
                *work.text_pair, return_token_type_ids=True, verbose=False, **cut
            )
            ids, types = encoded["input_ids"], encoded["token_type_ids"]
            if len(ids) > limit:
                raise invalid(f"texts make {len(ids)} tokens, and the limit is {limit}")
        return {
            "input_ids": array("q", ids),
            # In a batch, either every request has them or none may.
            "token_type_ids": (types or [0] * len(ids)) if self._facts.type_vocab_size else None,
            "sampling_params": self._sampling({"max_new_tokens": 0}),
        }

    def _sampling(self, options: dict[str, Any]) -> Any:
        try:
            params = self._sgl.SamplingParams(**options)
            params.normalize(self._tokenizer)
            params.verify(self._facts.vocab_size)
        except ValueError as error:
            raise invalid(f"sampling_params: {error}") from error
        return params


def _earlier_tokens(work: Generate | Embed, sample: int) -> list[int] | None:
    return work.progress[sample] if isinstance(work, Generate) and work.progress else None
