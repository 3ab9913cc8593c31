"""Our Prometheus metrics. BentoML's /metrics serves them beside its own."""

import functools
from collections import defaultdict

from prometheus_client import Counter, Histogram
from prometheus_client.multiprocess import MultiProcessCollector

from tiffin.messages import ForwardPass

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_SIZES = tuple(2**power for power in range(9))


class PassMetrics:
    """Kept by each model worker."""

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


@functools.cache  # a metric can be registered only once
def queue_histogram() -> Histogram:
    """Kept by the front."""
    return Histogram("tiffin_queue_seconds", "A request's time outside its forward passes", buckets=_SECONDS)


def totals() -> dict[str, float]:
    """Each histogram's sum and count, and each counter, over all the workers of this server."""
    found: dict[str, float] = defaultdict(float)
    for metric in MultiProcessCollector(None).collect():
        for sample in metric.samples:
            if "le" not in sample.labels:
                found[sample.name] += sample.value
    return dict(found)
