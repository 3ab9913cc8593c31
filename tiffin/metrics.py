"""Our Prometheus metrics. BentoML's /metrics serves them beside its own."""

import functools
from collections import defaultdict

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.multiprocess import MultiProcessCollector

from tiffin.messages import ForwardPass, GenerationReport
from tiffin.runner.wire import Progress

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_SIZES = tuple(2**power for power in range(9))


class RunnerMetrics:
    """The metrics that a model worker keeps for its runners."""

    def __init__(self) -> None:
        self._passes = _PassMetrics()
        self._generation: _GenerationMetrics | None = None  # Only a language model has these.

    def record(self, progress: Progress, model: str) -> None:
        if progress.generation:
            self._generation = self._generation or _GenerationMetrics()
            self._generation.record(progress.generation, model)
        for forward in progress.passes:
            self._passes.record(forward)


class _PassMetrics:
    def __init__(self) -> None:
        self._items = Histogram("tiffin_batch_items", "Items in a forward pass", buckets=_SIZES)
        self._requests = Histogram("tiffin_batch_requests", "Requests in a forward pass", buckets=_SIZES)
        self._seconds = Histogram("tiffin_compute_seconds", "Time in a forward pass", buckets=_SECONDS)
        self._tokens = Counter("tiffin_input_tokens", "Tokens computed for callers")
        self._padding = Counter("tiffin_padding_tokens", "Tokens computed only to even out a batch")

    def record(self, forward: ForwardPass) -> None:
        self._items.observe(forward.items)
        self._requests.observe(forward.requests)
        self._seconds.observe(forward.seconds)
        self._tokens.inc(forward.tokens)
        self._padding.inc(forward.padding)


class _GenerationMetrics:
    def __init__(self) -> None:
        self._first = Histogram("tiffin_first_token_seconds", "From reaching the engine to a token", buckets=_SECONDS)
        self._gap = Histogram("tiffin_token_gap_seconds", "Time between two tokens of a sequence", buckets=_SECONDS)
        self._prompt = Counter("tiffin_prompt_tokens", "Tokens of prompts")
        self._cached = Counter("tiffin_prefix_hit_tokens", "Tokens of prompts that were found in the KV cache")
        self._output = Counter("tiffin_output_tokens", "Tokens generated")
        self._preemptions = Counter("tiffin_preemptions", "Sequences preempted")
        self._running = Gauge("tiffin_running_sequences", "Sequences in the batch", multiprocess_mode="livesum")
        self._waiting = Gauge("tiffin_waiting_sequences", "Sequences that wait", multiprocess_mode="livesum")
        self._cache = Gauge("tiffin_kv_cache_used_ratio", "KV cache in use", multiprocess_mode="livemax")
        self._latest: dict[str, GenerationReport] = {}

    def record(self, report: GenerationReport, model: str) -> None:
        for seconds in report.first_token_times:
            self._first.observe(seconds)
        for seconds in report.token_gaps:
            self._gap.observe(seconds)
        self._prompt.inc(report.prompt_tokens)
        self._cached.inc(report.cached_tokens)
        self._output.inc(report.output_tokens)
        self._preemptions.inc(report.preemptions)
        self._latest[model] = report
        self._running.set(sum(each.running for each in self._latest.values()))
        self._waiting.set(sum(each.waiting for each in self._latest.values()))
        self._cache.set(max(each.cache_used for each in self._latest.values()))


@functools.cache  # A metric can be registered only once.
def queue_histogram() -> Histogram:
    """Returns the front's histogram of waiting times."""
    return Histogram("tiffin_queue_seconds", "A request's time outside its forward passes", buckets=_SECONDS)


def totals() -> dict[str, float]:
    """Adds up each counter, and each histogram's sum and count, over all the workers of this server."""
    found: dict[str, float] = defaultdict(float)
    for metric in MultiProcessCollector(None).collect():
        for sample in metric.samples:
            if "le" not in sample.labels:
                found[sample.name] += sample.value
    return dict(found)
