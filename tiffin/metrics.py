"""Our Prometheus metrics. BentoML's /metrics serves them beside its own."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.multiprocess import MultiProcessCollector

from tiffin.messages import ForwardPass, GenerationReport
from tiffin.runner.wire import Progress

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_SIZES = tuple(2**power for power in range(9))
_MODEL = ("model",)  # Only the operator's names are its values, so callers cannot add series.


class RunnerMetrics:
    """The metrics that a model worker keeps for its runners."""

    def __init__(self) -> None:
        self._passes = _PassMetrics()
        self._generation: _GenerationMetrics | None = None  # Only a language model has these.

    def record(self, progress: Progress, model: str, runner: Hashable) -> None:
        """A model may have several runners: its copies for other tasks, and one that a reload has replaced."""
        if progress.generation:
            self._generation = self._generation or _GenerationMetrics()
            self._generation.record(progress.generation, model, runner)
        for forward in progress.passes:
            self._passes.record(forward, model)


class _PassMetrics:
    def __init__(self) -> None:
        metrics = (
            Histogram("tiffin_batch_items", "Items in a forward pass", _MODEL, buckets=_SIZES),
            Histogram("tiffin_batch_requests", "Requests in a forward pass", _MODEL, buckets=_SIZES),
            Histogram("tiffin_compute_seconds", "Time in a forward pass", _MODEL, buckets=_SECONDS),
            Counter("tiffin_input_tokens", "Tokens computed for callers", _MODEL),
            Counter("tiffin_padding_tokens", "Tokens computed only to even out a batch", _MODEL),
        )
        self._of = _labelled(*metrics)

    def record(self, forward: ForwardPass, model: str) -> None:
        items, requests, seconds, tokens, padding = self._of(model)
        items.observe(forward.items)
        requests.observe(forward.requests)
        seconds.observe(forward.seconds)
        tokens.inc(forward.tokens)
        padding.inc(forward.padding)


class _GenerationMetrics:
    def __init__(self) -> None:
        self._times = _labelled(
            Histogram("tiffin_first_token_seconds", "From reaching the engine to a token", _MODEL, buckets=_SECONDS),
            Histogram("tiffin_token_gap_seconds", "Time between two tokens of a sequence", _MODEL, buckets=_SECONDS),
        )
        self._counts = _labelled(
            Counter("tiffin_prompt_tokens", "Tokens of prompts", _MODEL),
            Counter("tiffin_prefix_hit_tokens", "Tokens of prompts that were found in the KV cache", _MODEL),
            Counter("tiffin_output_tokens", "Tokens generated", _MODEL),
            Counter("tiffin_draft_tokens", "Tokens computed as a guess", _MODEL),
            Counter("tiffin_accepted_draft_tokens", "Guessed tokens that saved a step", _MODEL),
            Counter("tiffin_preemptions", "Sequences preempted", _MODEL),
        )
        self._levels = _labelled(
            Gauge("tiffin_running_sequences", "Sequences in the batch", _MODEL, multiprocess_mode="livesum"),
            Gauge("tiffin_waiting_sequences", "Sequences that wait", _MODEL, multiprocess_mode="livesum"),
            Gauge("tiffin_kv_cache_used_ratio", "KV cache in use", _MODEL, multiprocess_mode="livemax"),
        )
        self._latest: dict[str, dict[Hashable, GenerationReport]] = defaultdict(dict)

    def record(self, report: GenerationReport, model: str, runner: Hashable) -> None:
        first, gap = self._times(model)
        for seconds in report.first_token_times:
            first.observe(seconds)
        for seconds in report.token_gaps:
            gap.observe(seconds)
        prompt, cached, output, drafted, accepted, preemptions = self._counts(model)
        prompt.inc(report.prompt_tokens)
        cached.inc(report.cached_tokens)
        output.inc(report.output_tokens)
        drafted.inc(report.drafted_tokens)
        accepted.inc(report.accepted_tokens)
        preemptions.inc(report.preemptions)
        latest, (running, waiting, cache) = self._latest[model], self._levels(model)
        latest[runner] = report
        running.set(sum(each.running for each in latest.values()))
        waiting.set(sum(each.waiting for each in latest.values()))
        cache.set(max(each.cache_used for each in latest.values()))
        if report == GenerationReport():  # A runner's last report is empty.
            del latest[runner]


def _labelled(*metrics: Counter | Gauge | Histogram) -> Callable[..., list[Any]]:
    """Returns a function from the labels' values to the metrics' series. It is cached, since a look-up takes a lock."""
    return functools.cache(lambda *labels: [metric.labels(*labels) for metric in metrics])


class FrontMetrics:
    def __init__(self) -> None:
        text = "A request's time outside its forward passes"
        self._queue = _labelled(Histogram("tiffin_queue_seconds", text, _MODEL, buckets=_SECONDS))
        self._requests = _labelled(Counter("tiffin_requests", "Requests for a model's work", (*_MODEL, "status")))

    def waited(self, model: str, seconds: float) -> None:
        self._queue(model)[0].observe(seconds)

    def answered(self, model: str, status: int) -> None:
        self._requests(model, status)[0].inc()


@functools.cache  # A metric can be registered only once.
def front_metrics() -> FrontMetrics:
    return FrontMetrics()


def totals(model: str = "") -> dict[str, float]:
    """Adds up each counter, and each histogram's sum and count, over all the workers and all models or one."""
    found: dict[str, float] = defaultdict(float)
    for metric in MultiProcessCollector(None).collect():
        for sample in metric.samples:
            if "le" not in sample.labels and model in ("", sample.labels.get("model", model)):
                found[sample.name] += sample.value
    return dict(found)
