"""A span for each request, in OpenTelemetry's conventions for generative AI.

It is the worker's, so it lasts through a restart. Only imported under --enable-trace.
"""

import os
import threading

from opentelemetry import trace
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from smg_grpc_servicer import __version__
from smg_grpc_servicer.ipc.facts import Tracing
from smg_grpc_servicer.ipc.work import Embed, Generate
from smg_grpc_servicer.logs.requests import routers_id
from smg_grpc_servicer.outcomes import HARMS, Outcome
from smg_grpc_servicer.worker.requests.stream import Stream

_PROPAGATOR = TraceContextTextMapPropagator()
# As SGLang's own spans.
_EXPORT_EVERY_MS = 500
# Room for all that end at once, as at a drain's deadline.
_MOST_WAITING_SPANS = 16_384
_PATIENCE_AT_EXIT = 0.5
_SAMPLING_ATTRIBUTES = {
    "max_new_tokens": "gen_ai.request.max_tokens",
    "temperature": "gen_ai.request.temperature",
    "top_p": "gen_ai.request.top_p",
}


class RequestSpan:
    def __init__(self, span: trace.Span) -> None:
        self._span = span
        self.headers: dict[str, str] = {}
        _PROPAGATOR.inject(self.headers, trace.set_span_in_context(span))

    def note_work(self, work: Generate | Embed) -> None:
        if isinstance(work, Generate):
            self._span.set_attribute("gen_ai.request.choice.count", work.samples)
            for name, attribute in _SAMPLING_ATTRIBUTES.items():
                if work.sampling.get(name) is not None:
                    self._span.set_attribute(attribute, work.sampling[name])

    def follow(self, stream: Stream, *, is_held: bool) -> None:
        def add_event(name: str) -> None:
            tokens = sum(len(sample.tokens) for sample in stream.samples)
            self._span.add_event(name, {"gen_ai.usage.output_tokens": tokens})

        stream.on_event = add_event
        if stream.past is not None:
            add_event("move")
        if is_held:
            add_event("hold")

    def note_end(self, stream: Stream) -> None:
        stream.on_event, samples = None, stream.samples
        self._span.set_attribute("gen_ai.usage.input_tokens", samples[0].prompt_tokens)
        self._span.set_attribute("gen_ai.usage.cache_read.input_tokens", samples[0].cached_tokens)
        if stream.generates:
            tokens = sum(len(sample.tokens) for sample in samples)
            self._span.set_attribute("gen_ai.usage.output_tokens", tokens)
            reasons = [sample.finish.reason for sample in samples if sample.finish]
            self._span.set_attribute("gen_ai.response.finish_reasons", reasons)

    def end(self, outcome: Outcome, status: str) -> None:
        self._span.set_attribute("smg.outcome", outcome)
        if outcome in HARMS or outcome == "invalid":
            self._span.set_attribute("error.type", outcome if status == "OK" else status)
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


class Tracer:
    def __init__(self, tracing: Tracing, model: str) -> None:
        self._model = model
        resource = Resource.create({SERVICE_NAME: tracing.service_name})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = _exporter(tracing.endpoint)
        self._provider.add_span_processor(
            BatchSpanProcessor(exporter, _MOST_WAITING_SPANS, _EXPORT_EVERY_MS)
        )
        self._tracer = self._provider.get_tracer("smg-grpc-servicer", __version__)

    def start(self, method: str, request_id: str, headers: dict[str, str] | None) -> RequestSpan:
        operation = "embeddings" if method == "Embed" else "text_completion"
        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "sglang",
            "gen_ai.request.model": self._model,
            "gen_ai.response.model": self._model,
            "gen_ai.response.id": request_id,
            "smg.router_id": routers_id(request_id),
            "rpc.method": method,
        }
        name, parent = f"{operation} {self._model}", _PROPAGATOR.extract(headers or {})
        return RequestSpan(self._tracer.start_span(name, parent, trace.SpanKind.SERVER, attributes))

    def flush(self) -> None:
        """A collector that is down must not hold up an exit."""
        flushing = threading.Thread(target=self._provider.force_flush, daemon=True)
        flushing.start()
        flushing.join(_PATIENCE_AT_EXIT)


def _exporter(endpoint: str) -> SpanExporter:
    """The same as SGLang chooses for its own spans."""
    if os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(endpoint)
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    return over_grpc.OTLPSpanExporter(endpoint, insecure=True)
