"""The class of both services, which changes BentoML's defaults. docs/architecture.md lists each change."""

import functools
import gc
import os
import tempfile
from pathlib import Path
from typing import Any

import bentoml
import click
from _bentoml_impl.client import RemoteProxy
from _bentoml_impl.server.app import ContextMiddleware, ServiceAppFactory
from bentoml._internal.configuration.containers import BentoMLContainer
from bentoml._internal.server.http.instruments import RunnerTrafficMetricsMiddleware
from bentoml._internal.utils.circus import Arbiter
from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
from starlette.middleware import Middleware

from tiffin.config.settings import RUN_DIR_VARIABLE, Settings, read_settings
from tiffin.errors import StartupError
from tiffin.front import middleware
from tiffin.front.client.transport import HttpTransport, InProcess, ModelService
from tiffin.front.direct_routes import DirectRoutes
from tiffin.front.disconnects import CancelOnDisconnect
from tiffin.front.model_paths import ModelPaths
from tiffin.serving import supervisor
from tiffin.serving.connections import guard_connections
from tiffin.serving.direct_calls import DirectCalls
from tiffin.serving.dispatcher import EagerDispatcher
from tiffin.serving.internals import changed, require_names
from tiffin.serving.telemetry import set_up_logs, set_up_tracing
from tiffin.serving.traffic import TrafficMetrics

# At Python's 700, the collector walks the objects of the requests in flight again and again, and frees nothing.
_YOUNG_OBJECTS = 20_000


class _FrontApis:
    """Declares POST /predict for BentoML's clients. These are only signatures: the front's own route answers."""

    @bentoml.api(route="/predict")
    def predict(self, inputs: Any, parameters: dict[str, Any] | None = None) -> Any:
        """The model's task. /docs shows its inputs and parameters."""

    @bentoml.api(route="/predict")
    def predict_file(self, inputs: Path, parameters: dict[str, Any] | None = None) -> Any:
        """The same for an image, a recording, or a file of rows."""


class TunedService(bentoml.Service):
    def schema(self) -> dict[str, Any]:
        """Adds the front's route to the schema that BentoML's clients read, which lists no mounted app's."""
        schema = super().schema()
        if self.mount_apps:
            schema["routes"] += [_FrontApis.predict.schema(), _FrontApis.predict_file.schema()]
        return schema

    def to_asgi(self, is_main: bool = True) -> Any:
        settings = read_settings()  # The import's settings may be the defaults, which have no API key.
        set_up_logs(settings)
        try:
            return self._tuned_app(settings, is_main)
        except StartupError as error:  # BentoML would start this worker again for ever.
            supervisor.end_server(settings, str(error))
            raise

    def _tuned_app(self, settings: Settings, is_main: bool) -> Any:
        if settings.tiffin_run_dir:
            # BentoML's folder is shared by all of a user's servers, and each wipes it when it starts.
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(settings.tiffin_run_dir / "metrics")
            guard_connections(settings.tiffin_max_queue_mb * 2**20)
            gc.set_threshold(_YOUNG_OBJECTS)

        self.inject_config()
        set_up_tracing(settings)
        factory = ServiceAppFactory(self, is_main=is_main)
        require_names(factory, "timeout", "dispatchers", "enable_metrics", "_service_instance")
        require_names(ServiceAppFactory, "adaptive_batch_size_hist")
        # Its timer is never cancelled, and holds 5 KB of every request until it fires.
        factory.timeout = None
        for name, stock in factory.dispatchers.items():
            factory.dispatchers[name] = EagerDispatcher(stock, settings)
        app = factory()
        for mounted, *_ in self.mount_apps:  # Otherwise a mounted app would never see an unknown route.
            app.exception_handlers.update(mounted.exception_handlers)
        stock_classes = {each.cls for each in app.user_middleware}
        for wanted in [OpenTelemetryMiddleware, *[RunnerTrafficMetricsMiddleware] * factory.enable_metrics]:
            if wanted not in stock_classes:
                raise changed(f"the use of {wanted.__name__}")
        require_names(RunnerTrafficMetricsMiddleware, "_setup")
        direct = [Middleware(DirectRoutes, mounted) for mounted, *_ in self.mount_apps]
        # The model service has no mounted app, and may be served alone.
        direct = direct or [Middleware(DirectCalls, factory, settings.workers)]
        contexts = [each for each in app.user_middleware if each.cls is ContextMiddleware]  # Only BentoML reads them.
        others = [each for each in app.user_middleware if each.cls is not ContextMiddleware]
        app.user_middleware = [*self._middleware(others, settings, is_main), *direct, *contexts]
        return app

    def _middleware(self, stock: list[Any], settings: Settings, is_main: bool) -> list[Middleware]:
        """Returns the middleware, the outermost first."""
        mounted = [app for app, *_ in self.mount_apps]
        routes = [*middleware.probes(settings), "/metrics", *(route.path for app in mounted for route in app.routes)]
        ours, others = [], []

        def models() -> list[str]:
            return status.names if mounted and (status := mounted[0].state.gateway.poller.status) else []

        for each in stock:
            if each.cls is RunnerTrafficMetricsMiddleware:
                ours.append(Middleware(TrafficMetrics, routes, models, **each.kwargs))  # type: ignore[arg-type]
            elif each.cls is not OpenTelemetryMiddleware:
                others.append(each)
            elif BentoMLContainer.tracing.exporter_type.get():  # Without an exporter, nobody reads spans.
                ours.append(Middleware(each.cls, **each.kwargs, exclude_spans=["receive", "send"]))
        if mounted:
            ours.append(Middleware(middleware.AccessLog, settings, lambda: mounted[0].state.gateway.admission.stopping))
        if settings.tiffin_cors_origins and is_main:  # It goes first, since a preflight has no key.
            ours.append(middleware.cors(settings))
        if settings.api_key:
            ours.append(Middleware(middleware.RequireKey, settings))
        if mounted:
            ours.append(Middleware(ModelPaths, mounted[0]))
        return [*ours, *others, Middleware(CancelOnDisconnect)]


def connect(dependency: Any, settings: Settings) -> ModelService:
    """Takes what `bentoml.depends` resolved to, and returns the way to call it."""
    if isinstance(dependency, RemoteProxy):
        key = {"X-API-Key": settings.api_key} if settings.api_key else {}
        proxy = dependency.to_async
        return HttpTransport(proxy.url, {**proxy.default_headers, **key}, settings.tiffin_run_dir)
    return InProcess(dependency.to_async)  # `bentoml serve --development` has one process, and no dispatcher.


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
    """Returns this worker's number, counting from 0."""
    return (bentoml.server_context.worker_index or 1) - 1
