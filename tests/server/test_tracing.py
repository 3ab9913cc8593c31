"""OpenTelemetry's variables decide which requests are traced, and how the spans are sent."""

import pytest

from tests.helpers.collector import collecting
from tests.helpers.jobs import echo_model
from tests.helpers.servers import call, serving

# A ratio sampler takes the trace ids whose last 64 bits are lowest. The flag says whether the caller sampled it.
CALLERS = {"low, sampled": ("1" * 32, "01"), "low": ("2" * 32, "00"), "high, sampled": ("e" * 32, "01")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "traced"),
    [
        ({"OTEL_TRACES_SAMPLER": "always_off"}, []),
        ({"OTEL_TRACES_SAMPLER": "always_on", "OTEL_TRACES_SAMPLER_ARG": "0"}, list(CALLERS)),
        ({"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.5"}, ["low, sampled", "low"]),
        ({"OTEL_TRACES_EXPORTER": "none"}, []),
        (
            {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"},
            ["low, sampled", "high, sampled"],
        ),
    ],
)
def test_the_sampler_and_the_protocol(tmp_path, env, traced):
    # A worker sends its remaining spans when it stops.
    with (
        collecting() as collector,
        serving(echo_model(tmp_path), OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, **env) as x,
    ):
        for trace, flag in CALLERS.values():
            assert call(x, {"inputs": 1}, headers={"traceparent": f"00-{trace}-{'cd' * 8}-{flag}"}).status == 200
    found = sorted((service, span.trace_id.hex()) for service, span in collector.spans)
    assert found == sorted((service, CALLERS[name][0]) for service in ("Front", "Model") for name in traced)
