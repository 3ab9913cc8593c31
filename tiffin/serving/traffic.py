"""BentoML's metrics of HTTP requests, for a bounded set of paths."""

import functools
import time
from collections.abc import Callable, Iterable
from typing import Any

import bentoml
from bentoml._internal.server.http.instruments import RunnerTrafficMetricsMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tiffin.front.model_paths import splits

_MAX_LABELLED_PATHS = 200


class TrafficMetrics(RunnerTrafficMetricsMiddleware):
    """Keeps the same metrics as its parent, which would add a series for any path and look each up at every request."""

    def __init__(self, app: ASGIApp, routes: Iterable[str], models: Callable[[], Iterable[str]], **stock: Any) -> None:
        super().__init__(app, **stock)
        self._routes = frozenset(routes) | {""}
        self._paths = set(self._routes)
        self._models = models
        self._unstamped = tuple(self.skip_paths)
        self._series = functools.cache(self._look_up)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._is_setup:
            self._setup()
        if scope["type"] != "http" or scope["path"] == "/metrics":
            return await self.app(scope, receive, send)
        path, started, status = self._label(scope["path"]), time.perf_counter(), 0
        if not path.startswith(self._unstamped):
            self._series(self.metrics_last_request_timestamp).set_to_current_time()

        async def count_then_send(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
            elif not message.get("more_body"):
                self._series(self.metrics_request_total, path, status).inc()
                self._series(self.metrics_request_duration, path, status).observe(time.perf_counter() - started)
            await send(message)

        (in_progress := self._series(self.metrics_request_in_progress, path)).inc()
        try:
            await self.app(scope, receive, count_then_send)
        finally:
            in_progress.dec()

    def _label(self, path: str) -> str:
        if len(self._paths) < _MAX_LABELLED_PATHS and len(path) <= 128 and path.isprintable():
            self._paths.add(path)
        is_kept = path in self._paths or any(rest in self._routes for _, rest in splits(path, self._models()))
        return path if is_kept else "other"

    @staticmethod
    def _look_up(metric: Any, *values: str | int) -> Any:
        own = bentoml.server_context
        labels = dict(zip(("endpoint", "http_response_code"), values, strict=False))
        return metric.labels(
            service_name=own.bento_name, service_version=own.bento_version, runner_name=own.service_name, **labels
        )
