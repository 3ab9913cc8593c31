"""Where we lean on BentoML's internals. tests/test_batching.py pins each behaviour against a real server."""

import asyncio
import functools
import importlib
import logging
import os
import re
import tempfile
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import bentoml
import click
import uvicorn.config
from _bentoml_impl.server.app import ServiceAppFactory
from bentoml._internal.configuration.containers import BentoMLContainer
from bentoml._internal.marshal.dispatcher import CorkDispatcher
from bentoml._internal.server.http.instruments import RunnerTrafficMetricsMiddleware
from bentoml._internal.utils.circus import Arbiter
from opentelemetry import trace
from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
from prometheus_client.metrics import MetricWrapperBase
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tiffin import logs
from tiffin.disconnects import CancelOnDisconnect
from tiffin.formats.packing import MEDIA_TYPE, pack, unpack
from tiffin.front import middleware
from tiffin.front.connections import GuardedProtocol
from tiffin.messages import CALLS_PER_WORKER, Parcel
from tiffin.settings import RUN_DIR_VARIABLE, Settings, read_settings

logger = logging.getLogger(__name__)

_UNTRACED = ("/metrics", "/status", "/withdraw")


class PromptDispatcher(CorkDispatcher):
    """BentoML's dispatcher, releasing whatever waits as soon as the last batch is done.

    The stock policy holds a call for about the mean wait that it has learned, so a lone request after a burst
    waits for nothing. It also polls every millisecond, and sheds calls by a guess at their cost.
    """

    def __init__(self, stock: CorkDispatcher, settings: Settings) -> None:
        super().__init__(
            int(stock.max_latency * 1000),
            stock.max_batch_size,
            fallback=_stay_cancelled,
            get_batch_size=len,
            batch_dim=stock.batch_dim,
        )
        self._max_wait = settings.tiffin_max_wait_ms / 1000
        self._full = min(settings.max_batch_size(), stock.max_batch_size)

    async def controller(self) -> None:
        while True:
            waiting: list[Any] = []
            try:
                async with self._wake_event:
                    await self._wake_event.wait_for(self._queue.__len__)
                    if self._max_wait:
                        await self._wait_to_fill()
                # The callers of some have left.
                waiting = [job for job in self._queue if not job.future.done()]
                self._queue: deque[Any] = deque(waiting)
                if waiting:
                    self._sema.acquire()
                    await self.outbound_call(tuple(self._get_inputs()))
            except Exception as error:  # nothing else would ever answer a light request
                logger.exception("The dispatcher failed, and goes on")
                for job in (*waiting, *self._queue):
                    if not job.future.done():
                        job.future.set_exception(error)
                self._queue.clear()

    async def _wait_to_fill(self) -> None:
        def full() -> bool:
            return sum(items for job in self._queue for _, items, _ in job.data) >= self._full

        with suppress(TimeoutError):
            async with asyncio.timeout(self._queue[0].enqueue_time + self._max_wait - time.time()):
                await self._wake_event.wait_for(full)


def _stay_cancelled() -> NoReturn:
    raise asyncio.CancelledError


class BatchShortcut:
    """Reads the front's calls in our own format, and hands them straight to their dispatcher or their method.

    It skips routing and four passes of pydantic over bytes that the front has just made, and keeps no copy of them.
    """

    def __init__(self, app: ASGIApp, factory: ServiceAppFactory, workers: int) -> None:
        self._app = app
        self._factory = factory
        self._has_siblings = workers > 1
        self._calls = 0

    @functools.cached_property
    def _dispatch(self) -> Callable[[list[Parcel]], Awaitable[list[bytes]]]:
        """What the factory's `batch_infer` builds anew for every call."""
        factory, own = self._factory, bentoml.server_context
        predict = factory._service_instance.predict.local
        labels = (factory.service.name, own.worker_index, "predict", own.bento_version, own.bento_name)
        sizes = factory.adaptive_batch_size_hist.labels(*labels) if factory.enable_metrics else None

        async def merged(calls: Sequence[list[Parcel]]) -> list[list[bytes]]:
            if sizes:
                sizes.observe(len(calls))
            results = iter(await predict([parcel for call in calls for parcel in call]))
            return [list(islice(results, len(call))) for call in calls]

        return factory.dispatchers["predict"](merged)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        kinds = [value.lower() for name, value in scope.get("headers", ()) if name == b"content-type"]
        if any(b"pickle" in kind for kind in kinds):  # BentoML would load it, and so run the sender's code
            return await Response(status_code=415)(scope, receive, send)
        api = scope.get("path", "").removeprefix("/")
        if api not in self._factory.service.apis or MEDIA_TYPE.encode() not in kinds:
            return await self._app(scope, receive, send)
        try:
            arguments = unpack(await Request(scope, receive).body())
        except ValueError:
            return await Response(status_code=400)(scope, receive, send)
        if api == "stream":
            return await _send_stream(self._factory._service_instance.stream.local(**arguments), send)
        if api not in self._factory.dispatchers:
            results = await getattr(self._factory._service_instance, api).local(**arguments)
            return await Response(pack(results), media_type=MEDIA_TYPE)(scope, receive, send)
        self._calls += 1
        # A connection stays with the worker that accepted it, so one with more than its share gives some back.
        headers = {"Connection": "close"} if self._has_siblings and self._calls > CALLS_PER_WORKER else None
        try:
            results = await self._dispatch(arguments["requests"])
        finally:
            self._calls -= 1
        return await Response(pack(results), headers=headers, media_type=MEDIA_TYPE)(scope, receive, send)


async def _send_stream(pieces: AsyncGenerator[bytes, None], send: Send) -> None:
    async with aclosing(pieces):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", MEDIA_TYPE.encode())]})
        async for piece in pieces:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
    await send({"type": "http.response.body"})


class _QuickMetrics(RunnerTrafficMetricsMiddleware):
    def _setup(self) -> None:
        super()._setup()
        for metric in vars(self).values():
            if isinstance(metric, MetricWrapperBase):  # finding a series takes longer than counting in it
                metric.labels = functools.lru_cache(1024)(metric.labels)  # type: ignore[method-assign]


class _FrontApis:
    """POST /predict, as BentoML's clients are to call it. These are signatures only: the front's own route answers."""

    @bentoml.api(route="/predict")
    def predict(self, inputs: Any, parameters: dict[str, Any] | None = None) -> Any:
        """The model's task. /docs shows its inputs and parameters."""

    @bentoml.api(route="/predict")
    def predict_file(self, inputs: Path, parameters: dict[str, Any] | None = None) -> Any:
        """The same for an image, a recording, or a file of rows."""


class TunedService(bentoml.Service):
    def schema(self) -> dict[str, Any]:
        """What BentoML's clients and BentoCloud's playground read. It would list none of a mounted app's routes."""
        schema = super().schema()
        if self.mount_apps:
            schema["routes"] += [_FrontApis.predict.schema(), _FrontApis.predict_file.schema()]
        return schema

    def to_asgi(self, is_main: bool = True) -> Any:
        settings = read_settings()  # the defaults would have no API key
        _set_up_logs(settings)
        if settings.tiffin_run_dir:
            # BentoML's folder is shared by all of a user's servers, and each wipes it when it starts.
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(settings.tiffin_run_dir / "metrics")
            GuardedProtocol.max_unread_bytes = settings.tiffin_max_queue_mb * 2**20
            # BentoML's worker makes its uvicorn server after this call, and has no option for the protocol.
            uvicorn.config.HTTP_PROTOCOLS["auto"] = f"{GuardedProtocol.__module__}:{GuardedProtocol.__name__}"

        self.inject_config()
        _set_up_tracing(settings)
        factory = ServiceAppFactory(self, is_main=is_main)
        # Its timer is never cancelled, and holds 5 KB of every request until it fires.
        factory.timeout = None
        for name, stock in factory.dispatchers.items():
            factory.dispatchers[name] = PromptDispatcher(stock, settings)
        app = factory()
        for mounted, *_ in self.mount_apps:  # or they would never see an unknown route
            app.exception_handlers.update(mounted.exception_handlers)
        app.user_middleware = self._middleware(app.user_middleware, settings, is_main)
        if not self.mount_apps:  # the model service, even where it is served alone
            app.user_middleware.append(Middleware(BatchShortcut, factory, settings.workers))
        return app

    def _middleware(self, stock: list[Any], settings: Settings, is_main: bool) -> list[Middleware]:
        """The outermost first."""
        mounted = [app for app, *_ in self.mount_apps]
        routes = [*middleware.probes(settings), "/metrics", *(route.path for app in mounted for route in app.routes)]
        ours, others = [], []
        for each in stock:
            if each.cls is RunnerTrafficMetricsMiddleware:
                metrics = Middleware(_QuickMetrics, *each.args, **each.kwargs)
                ours.append(Middleware(middleware.FewPaths, metrics, routes))
            elif each.cls is not OpenTelemetryMiddleware:
                others.append(each)
            elif BentoMLContainer.tracing.exporter_type.get():  # otherwise nobody reads the spans
                ours.append(Middleware(each.cls, **each.kwargs, exclude_spans=["receive", "send"]))
        if mounted:
            ours.append(Middleware(middleware.AccessLog, settings, lambda: mounted[0].state.gateway.admission.stopping))
        if settings.tiffin_cors_origins and is_main:  # a browser's preflight carries no key
            ours.append(middleware.cors(settings))
        if settings.api_key:
            ours.append(Middleware(middleware.RequireKey, settings))
        return [*ours, *others, Middleware(CancelOnDisconnect)]


def _set_up_logs(settings: Settings) -> None:
    def context() -> dict[str, str]:
        trace_id = trace.get_current_span().get_span_context().trace_id
        return {"request_id": logs.request_id.get(), "trace_id": f"{trace_id:032x}" if trace_id else ""}

    for name in ("tiffin", "bentoml"):
        logging.getLogger(name).setLevel(settings.log_level)
    if settings.tiffin_run_dir:  # otherwise the log is that of someone else's server
        own = bentoml.server_context
        logs.use(logs.Formatter(settings, f"{own.service_type}:{own.service_name}:{own.worker_index}", context))
        logging.captureWarnings(settings.tiffin_log_format == "json")


def _set_up_tracing(settings: Settings) -> None:
    """From OpenTelemetry's own variables. As a decorator's value, it would be frozen into the bento."""
    tracing = BentoMLContainer.tracing
    endpoint = settings.otel_exporter_otlp_traces_endpoint or settings.otel_exporter_otlp_endpoint
    if not endpoint or settings.otel_sdk_disabled.lower() == "true" or tracing.exporter_type.get():
        return None
    protocol = "grpc" if settings.otel_exporter_otlp_protocol == "grpc" else "http"
    try:
        importlib.import_module(f"opentelemetry.exporter.otlp.proto.{protocol}")
    except ImportError:
        return logger.warning("No traces are sent: install opentelemetry-exporter-otlp-proto-%s", protocol)
    rate = settings.otel_traces_sampler_arg
    tracing.exporter_type.set("otlp")
    tracing.otlp.set({"protocol": protocol, protocol: {}})  # the exporter reads the endpoint itself
    tracing.sample_rate.set(min(1, float(rate)) if re.fullmatch(r"\d+\.?\d*|\.\d+", rate) else 1)
    return tracing.excluded_urls.set([f"{path}$" for path in (*middleware.probes(settings), *_UNTRACED)])


def wanted_address(settings: Settings) -> tuple[str, int] | None:
    """Returns where the command that is running is about to listen, or None if it is not one of BentoML's."""
    context = click.get_current_context(silent=True)
    if not context or not {"host", "port"} <= context.params.keys():
        return None
    return context.params["host"] or settings.listen_host, context.params["port"] or settings.listen_port


@functools.cache
def hide_control_sockets() -> None:
    """The supervisor takes commands with no password, so it must not do so on ports that any local user can reach."""
    stock = Arbiter.__init__

    def with_private_sockets(arbiter: Arbiter, watchers: Any, endpoint: str, pubsub_endpoint: str, **rest: Any) -> None:
        folder = tempfile.mkdtemp(dir=os.environ[RUN_DIR_VARIABLE])
        stock(arbiter, watchers, endpoint=f"ipc://{folder}/control", pubsub_endpoint=f"ipc://{folder}/events", **rest)

    Arbiter.__init__ = with_private_sockets


def worker_number() -> int:
    """Counting from 0."""
    return (bentoml.server_context.worker_index or 1) - 1
