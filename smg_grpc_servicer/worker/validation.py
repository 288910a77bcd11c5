"""Turns a client's request into work that is safe for a scheduler, or refuses it."""

from collections.abc import Sequence
from dataclasses import dataclass

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.errors import invalid
from smg_grpc_servicer.ipc.facts import EngineFacts
from smg_grpc_servicer.ipc.work import Bootstrap, Embed, Generate
from smg_grpc_servicer.limits.checks import check_range, check_size, checked_token_ids
from smg_grpc_servicer.limits.preferred import with_preferred
from smg_grpc_servicer.limits.sampling import sample_count, sampling_options
from smg_grpc_servicer.limits.truncation import kept_ranges
from smg_grpc_servicer.worker.images import validate_images
from smg_grpc_servicer.worker.retokenizing import retokenized

MAX_ID_CHARACTERS = 1024
# Texts are tokenized in the request manager, which must not be kept from its other work.
_MAX_CHARACTERS_PER_TOKEN = 16
_BYTES_PER_LOGPROB = 8
# A float in a Python list.
_BYTES_PER_HIDDEN_VALUE = 32


def validate_generate(
    request: pb.GenerateRequest,
    facts: EngineFacts,
    max_output_bytes: int,
    *,
    is_warmup: bool = False,
) -> Generate:
    """Our own warm-up needs no peer, and takes no preferred values."""
    if not facts.is_generation:
        raise invalid("Generate needs a generation model, and this one embeds: use Embed")
    if request.input_embeds:
        raise invalid("input_embeds is not supported: it is unsafe in a batch with token prompts")
    if request.custom_logit_processor and not facts.runs_logit_processors:
        raise invalid("custom_logit_processor needs --enable-custom-logit-processor")
    ids = _prompt(request, facts, [range(facts.max_input_tokens)])
    longest = min(facts.context_length, facts.max_sequence_tokens or facts.context_length)
    params = request.sampling_params
    if facts.preferred_sampling and not is_warmup:
        params = with_preferred(params, facts.preferred_sampling)
    work = Generate(
        caller_id=_caller_id(request.request_id),
        samples=sample_count(params),
        input_ids=ids,
        images=validate_images(request, ids, facts),
        sampling=sampling_options(params, facts, longest - len(ids)),
        stream=request.stream,
        return_hidden_states=request.return_hidden_states,
        require_reasoning=request.require_reasoning,
        logit_processor=request.custom_logit_processor or None,
        lora_id=request.lora_id or None,
        bootstrap=None if is_warmup else _bootstrap(request, facts),
    )
    if request.HasField("data_parallel_rank"):
        work.dp_rank = _rank(request.data_parallel_rank, facts)
    _add_logprob_options(work, request, facts, max_output_bytes)
    if work.return_hidden_states:
        _check_hidden_states(work, facts, max_output_bytes)
    return work


def validate_embed(request: pb.EmbedRequest, facts: EngineFacts) -> Embed:
    if facts.is_generation:
        raise invalid("Embed needs an embedding model: start the server with --is-embedding")
    work = Embed(caller_id=_caller_id(request.request_id), input_ids=[])
    # This field has no presence, so 0 has to mean "any rank".
    work.dp_rank = _rank(request.data_parallel_rank, facts) or None
    if request.texts:
        work.text_pair = _text_pair(request, facts)
        return work
    ids, kept = request.tokenized.input_ids, [range(facts.max_input_tokens)]
    if not request.token_type_ids and not request.HasField("mm_inputs"):
        text, limit = request.tokenized.original_text, facts.max_input_tokens
        if own := retokenized(text, ids, facts.tokenizer_dir, limit):
            work.input_ids = checked_token_ids("original_text", own, facts.vocab_size, limit)
            return work
    if facts.truncates_input and len(ids) > facts.max_input_tokens:
        kept = kept_ranges(ids[:], frozenset(facts.framing_token_ids), facts.max_input_tokens)
    work.input_ids = _prompt(request, facts, kept)
    work.images = validate_images(request, work.input_ids, facts)
    if request.token_type_ids:
        work.token_type_ids = _token_types(request, kept, facts)
    return work


@dataclass(frozen=True)
class Revalidator:
    """Gives a request's work again, by the facts that it once passed under."""

    facts: EngineFacts
    max_output_bytes: int

    def __call__(self, message: bytes) -> Generate | Embed:
        if not self.facts.is_generation:
            return validate_embed(pb.EmbedRequest.FromString(message), self.facts)
        return validate_generate(
            pb.GenerateRequest.FromString(message), self.facts, self.max_output_bytes
        )


def _caller_id(request_id: str) -> str:
    check_size("request_id", len(request_id), MAX_ID_CHARACTERS, "characters")
    return request_id


def _rank(rank: int, facts: EngineFacts) -> int:
    check_range("data_parallel_rank", rank, 0, facts.dp_size - 1)
    return rank


def _prompt(
    request: pb.GenerateRequest | pb.EmbedRequest, facts: EngineFacts, kept: list[range]
) -> list[int]:
    """`kept` is what remains of it under --allow-auto-truncate."""
    ids: Sequence[int] = request.tokenized.input_ids
    if not ids:
        raise invalid("tokenized.input_ids is empty, and needs at least 1 token")
    if facts.truncates_input and not request.HasField("mm_inputs"):
        ids = _take(ids, kept)
    return checked_token_ids("tokenized.input_ids", ids, facts.vocab_size, facts.max_input_tokens)


def _take(values: Sequence[int], kept: list[range]) -> list[int]:
    return [value for part in kept for value in values[part.start : part.stop]]


def _add_logprob_options(
    work: Generate, request: pb.GenerateRequest, facts: EngineFacts, max_output_bytes: int
) -> None:
    prompt_tokens, vocab_size = len(work.input_ids), facts.vocab_size
    check_range("logprob_start_len", request.logprob_start_len, -1, prompt_tokens)
    asked = checked_token_ids(
        "token_ids_logprob", request.token_ids_logprob, vocab_size, vocab_size
    )
    if not request.return_logprob:
        # The router forwards a `top_logprobs` that its client sent without `logprobs`.
        if asked:
            raise invalid("token_ids_logprob needs return_logprob")
        return
    check_range("top_logprobs_num", request.top_logprobs_num, 0, vocab_size)
    work.return_logprob = True
    work.logprob_start_len = request.logprob_start_len
    work.top_logprobs_num = request.top_logprobs_num
    work.token_ids_logprob = asked or None
    # A scheduler builds a prompt's logprobs in one step, while every other request waits. It
    # gathers those of new tokens until it sends them, and only then can they be counted.
    scored = prompt_tokens - request.logprob_start_len if request.logprob_start_len >= 0 else 0
    held = min(work.sampling["max_new_tokens"], facts.sending_interval(work))
    values = (scored + max(held, 1)) * (1 + request.top_logprobs_num + len(asked)) * work.samples
    if values * _BYTES_PER_LOGPROB > max_output_bytes:
        raise invalid(
            f"top_logprobs_num and token_ids_logprob ask for {values} logprobs before the "
            f"scheduler sends any, and the limit is {max_output_bytes // _BYTES_PER_LOGPROB}"
        )


def _check_hidden_states(work: Generate, facts: EngineFacts, max_output_bytes: int) -> None:
    if facts.hidden_states == "none" and facts.speculation:
        raise invalid(
            "return_hidden_states needs --enable-return-hidden-states, and no speculative decoding "
            f"but single-layer EAGLE. This server runs {facts.speculation}"
        )
    if facts.hidden_states == "none":
        raise invalid("return_hidden_states needs --enable-return-hidden-states")
    # Checked beforehand: a scheduler sends all of them again with every token.
    positions = len(work.input_ids) + work.sampling["max_new_tokens"]
    vectors = work.samples * (positions if facts.hidden_states == "full" else 1)
    limit = max_output_bytes // (facts.hidden_size * _BYTES_PER_HIDDEN_VALUE)
    if vectors > limit:
        raise invalid(
            f"return_hidden_states asks for up to {vectors} vectors, and the limit is {limit}: "
            "lower max_new_tokens, or raise --max-output-mib"
        )


def _bootstrap(request: pb.GenerateRequest, facts: EngineFacts) -> Bootstrap | None:
    params = request.disaggregated_params
    if not params.bootstrap_host:
        if facts.needs_bootstrap or params.bootstrap_room:
            raise invalid(
                "disaggregated_params needs bootstrap_host and bootstrap_room "
                f"(this server's disaggregation mode is {facts.disaggregation})"
            )
        return None
    if facts.disaggregation == "null":
        raise invalid("disaggregated_params needs a server started with --disaggregation-mode")
    check_size("disaggregated_params.bootstrap_host", len(params.bootstrap_host), 255, "characters")
    check_range("disaggregated_params.bootstrap_port", params.bootstrap_port, 0, 65535)
    check_range("disaggregated_params.bootstrap_room", params.bootstrap_room, 0, 2**31 - 1)
    return Bootstrap(params.bootstrap_host, params.bootstrap_port or None, params.bootstrap_room)


def _token_types(request: pb.EmbedRequest, kept: list[range], facts: EngineFacts) -> list[int]:
    if len(request.token_type_ids) != len(request.tokenized.input_ids):
        raise invalid(
            f"token_type_ids has {len(request.token_type_ids)} entries, and needs one for each of "
            f"the {len(request.tokenized.input_ids)} tokens"
        )
    types = _take(request.token_type_ids, kept)
    for extreme in (min(types), max(types)):
        check_range("token_type_ids", extreme, 0, max(facts.type_vocab_size - 1, 0))
    return types


def _text_pair(request: pb.EmbedRequest, facts: EngineFacts) -> tuple[str, str]:
    if not request.is_cross_encoder or len(request.texts) != 2:
        raise invalid("texts needs is_cross_encoder and exactly 2 entries: a query and a document")
    if request.tokenized.input_ids or request.token_type_ids or request.HasField("mm_inputs"):
        raise invalid("texts cannot be combined with tokenized, token_type_ids or mm_inputs")
    if not facts.has_tokenizer:
        raise invalid("texts cannot be used under --skip-tokenizer-init")
    query, document = request.texts
    limit = facts.max_input_tokens * _MAX_CHARACTERS_PER_TOKEN
    if facts.truncates_input and (query or document):
        # Either text alone still has more tokens than can be kept.
        return query[:limit], document[:limit]
    check_range("the length of texts", len(query) + len(document), 1, limit)
    return query, document
