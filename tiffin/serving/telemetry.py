"""Sets up a worker's logs and traces."""

import importlib
import logging
import re

import bentoml
from bentoml._internal.configuration.containers import BentoMLContainer
from opentelemetry import trace

from tiffin.config.settings import Settings
from tiffin.front import middleware
from tiffin.system import logs

logger = logging.getLogger(__name__)

_UNTRACED = ("/metrics", "/status", "/withdraw")
_FLUSH_MILLISECONDS = 3000


def set_up_logs(settings: Settings) -> None:
    def context() -> dict[str, str]:
        trace_id = trace.get_current_span().get_span_context().trace_id
        return {"request_id": logs.request_id.get(), "trace_id": f"{trace_id:032x}" if trace_id else ""}

    for name in ("tiffin", "bentoml"):
        logging.getLogger(name).setLevel(settings.log_level)
    if settings.tiffin_run_dir:  # Without it, another server has mounted us, and the log is its own.
        own = bentoml.server_context
        logs.use(logs.Formatter(settings, f"{own.service_type}:{own.service_name}:{own.worker_index}", context))
        for handler in logging.getLogger("bentoml").handlers:
            handler.filters.clear()  # BentoML's filter works out fields that only its own formatter reads.
        logging.captureWarnings(settings.tiffin_log_format == "json")


def set_up_tracing(settings: Settings) -> None:
    """Reads OpenTelemetry's variables at the start, because a decorator's value would be frozen into the bento."""
    tracing = BentoMLContainer.tracing
    endpoint = settings.otel_exporter_otlp_traces_endpoint or settings.otel_exporter_otlp_endpoint
    is_off = settings.otel_sdk_disabled.lower() == "true" or settings.otel_traces_exporter.lower() == "none"
    if not endpoint or is_off or tracing.exporter_type.get():
        return
    wanted = settings.otel_exporter_otlp_traces_protocol or settings.otel_exporter_otlp_protocol
    protocol = "grpc" if wanted.lower() == "grpc" else "http"
    try:
        importlib.import_module(f"opentelemetry.exporter.otlp.proto.{protocol}")
    except ImportError:
        logger.warning("No traces are sent: install opentelemetry-exporter-otlp-proto-%s", protocol)
        return
    rate = settings.otel_traces_sampler_arg
    tracing.exporter_type.set("otlp")
    tracing.otlp.set({"protocol": protocol, protocol: {}})  # The exporter reads the endpoint itself.
    tracing.sample_rate.set(min(1, float(rate)) if re.fullmatch(r"\d+\.?\d*|\.\d+", rate) else 1)
    tracing.excluded_urls.set([f"{path}$" for path in (*middleware.probes(settings), *_UNTRACED)])
    if settings.otel_traces_sampler:
        from opentelemetry.sdk.trace import TracerProvider

        # BentoML always passes a sampler of its own, and only a provider that is given none reads the variable.
        BentoMLContainer.tracer_provider.get().sampler = TracerProvider(shutdown_on_exit=False).sampler


def send_last_spans() -> None:
    """uvicorn ends a worker by raising SIGTERM again, so the exporter's own exit handler never runs."""
    if BentoMLContainer.tracing.exporter_type.get():
        BentoMLContainer.tracer_provider.get().force_flush(_FLUSH_MILLISECONDS)
