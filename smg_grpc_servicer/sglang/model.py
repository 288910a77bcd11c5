"""The model's true facts, from its configuration and from the loaded schedulers."""

import functools
import json
import logging
import os
import re
import socket
from typing import Any, Literal
from urllib.parse import urlsplit

import msgspec

from smg_grpc_servicer.errors import one_line
from smg_grpc_servicer.ipc.facts import EngineFacts, SeriesLayout, Tracing, Vision
from smg_grpc_servicer.ipc.files import Files
from smg_grpc_servicer.limits.kv_pool import less_the_decode_reserve, longest_sequence
from smg_grpc_servicer.limits.preferred import check_preferred, parse_preferred
from smg_grpc_servicer.sglang import llama4_tower, versions
from smg_grpc_servicer.sglang.checkpoint_config import ServedConfig
from smg_grpc_servicer.sglang.embedding_model import declared_modules, is_classifier, longest_input
from smg_grpc_servicer.sglang.seam import Sglang
from smg_grpc_servicer.sglang.vision import describe_vision, load_position_processor
from smg_grpc_servicer.sglang.vision_families import NoImagesError
from smg_grpc_servicer.weights.survey import survey_model

logger = logging.getLogger(__name__)

# Any other text can hold a key, a password, or a URL with either, so it is not reported.
_PUBLIC_TEXT_ARGS = frozenset(
    (
        *("attention_backend", "device", "disaggregation_mode", "disaggregation_transfer_backend"),
        *("dtype", "grammar_backend", "host", "kv_cache_dtype", "load_balance_method"),
        *("load_format", "model_path", "quantization", "reasoning_parser", "revision"),
        *("sampling_backend", "schedule_policy", "served_model_name", "speculative_algorithm"),
        *("tokenizer_mode", "tokenizer_path", "tool_call_parser", "weight_version"),
    )
)
_SECRET_NAME = re.compile(r"(^|_)(key|password|secret|credentials?|watermark)(_|$)")
_URL_SECRETS = re.compile(r"(?<=://)[^/@]*@|\?.*$")


class _WorstCaseTokenizer:
    """SGLang asks a front end's tokenizer only how many tokens a stop string can span. A model
    may spell it byte by byte, so that is the right answer, and it saves the tokenizer's memory."""

    def encode(self, text: str, add_special_tokens: bool) -> bytes:
        return text.encode()


class Model:
    def __init__(self, sgl: Sglang, server_args: Any, version: str) -> None:
        self._sgl = sgl
        self._server_args = server_args
        self._version = version
        self._vision: Vision | None = None
        self.args = sgl.resolving_view(server_args)
        self.config = sgl.ModelConfig.from_server_args(server_args)
        llama4_tower.fetch_index(self.config, self.args.revision)
        given = self.args.preferred_sampling_params or {}
        self._preferred: dict[str, Any] = json.loads(given) if isinstance(given, str) else given
        self._preferred_params = parse_preferred(self._preferred)
        check_preferred(self._preferred_params, self._early_facts())
        self.served_config = ServedConfig(
            self._local_folder(self.args.model_path),
            type(self.config.hf_config),
            json.loads(self.args.json_model_override_args or "{}"),
        )
        self.tokenizer: Any = None
        self.special_tokens: dict[str, Any] = {}
        self.position_processor: Any = None
        self._text_only_reason = ""

    def load_preprocessors(self) -> None:
        args = self.args
        if args.node_rank > 0:
            return
        if self.config.is_generation and not args.skip_tokenizer_init:
            self.tokenizer = _WorstCaseTokenizer()
        elif not args.skip_tokenizer_init:
            self.tokenizer = self._sgl.get_tokenizer(
                args.tokenizer_path,
                tokenizer_mode=args.tokenizer_mode,
                trust_remote_code=args.trust_remote_code,
                revision=args.revision,
            )
        if self.config.is_multimodal:
            self._load_vision()

    def _load_vision(self) -> None:
        sgl, args, hf_config = self._sgl, self.args, self.config.hf_config

        # On demand: only a model that needs it for its positions may fail for want of it.
        @functools.cache
        def hf_processor() -> Any:
            return sgl.get_processor(
                args.tokenizer_path,
                trust_remote_code=args.trust_remote_code,
                revision=args.revision,
            )

        try:
            self._vision = describe_vision(sgl, args, self.config, hf_processor)
        except NoImagesError as error:
            self._text_only_reason = str(error)
            logger.warning("serving text only: %s", self._text_only_reason)
            return
        if self.config.model_is_mrope:
            self.position_processor = load_position_processor(
                sgl, self._server_args, hf_config, hf_processor()
            )

    def survey(self) -> Files:
        args, config = self.args, self.config
        numerics = {
            "dtype": str(config.dtype),
            "quantization": config.quantization,
            "kv_cache_dtype": args.kv_cache_dtype,
            "overrides": json.loads(args.json_model_override_args or "{}"),
            "is_random": args.load_format == "dummy",
        }
        is_local = os.path.exists(args.model_path)
        model = (
            os.path.abspath(args.model_path) if is_local else self._local_folder(args.model_path)
        )
        tokenizer = self._local_folder(args.tokenizer_path)
        return survey_model(model, tokenizer, json.dumps(numerics, sort_keys=True))

    def _early_facts(self) -> EngineFacts:
        """Enough to judge sampling parameters by, before a load that may take minutes."""
        args, config = self.args, self.config
        return EngineFacts(
            sglang_version=self._version,
            device=args.device,
            dp_size=1,
            is_generation=config.is_generation,
            vocab_size=versions.token_id_limit(config),
            context_length=config.context_len,
            max_input_tokens=config.context_len,
            max_total_tokens=config.context_len,
            has_tokenizer=not args.skip_tokenizer_init,
            has_grammar=not args.skip_tokenizer_init and args.grammar_backend != "none",
        )

    @property
    def tracing(self) -> Tracing | None:
        if not self.args.enable_trace:
            return None
        named = getattr(self.args, "otlp_service_name", None)
        service_name = named or os.environ.get("OTEL_SERVICE_NAME", "sglang")
        return Tracing(self.args.otlp_traces_endpoint, service_name)

    def facts(self, scheduler_info: dict[str, Any], max_running: int | None) -> EngineFacts:
        args, config = self.args, self.config
        known = self._known_args(scheduler_info, max_running)
        batch_limits = (max_running, args.max_running_requests, args.max_queued_requests)
        return msgspec.structs.replace(
            self._early_facts(),
            dp_size=known["dp_size"],
            pipeline_stages=args.pp_size,
            nodes=args.nnodes,
            rendezvous=_reached_at(args.dist_init_addr) if args.node_rank > 0 else None,
            max_total_tokens=known["max_total_tokens"],
            **self._length_limits(scheduler_info),
            max_batch=min(filter(None, batch_limits), default=None),
            type_vocab_size=getattr(config.hf_config, "type_vocab_size", 0),
            disaggregation=args.disaggregation_mode,
            needs_bootstrap=args.disaggregation_mode != "null"
            and args.disaggregation_transfer_backend != "fake",
            vision=self._vision,
            text_only_reason=self._text_only_reason,
            follows_room=args.disaggregation_mode == "prefill"
            and args.load_balance_method == "follow_bootstrap_room",
            speculation=args.speculative_algorithm or "",
            continues=self._continues(),
            preferred_sampling=self._preferred_params.SerializeToString(),
            truncates_input=args.allow_auto_truncate,
            framing_token_ids=self._framing_tokens(),
            hidden_states=self._hidden_states(),
            hidden_size=config.hidden_size,
            runs_logit_processors=args.enable_custom_logit_processor,
            has_lora=bool(args.enable_lora),
            max_adapters=versions.max_adapters(args),
            tracing=self.tracing,
            tokenizer_dir=self._local_folder(args.tokenizer_path),
            series=self._series_layout(),
            model_info=self._model_info(),
            server_args=self._reported_args() | known,
        )

    def _known_args(
        self, scheduler_info: dict[str, Any], max_running: int | None
    ) -> dict[str, Any]:
        """The arguments whose values are known only now."""
        ranks = versions.dp_rank_count(self._sgl)
        # A load sample has one rank's share, and the router takes this for the whole server.
        running = max_running * ranks if max_running else self.args.max_running_requests
        return {
            "context_length": self.config.context_len,
            "dp_size": ranks,
            "is_embedding": not self.config.is_generation,
            "max_running_requests": running,
            "max_total_tokens": scheduler_info["max_total_num_tokens"],
            "vocab_size": versions.token_id_limit(self.config),
        }

    def _length_limits(self, scheduler_info: dict[str, Any]) -> dict[str, Any]:
        prompt = versions.longest_prompt(scheduler_info)
        # Where the cache is sharded over ranks, it holds more than one rank reports.
        pool = max(scheduler_info["max_total_num_tokens"], prompt)
        sequence = longest_sequence(pool, self.args.page_size or 1)
        if self.args.disaggregation_mode == "decode":
            sequence = less_the_decode_reserve(sequence, self.args.num_reserved_decode_tokens)
        if self.args.speculative_algorithm:
            # A draft reaches past the last token. The cache holds that of the next step too.
            drafted = max(
                self._sgl.compute_num_reserved_tokens(), self.args.speculative_num_draft_tokens
            )
            sequence = min(sequence - 2 * drafted, self.config.context_len - drafted)
        if modules := declared_modules(self.config):
            prompt = min(prompt, longest_input(modules, self.config, self.args))
        return {
            "max_input_tokens": min(prompt, sequence - 1),
            "max_sequence_tokens": sequence,
            "stream_interval": self.args.stream_interval,
            "unstreamed_interval": self._sgl.envs.SGLANG_FORCE_STREAM_INTERVAL.get(),
        }

    def _continues(self) -> Literal["all", "unpenalized", "none"]:
        # A diffusion model's tokens depend on a block that is under way.
        if self.args.dllm_algorithm:
            return "none"
        return "all" if versions.replays_penalties() else "unpenalized"

    def _framing_tokens(self) -> list[int]:
        tokens = {token for name, token in self.special_tokens.items() if name != "pad_token_id"}
        return sorted(token for token in tokens if token is not None)

    def _hidden_states(self) -> Literal["none", "last", "full"]:
        args = self.args
        # The others keep none, or those of rejected drafts, or those of another layer.
        if args.speculative_algorithm not in (None, "EAGLE") or args.enable_multi_layer_eagle:
            return "none"
        mode = self._sgl.get_server_return_hidden_states_mode()
        return "full" if mode.is_full() else "last" if mode.need_capture() else "none"

    def _reported_args(self) -> dict[str, Any]:
        """SGLang's public arguments, and the hints that the router reads beside them."""
        reported = public_args(self._server_args.resolved_dict())
        if reported.get("attn_dp_size", 1) > 1:
            # Our `dp_size` counts these ranks already, and the router would multiply the two.
            del reported["attn_dp_size"]
        parser = self.args.reasoning_parser
        most_images = self._vision.max_images if self._vision else None
        hints = {
            "pairing_protocol": os.environ.get("SMG_PAIRING_PROTOCOL", "").strip(),
            "mm_item_limits": "" if most_images is None else f"image={most_images}",
            "engine_reasoning_parser": parser,
            "constrained_decoding_start": "after_reasoning" if parser else "first_token",
        }
        reported["supports_vision"] = self._vision is not None
        return reported | {name: hint for name, hint in hints.items() if hint}

    def _model_info(self) -> dict[str, Any]:
        args, config = self.args, self.config
        preferred = self._preferred
        defaults = config.get_default_sampling_params() | preferred
        architectures = list(config.hf_config.architectures or ())
        # Every configuration has two default labels, so only the architecture tells.
        labels = config.hf_config.id2label if is_classifier(config) else {}
        return {
            "model_path": _without_url_secrets(args.model_path),
            "tokenizer_path": _without_url_secrets(args.tokenizer_path),
            "served_model_name": _without_url_secrets(args.served_model_name),
            "weight_version": args.weight_version,
            "model_type": config.hf_config.model_type,
            "architectures": architectures,
            "eos_token_ids": sorted(config.hf_eos_token_id or ()),
            "pad_token_id": self._special_token("pad_token_id"),
            "bos_token_id": self._special_token("bos_token_id"),
            "id2label_json": json.dumps(labels) if labels else "",
            "num_labels": len(labels),
            "preferred_sampling_params": json.dumps(preferred) if preferred else "",
            "default_sampling_params_json": json.dumps(defaults) if defaults else "",
        }

    def _special_token(self, name: str) -> int:
        """-1 where the model has none, since 0 is a token."""
        for token in (
            getattr(self.config.hf_text_config, name, None),
            self.special_tokens.get(name),
        ):
            if isinstance(token, int):
                return token
        return -1

    def _series_layout(self) -> SeriesLayout:
        args, mode = self.args, self.args.disaggregation_mode
        labels = {
            "model_name": _without_url_secrets(args.served_model_name),
            "engine_type": "unified" if mode == "null" else mode,
        }
        return SeriesLayout(
            labels | (args.extra_metric_labels or {}),
            args.bucket_time_to_first_token,
            args.bucket_inter_token_latency,
            args.bucket_e2e_request_latency,
        )

    def _local_folder(self, path: str) -> str | None:
        from huggingface_hub import try_to_load_from_cache

        if os.path.exists(path):
            return str(os.path.abspath(path if os.path.isdir(path) else os.path.dirname(path)))
        if "://" in path:
            return None
        for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
            cached = try_to_load_from_cache(path, name, revision=self.args.revision)
            if isinstance(cached, str):
                return os.path.dirname(cached)
        return None


def _reached_at(address: str | None) -> tuple[str, int] | None:
    """By number, since its name may pass to another machine while this one drains."""
    parts = urlsplit(f"//{address}")
    try:
        with socket.create_connection((parts.hostname, parts.port or 0), timeout=5) as connection:
            host, port, *_ = connection.getpeername()
    except (OSError, ValueError) as error:
        logger.warning("a drain cannot tell whether node 0 is gone: %s", one_line(error))
        return None
    return host, port


def public_args(values: dict[str, Any]) -> dict[str, Any]:
    public = {}
    for name, value in values.items():
        if isinstance(value, str) and name in _PUBLIC_TEXT_ARGS:
            public[name] = _without_url_secrets(value)
        elif type(value) in (bool, int, float) and not _SECRET_NAME.search(name):
            public[name] = value
    return public


def _without_url_secrets(text: str) -> str:
    return _URL_SECRETS.sub("", text) if "://" in text else text
