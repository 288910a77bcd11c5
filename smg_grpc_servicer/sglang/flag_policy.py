"""What becomes of the flags that only SGLang's own front end reads, since we replace it.

A test finds these flags in SGLang's source, and fails on one that no list here has.
"""

import logging
from collections.abc import Mapping
from typing import Any

import msgspec

from smg_grpc_servicer.errors import NEEDS_ONE_NODE, FatalError
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.sglang import versions
from smg_grpc_servicer.sglang.seam import Sglang

logger = logging.getLogger(__name__)

# Besides those that `serve` parses itself.
ACTED_ON = (
    *("limit_mm_data_per_request", "max_host_loras", "max_loaded_loras", "gc_threshold"),
    *("tokenizer_worker_num", "smg_http_sidecar_port", "grpc_mode", "smg_grpc_mode"),
    *("preferred_sampling_params", "served_model_name", "enable_nccl_nvls"),
    *("bucket_e2e_request_latency", "bucket_inter_token_latency", "bucket_time_to_first_token"),
)

_NEEDS_ITS_SERVER = "needs SGLang's own server"
_ELASTIC = "is not supported: an inactive rank would be taken for a hung one"
REFUSED = {
    **dict.fromkeys(
        (
            *("encoder_only", "language_only", "use_ray", "sidecar", "warmups"),
            "enable_elastic_expert_backup",
            "remote_instance_weight_loader_start_seed_via_transfer_engine",
        ),
        _NEEDS_ITS_SERVER,
    ),
    **dict.fromkeys(("elastic_ep_backend", "max_ep_size"), _ELASTIC),
    "checkpoint_engine_wait_weights_before_ready": (
        f"{_NEEDS_ITS_SERVER}: this one would serve the placeholder weights"
    ),
}

# An operator would believe that these shape the prompt, or guard something. By each, the router's
# flag for the same purpose, if it has one.
THE_ROUTERS_WORK = {
    "chat_template": "--chat-template",
    "hf_chat_template_name": "--chat-template",
    "tool_server": "--mcp-config-path",
    "allowed_media_domains": "--mm-allowed-media-domains",
    "allow_private_media_hosts": "--mm-allow-private-media-hosts",
    **dict.fromkeys(
        (
            *("completion_template", "default_chat_template_kwargs", "trust_request_chat_template"),
            *("inkling2_tool_call_author_name_mode", "mm_process_config"),
            *("allow_local_media_files", "allowed_local_media_paths"),
            *("media_url_max_file_size_mb", "media_url_timeout"),
        ),
        "",
    ),
}

WITHOUT_EFFECT = {
    "the router parses tool calls, and has a flag of this name": ("tool_call_parser",),
    "the router tokenizes": (
        *("detokenizer_worker_num", "enable_dynamic_batch_tokenizer"),
        *("dynamic_batch_tokenizer_batch_size", "dynamic_batch_tokenizer_batch_timeout"),
        *("enable_tokenizer_batch_encode", "disable_tokenizer_batch_decode"),
    ),
    "the router fetches and prepares media": (
        *("enable_token_space_processor", "mm_io_worker_num", "mm_processor_worker_num"),
        *("mm_preprocess_cache_size_mb", "trust_mm_content_hashes"),
        *("enable_mm_global_cache", "mm_global_cache_backend", "enable_prefix_mm_cache"),
        *("encoder_bootstrap_port", "encoder_register_urls", "keep_mm_feature_on_device"),
        *("asr_max_buffer_seconds", "asr_max_concurrent_sessions"),
    ),
    "they belong to SGLang's own HTTP or gRPC server": (
        *("enable_http2", "http2_initial_connection_window_size", "http2_max_concurrent_streams"),
        *("enable_http_worker_reuseport", "fastapi_root_path", "log_level_http"),
        *("uvicorn_access_log_exclude_prefixes", "grpc_port", "grpc_response_timeout_secs"),
        *("grpc_worker_threads", "sidecar_args", "batch_notify_size", "enable_cache_report"),
        *("enable_response_store", "incremental_streaming_output", "return_input_ids"),
        *("return_output_ids", "stream_response_default_include_usage", "default_priority_value"),
        *("checkpoint_prepare_on_startup", "delete_ckpt_after_loading"),
        "debug_tensor_dump_input_file",
    ),
    "the request log goes to standard error": ("log_requests_target",),
    "SGLang's request dumps and these of its front-end metrics do not exist here": (
        *("crash_dump_folder", "export_metrics_to_file", "export_metrics_to_file_dir"),
        *("generation_tokens_buckets", "prompt_tokens_buckets"),
        *("tokenizer_metrics_allowed_custom_labels", "tokenizer_metrics_custom_labels_header"),
        "gc_warning_threshold_secs",
    ),
}


def refuse_rust_server(environment: Mapping[str, str]) -> None:
    if environment.get("SGLANG_RUST_SERVER", "").lower() in ("1", "true", "yes", "y"):
        raise FatalError("SGLANG_RUST_SERVER makes the schedulers serve by themselves: unset it")


def check_flags(sgl: Sglang, server_args: Any) -> None:
    """Raises FatalError for a flag that we cannot honour, and warns of those without effect."""
    defaults = sgl.ServerArgs(model_path=server_args.model_path)
    given = {
        field.name
        for field in msgspec.structs.fields(server_args)
        if getattr(server_args, field.name) != getattr(defaults, field.name)
    }
    for name, reason in REFUSED.items():
        if name in given:
            raise FatalError(f"{_option(name)} {reason}")
    for name, routers in THE_ROUTERS_WORK.items():
        if name in given:
            option = _option(f"no_{name}" if getattr(server_args, name) is False else name)
            advice = f"give the router its {routers}" if routers else "the router has no such flag"
            raise FatalError(
                f"{option} would change nothing, since the router builds prompts and fetches "
                f"media. Leave it out: {advice}"
            )
    if server_args.weight_cache_mode == "daemon":
        raise FatalError("--weight-cache-mode daemon needs the command `smg-servicer serve`")
    for reason, names in WITHOUT_EFFECT.items():
        if ignored := [_option(name) for name in names if name in given]:
            logger.warning("ignoring %s: %s", ", ".join(ignored), reason)


def check_restarts(server_args: Any, settings: Settings) -> None:
    for_restarts = {
        "--engine-restarts": settings.engine_restarts,
        "--queue-while-recovering on": settings.queues_while_recovering,
        "--weight-cache-mode daemon": settings.weight_cache_mode == "daemon",
    }
    for option, is_given in for_restarts.items():
        if is_given and server_args.nnodes > 1:
            raise FatalError(f"{option} {NEEDS_ONE_NODE}")
    if settings.queues_while_recovering and server_args.disaggregation_mode != "null":
        raise FatalError(
            "--queue-while-recovering on is not for a prefill or decode server: "
            "its peer would not wait with it"
        )


def check_speculation(args: Any) -> None:
    """Of the resolved arguments."""
    algorithm = args.speculative_algorithm
    if algorithm and not versions.can_guard(algorithm):
        raise FatalError(
            f"--speculative-algorithm {algorithm} needs SGLang 1.0: in this version, NaN or a "
            "costly constraint could not be kept from the rest of its batch"
        )


def _option(name: str) -> str:
    return "--" + name.replace("_", "-")
