"""The toolkit's latency guard: it refuses new work for a while when the model has become much slower."""

import logging
import time
from collections.abc import Callable, Hashable

from tiffin.config.settings import Settings
from tiffin.errors import Unavailable
from tiffin.messages import Reply

logger = logging.getLogger(__name__)


class LatencyGuard:
    """Compares a request's time per token with that of earlier work of about the same shape.

    No one formula says what a larger batch or a longer text should cost on every model and device.
    """

    def __init__(self, settings: Settings, clock: Callable[[], float] = time.monotonic) -> None:
        self.frozen = False
        self._settings = settings
        self._clock = clock
        self._averages: dict[Hashable, tuple[float, float]] = {}  # Each shape has a fast and a slow average.
        self._samples = 0
        self._closed_until = 0.0

    @property
    def accepting(self) -> bool:
        return not self.frozen or self._clock() >= self._closed_until

    def check(self) -> None:
        if not self.accepting:
            raise Unavailable("the model has slowed down and takes no new work", self._closed_until - self._clock())

    def observe(self, reply: Reply, request_bytes: int) -> None:
        if self._settings.latency_guard_enabled and reply.pass_tokens and not reply.error:
            per_pass = reply.pass_tokens // reply.passes
            # Custom code counts a body as one token, whatever its size.
            shape = per_pass.bit_length(), reply.pass_output_bytes.bit_length(), request_bytes.bit_length() // 2
            self.sample(shape, reply.compute_seconds / reply.pass_tokens)

    def sample(self, shape: Hashable, seconds: float) -> None:
        settings = self._settings
        self._samples += 1
        if shape not in self._averages:
            self._averages[shape] = seconds, seconds
            return
        fast, slow = self._averages[shape]
        fast += settings.latency_fast_alpha * (seconds - fast)
        slow += 0 if self.frozen else settings.latency_slow_alpha * (seconds - slow)
        self._averages[shape] = fast, slow
        if self._samples <= settings.latency_warmup_requests or not self.accepting:
            return
        if fast > settings.latency_overload_factor * slow:
            logger.warning("The model has slowed down; refusing new work for %g s", settings.latency_freeze_seconds)
            self.frozen, self._closed_until = True, self._clock() + settings.latency_freeze_seconds
        elif self.frozen and fast < settings.latency_recovery_factor * slow:
            logger.info("The model is back to its usual speed")
            self.frozen = False
            # The fast averages of the other shapes still hold the overload, so they start anew.
            self._averages = {each: (normal, normal) for each, (_, normal) in self._averages.items()}
            self._averages[shape] = fast, slow
