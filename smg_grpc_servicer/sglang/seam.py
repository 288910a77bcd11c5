"""Every name that we take from SGLang: its type, and where below `sglang.srt` it lives.

SGLang's own classes differ by version, and need not be installed to check ours. So mypy checks that
a name is here and how it is called, and `versions.import_sglang` that SGLang has it.
"""

# ruff: noqa: RUF009

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from struct import Struct
from types import ModuleType
from typing import Any

import zmq

Socket = zmq.Socket[bytes]

_IO = "managers.io_struct"
_PARTS = "managers.scheduler_components"


def _name_in(*modules: str) -> Any:
    """The newest version's module comes first."""
    return field(metadata={"homes": modules})


def _module(path: str) -> Any:
    """One whose globals we patch."""
    return field(metadata={"module": path})


@dataclass(frozen=True)
class Sglang:
    resolving_view: Callable[[Any], Any] = _name_in("arg_groups.overrides")
    declare_resolution: Callable[..., None] = _name_in("arg_groups.overrides")
    LoadConfig: type[Any] = _name_in("configs.load_config")
    ModelConfig: type[Any] = _name_in("configs.model_config")
    BaseGrammarObject: type[Any] = _name_in("constrained.base_grammar_backend")
    KVEventsConfig: type[Any] = _name_in("disaggregation.kv_events")
    ZmqEventPublisher: type[Any] = _name_in("disaggregation.kv_events")
    FAKE_BOOTSTRAP_HOST: str = _name_in("disaggregation.mode", "disaggregation.utils")
    DisaggregationMode: type[Any] = _name_in("disaggregation.mode", "disaggregation.utils")
    Engine: type[Any] = _name_in("entrypoints.engine")
    _set_envs_and_config: Callable[[Any], None] = _name_in("entrypoints.engine")
    envs: Any = _name_in("environ")
    get_processor: Callable[..., Any] = _name_in("hf_transformers", "utils.hf_transformers_utils")
    get_tokenizer: Callable[..., Any] = _name_in("hf_transformers", "utils.hf_transformers_utils")
    EmbeddingPoolerOutput: type[Any] = _name_in("layers.pooler")
    Pooler: type[Any] = _name_in("layers.pooler")
    AttentionType: type[Any] = _name_in("layers.radix_attention")
    RadixAttention: type[Any] = _name_in("layers.radix_attention")
    Sampler: type[Any] = _name_in("layers.sampler")
    start_disagg_service: Callable[[], object] = _name_in("managers.disagg_service")
    AbortReq: type[Any] = _name_in(_IO)
    ActiveRanksOutput: type[Any] = _name_in(_IO)
    BatchEmbeddingOutput: type[Any] = _name_in(_IO)
    BatchTokenIDOutput: type[Any] = _name_in(_IO)
    FlushCacheReqInput: type[Any] = _name_in(_IO)
    HealthCheckOutput: type[Any] = _name_in(_IO)
    LoadLoRAAdapterReqInput: type[Any] = _name_in(_IO)
    ProfileReq: type[Any] = _name_in(_IO)
    ProfileReqOutput: type[Any] = _name_in(_IO)
    ProfileReqType: type[Any] = _name_in(_IO)
    ShutdownReq: type[Any] = _name_in(_IO)
    TokenizedEmbeddingReqInput: type[Any] = _name_in(_IO)
    TokenizedGenerateReqInput: type[Any] = _name_in(_IO)
    FreezeGCReq: type[Any] = _name_in(_IO)
    UnloadLoRAAdapterReqInput: type[Any] = _name_in(_IO)
    sock_recv: Callable[[Socket], Any] = _name_in(_IO)
    sock_send: Callable[[Socket, Any], None] = _name_in(_IO)
    ConfigureLoggingReq: type[Any] = _name_in(_IO)
    ContinueGenerationReqInput: type[Any] = _name_in(_IO)
    PauseGenerationReqInput: type[Any] = _name_in(_IO)
    UpdateWeightFromDiskReqInput: type[Any] = _name_in(_IO)
    UpdateWeightFromDiskReqOutput: type[Any] = _name_in(_IO)
    SLOT_LEN_STRUCT: Struct = _name_in("managers.load_snapshot")
    create_load_snapshot_reader: Callable[..., Any] = _name_in("managers.load_snapshot")
    shm_path_for: Callable[..., str] = _name_in("managers.load_snapshot")
    LoadSnapshot: type[Any] = _name_in("managers.load_snapshot")
    slot_offset: Callable[[int], int] = _name_in("managers.load_snapshot")
    zmq_reader_owner: Callable[..., bool] = _name_in("managers.load_snapshot")
    ShmPointerMMData: type[Any] = _name_in("managers.mm_utils")
    get_mm_processor: Callable[..., Any] = _name_in("managers.multimodal_processor")
    import_processors: Callable[[str], None] = _name_in("managers.multimodal_processor")
    Req: type[Any] = _name_in("managers.req", "managers.schedule_batch")
    FINISH_ABORT: type[Any] = _name_in("managers.req_types", "managers.schedule_batch")
    Modality: type[Any] = _name_in("managers.req_types", "managers.schedule_batch")
    MultimodalDataItem: type[Any] = _name_in("managers.req_types", "managers.schedule_batch")
    MultimodalProcessorOutput: type[Any] = _name_in("managers.req_types", "managers.schedule_batch")
    Scheduler: type[Any] = _name_in("managers.scheduler")
    run_scheduler_process: Callable[..., None] = _name_in("managers.scheduler")
    SchedulerBatchResultProcessor: type[Any] = _name_in(f"{_PARTS}.batch_result_processor")
    SchedulerProfilerManager: type[Any] = _name_in(f"{_PARTS}.profiler_manager")
    SchedulerLoadInquirer: type[Any] = _name_in(f"{_PARTS}.load_inquirer")
    SchedulerMetricsReporter: type[Any] = _name_in(f"{_PARTS}.metrics_reporter")
    SenderWrapper: type[Any] = _name_in(f"{_PARTS}.output_sender")
    SchedulerWeightUpdaterManager: type[Any] = _name_in(f"{_PARTS}.weight_updater")
    get_server_return_hidden_states_mode: Callable[[], Any] = _name_in(
        "model_executor.forward_batch_info"
    )
    ModelRunner: type[Any] = _name_in("model_executor.model_runner")
    WeightUpdater: type[Any] = _name_in("model_executor.model_runner_components.weight_updater")
    DefaultModelLoader: type[Any] = _name_in("model_loader.loader")
    get_model_architecture: Callable[[Any], tuple[type[Any], str]] = _name_in("model_loader.utils")
    set_default_torch_dtype: Callable[[Any], AbstractContextManager[None]] = _name_in(
        "model_loader.utils"
    )
    compute_num_reserved_tokens: Callable[[], int] = _name_in("managers.utils")
    determine_tensor_transport_mode: Callable[..., Any] = _name_in("multimodal.transport")
    APIServerReqTimeStats: type[Any] = _name_in("observability.req_time_stats")
    process_tracing_init: Callable[..., None] = _name_in("observability.trace")
    trace_set_thread_info: Callable[[str], None] = _name_in("observability.trace")
    resolve_auto_parsers: Callable[[Any], None] = _name_in("parser.template_detection")
    load_plugins: Callable[[], None] = _name_in("plugins")
    get_parallel: Callable[[], Any] = _name_in("runtime_context")
    publish: Callable[..., None] = _name_in("runtime_context")
    SamplingParams: type[Any] = _name_in("sampling.sampling_params")
    PortArgs: type[Any] = _name_in("server_args")
    ServerArgs: type[Any] = _name_in("server_args")
    prepare_server_args: Callable[[list[str]], Any] = _name_in("server_args")
    configure_logger: Callable[[Any], None] = _name_in("utils.log_utils", "utils.common")
    get_nvgpu_memory_capacity: Callable[[], float] = _name_in("utils.device", "utils.common")
    get_zmq_socket: Callable[..., Socket] = _name_in("utils.network")
    WatchdogRaw: type[Any] = _name_in("utils.watchdog")
    engine: ModuleType = _module("entrypoints.engine")
    output_streamer: ModuleType = _module("managers.scheduler_components.output_streamer")
    load_snapshot: ModuleType = _module("managers.load_snapshot")
    stale_shm_cleanup: ModuleType = _module("utils.stale_shm_cleanup")


@dataclass(frozen=True)
class ImageAttention:
    """What the patches for attention within images take. 0.5.x has another cache and admission."""

    AddReqResult: type[Any] = _name_in(f"{_PARTS}.prefill_admission")
    PrefillAdder: type[Any] = _name_in(f"{_PARTS}.prefill_admission")
    ModelRunner: type[Any] = _name_in("model_executor.model_runner")
    PrefillCudaGraphRunner: type[Any] = _name_in("model_executor.runner.prefill_cuda_graph_runner")
    RadixAttention: type[Any] = _name_in("layers.radix_attention")
