"""Finds the names of `seam.py` in the installed SGLang, and knows how its versions differ."""

import dataclasses
import importlib
import logging
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from smg_grpc_servicer.errors import FatalError, one_line
from smg_grpc_servicer.sglang.seam import ImageAttention, Sglang
from smg_grpc_servicer.shm.semaphores import keep_semaphore_names

logger = logging.getLogger(__name__)

TESTED_VERSIONS = ("0.5.21", "0.5.23", "1.0.1")


def installed_version() -> str:
    try:
        return metadata.version("sglang")
    except metadata.PackageNotFoundError:
        raise FatalError("SGLang is not installed: install the `sglang` extra") from None


def warn_if_untested(version: str) -> None:
    if version not in TESTED_VERSIONS:
        logger.warning("SGLang %s is untested; tested are %s", version, ", ".join(TESTED_VERSIONS))


def unsupported(error: Exception) -> str:
    return (
        f"SGLang {installed_version()} is not supported ({one_line(error)}); "
        f"tested are {', '.join(TESTED_VERSIONS)}"
    )


def import_sglang() -> Sglang:
    """Resolve every name now, so that none is found missing after the model has loaded."""
    keep_semaphore_names()
    found = Sglang(**_resolve_all(Sglang))
    if not hasattr(found.Engine, "_launch_scheduler_processes"):
        raise FatalError(unsupported(AttributeError("no Engine._launch_scheduler_processes")))
    return found


def import_image_attention() -> ImageAttention | None:
    if installed_version().startswith("0."):
        return None
    return ImageAttention(**_resolve_all(ImageAttention))


def _resolve_all(seam: type[Sglang | ImageAttention]) -> dict[str, Any]:
    try:
        return {each.name: _resolve(each) for each in dataclasses.fields(seam)}
    except (ImportError, AttributeError) as error:
        raise FatalError(unsupported(error)) from error


def _resolve(field: "dataclasses.Field[Any]") -> Any:
    if module := field.metadata.get("module"):
        return importlib.import_module(f"sglang.srt.{module}")
    return _find(field.name, field.metadata["homes"])


def _find(name: str, modules: tuple[str, ...]) -> Any:
    for module in modules:
        path = f"sglang.srt.{module}"
        try:
            return getattr(importlib.import_module(path), name)
        except AttributeError:
            continue
        except ModuleNotFoundError as error:
            if not f"{path}.".startswith(f"{error.name}."):
                raise
    raise ImportError(f"no {name} in sglang.srt.{modules[0]}")


def resolve_parsers(sgl: Sglang, server_args: Any, version: str) -> None:
    args = sgl.resolving_view(server_args)
    if version != "0.5.21" or "auto" in (args.reasoning_parser, args.tool_call_parser):
        sgl.resolve_auto_parsers(server_args)


def usual_variables(version: str) -> dict[str, str]:
    if version.startswith("0."):
        return {"SGLANG_DISABLE_OUTLINES_DISK_CACHE": "0", "SGLANG_USE_CUDA_IPC_TRANSPORT": "0"}
    return {"TORCH_DIST_USE_NCCL2": "0"}


def starts_attention_ranks_itself(version: str) -> bool:
    """0.5.21 leaves the ranks of DP attention to the controller."""
    return version != "0.5.21"


def replays_penalties() -> bool:
    """0.5.x counts only the tokens since a request last entered a batch."""
    return not installed_version().startswith("0.")


def pauses_pipelines() -> bool:
    return not installed_version().startswith("0.")


def triton_has_two_sided_windows() -> bool:
    return installed_version() != "0.5.21"


def verify_step_class() -> type[Any] | None:
    """Where 1.0 edits a verify step's logits, for every speculative algorithm."""
    if installed_version().startswith("0."):
        return None
    return _imported("sampling.sampling_pipeline", "VerifyStep").VerifyStep  # type: ignore[no-any-return]


def modules_that_verify() -> list[Any]:
    """For 0.5.x."""
    names = ("eagle_worker_common", "ngram_worker")
    return [_imported(f"speculative.{name}", "eagle_sample") for name in names]


def can_guard(speculative_algorithm: str) -> bool:
    """0.5.x verifies the drafts of the other algorithms in code of their own."""
    by_a_tree = ("EAGLE", "EAGLE3", "FROZEN_KV_MTP", "STANDALONE", "NGRAM")
    return not installed_version().startswith("0.") or speculative_algorithm in by_a_tree


def tree_mask_builder() -> tuple[Any, str]:
    module, name = "sampling.grammar_mask", "_generate_token_bitmask"
    if installed_version().startswith("0."):
        module, name = "speculative.spec_utils", "generate_token_bitmask"
    return _imported(module, name), name


def prefetch_weights(server_args: Any) -> None:
    """SGLang's launcher does this under SGLANG_ENABLE_WEIGHT_PAGE_CACHE_PREFETCH. 0.5.x cannot."""
    if not installed_version().startswith("0."):
        name = "maybe_start_weight_page_cache_prefetch"
        getattr(_imported("utils.weight_page_cache_prefetch", name), name)(server_args)


def _imported(module: str, for_name: str) -> Any:
    try:
        _find(for_name, (module,))
    except ImportError as error:
        raise FatalError(unsupported(error)) from error
    return importlib.import_module(f"sglang.srt.{module}")


def is_paused(scheduler: Any) -> bool:
    state = getattr(scheduler, "pause_state", None)
    return bool(scheduler._engine_paused if state is None else state.paused)


def chunks_need_the_cache() -> bool:
    """0.5.21 repeats a chunk for ever if its request stays out of the prefix cache."""
    return installed_version() == "0.5.21"


def is_middle_chunk(batch: Any, req: Any) -> bool:
    """Whether more of the request's prompt is to come after this batch's step."""
    if hasattr(req, "inflight_middle_chunks"):
        return bool(req.inflight_middle_chunks > 0)
    return req is batch.chunked_req


def is_all_greedy(sampling_info: Any) -> bool:
    if hasattr(sampling_info, "facts"):
        return bool(sampling_info.facts.all_greedy)
    return bool(sampling_info.is_all_greedy)


def freeze_gc_request(sgl: Sglang, thresholds: list[int] | None) -> Any:
    request = sgl.FreezeGCReq()
    if hasattr(request, "gc_threshold"):
        request.gc_threshold = thresholds
    return request


def has_dp_ranks(args: Any) -> bool:
    """For use before the arguments are published."""
    return bool(args.dp_size > 1 or (getattr(args, "attn_dp_size", None) or 1) > 1)


def max_adapters(args: Any) -> int | None:
    limit: int | None = getattr(args, "max_host_loras", getattr(args, "max_loaded_loras", None))
    return limit


def dp_rank_count(sgl: Sglang) -> int:
    parallel = sgl.get_parallel()
    return int(getattr(parallel, "num_dp_ranks", None) or parallel.dp_size)


def token_id_limit(model_config: Any) -> int:
    return int(getattr(model_config, "token_id_vocab_size", model_config.vocab_size))


def longest_prompt(scheduler_info: dict[str, Any]) -> int:
    """0.5.x refuses a prompt of exactly its `max_req_input_len`."""
    inclusive = "max_req_len" in scheduler_info
    return int(scheduler_info["max_req_input_len"]) - (0 if inclusive else 1)


def new_tokens(batch: Any) -> Iterator[list[int]]:
    if not hasattr(batch, "output_ids_flat"):
        return map(list, batch.output_ids)
    flat, offsets = batch.output_ids_flat.tolist(), batch.output_ids_offsets
    return map(flat.__getitem__, map(slice, offsets, offsets[1:]))


def rows_with_counts(batch: Any, tokens: list[list[int]]) -> list[int]:
    """The rows that can change a request's prompt counts, besides its last."""
    if hasattr(batch, "request_stats"):
        return [row for row, stats in enumerate(batch.request_stats or ()) if stats is not None]
    return [row for row, total in enumerate(batch.completion_tokens) if total == len(tokens[row])]


def prompt_counts(batch: Any, row: int) -> tuple[int | None, int]:
    """Prompt tokens, where the row tells them, and how many of them were cached."""
    if not hasattr(batch, "request_stats"):
        return batch.prompt_tokens[row], batch.cached_tokens[row]
    stats = batch.request_stats[row] if batch.request_stats else None
    return (None, 0) if stats is None else (stats.prompt_tokens, stats.cached_tokens)


def output_time_stats_class() -> Any:
    """Of 1.0, which sends a request's timings only with its counts."""
    name = "SchedulerOutputTimeStats"
    return getattr(_imported("observability.req_time_stats", name), name)


def queue_seconds(batch: Any, row: int) -> float | None:
    """As patches/queue_times.py sends them."""
    if not hasattr(batch, "request_stats"):
        return batch.time_stats[row] if isinstance(batch.time_stats, list) else None
    stats = batch.request_stats[row] if batch.request_stats else None
    return None if stats is None else float(stats.time_stats.queue_time)


def retractions(batch: Any, row: int) -> int:
    if not hasattr(batch, "request_stats"):
        return int(batch.retraction_counts[row]) if batch.retraction_counts else 0
    stats = batch.request_stats[row] if batch.request_stats else None
    return 0 if stats is None else int(stats.retraction_count)


def cache_sources(batch: Any, row: int) -> dict[str, int] | None:
    if hasattr(batch, "request_stats"):
        stats = batch.request_stats[row] if batch.request_stats else None
        details = stats and stats.cached_tokens_details
    else:
        details = batch.cached_tokens_details and batch.cached_tokens_details[row]
    return {key: n for key, n in details.items() if isinstance(n, int)} if details else None


def embedding(batch: Any, row: int) -> Any:
    tensors = getattr(batch, "tensor_embeddings", None)
    return batch.embeddings[row] if not tensors or tensors[row] is None else tensors[row].tolist()


class _ExplicitPools:
    def get_mha_kv_pool_cls(self) -> Any:
        return _find("MHATokenToKVPool", ("mem_cache.memory_pool",))

    def get_paged_allocator_cls(self) -> Any:
        def allocator(size: int, page_size: int, **options: Any) -> Any:
            if page_size == 1:
                return _find("TokenToKVPoolAllocator", ("mem_cache.allocator",))(size, **options)
            paged = _find("PagedTokenToKVPoolAllocator", ("mem_cache.allocator",))
            return paged(size, page_size=page_size, **options)

        return allocator


def platform_mixins() -> tuple[type, ...]:
    """0.5.21 has no default KV pool for an out-of-tree platform."""
    return (_ExplicitPools,) if installed_version() == "0.5.21" else ()
