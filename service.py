"""The two BentoML services. This file only wires them up; docs/architecture.md traces a request."""

import asyncio
import gc
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

import bentoml

from tiffin import metrics
from tiffin.config.catalog import DispatchedRequest
from tiffin.config.settings import GPU_BATCH_SIZE, read_settings, settings_or_defaults
from tiffin.front import monitoring
from tiffin.front.app import build_app
from tiffin.front.gateway import Gateway
from tiffin.front.prompt_file import follow_prompts
from tiffin.front.siblings import Siblings
from tiffin.host.pool import Pool
from tiffin.jobs.batches import Batches
from tiffin.jobs.identity import Identities
from tiffin.jobs.routes import ROUTES
from tiffin.jobs.store import Store
from tiffin.messages import PackedRequest
from tiffin.serving import glue, shutdown, supervisor, telemetry, watchdog
from tiffin.system.cpus import front_workers

GATEWAY_TIMEOUT_SECONDS = 3600  # This is for BentoCloud's gateway. Our own deadline is TIFFIN_REQUEST_TIMEOUT.

settings = settings_or_defaults()
app = build_app(settings, ROUTES)


@bentoml.service(
    service_class=glue.TunedService,
    workers=settings.workers,
    http={"host": settings.listen_host},
    traffic={"timeout": GATEWAY_TIMEOUT_SECONDS},
    logging={"access": {"enabled": False}},
)
class Model:
    """Holds the model, in a child process of each worker."""

    @bentoml.on_deployment
    def prepare_supervisor() -> None:
        supervisor.prepare(glue.wanted_address(settings))
        glue.hide_control_sockets()

    def __init__(self) -> None:
        own = read_settings()
        give_up = partial(supervisor.end_server, own)
        self.pool = Pool(own, glue.worker_number(), metrics.RunnerMetrics().record, give_up)
        self.identities = Identities(lambda model: self.pool.entry(model).settings)
        self.beat = asyncio.create_task(watchdog.keep_beating(own))
        shutdown.outlast_front(own)

    @bentoml.api(batchable=True, max_batch_size=max(GPU_BATCH_SIZE, settings.tiffin_max_batch_size or 0))
    async def predict(self, requests: list[DispatchedRequest]) -> list[bytes]:
        """Answers the default model's light requests. The dispatcher merges concurrent calls."""
        return await self.pool.predict(requests)

    @bentoml.api
    async def predict_heavy(self, requests: list[PackedRequest], model: str = "", task: str = "") -> list[bytes]:
        """Bypasses the dispatcher, which would hold everyone's results until the longest was done."""
        return await self.pool.predict(requests, model, task)

    @bentoml.api
    async def stream(self, request: PackedRequest, model: str = "", task: str = "") -> AsyncGenerator[bytes, None]:
        """Yields a language model's replies as it generates them."""
        async with aclosing(self.pool.stream(request, model, task)) as replies:
            async for some in replies:
                yield some

    @bentoml.api
    async def withdraw(self, numbers: list[int]) -> int:
        return await self.pool.withdraw(numbers)

    @bentoml.api
    async def status(self) -> dict[str, Any]:
        return await self.pool.status()

    @bentoml.api
    async def describe(self, model: str = "", task: str = "") -> dict[str, Any]:
        return await self.pool.describe(model, task)

    @bentoml.api
    async def tasks(self, model: str) -> list[str] | None:
        return await self.pool.tasks(model)

    @bentoml.api
    async def identity(self, model: str) -> dict[str, Any]:
        """Returns what tells this model from any other, which a stored batch records."""
        return await self.identities.of(model, await self.pool.describe(model))

    @bentoml.api
    async def totals(self, model: str = "") -> dict[str, float]:
        return metrics.totals(model)

    async def __is_ready__(self) -> bool:
        return (await self.pool.status())["state"] == "ready"

    @bentoml.on_shutdown
    async def close(self) -> None:
        await self.pool.close()
        telemetry.send_last_spans()


@bentoml.service(
    service_class=glue.TunedService,
    workers=front_workers(settings),
    http={"host": settings.listen_host, "port": settings.listen_port},
    traffic={"timeout": GATEWAY_TIMEOUT_SECONDS},
    logging={"access": {"enabled": False}},  # Our own access log has request ids.
    runner_probe={"enabled": False},  # __is_ready__ answers from the cached status instead.
)
@bentoml.asgi_app(app)
class Front:
    """Owns HTTP: the Inference Toolkit's routes and OpenAI's."""

    model = bentoml.depends(Model)

    @bentoml.on_deployment
    def prepare_supervisor() -> None:
        supervisor.prepare(glue.wanted_address(settings))
        glue.hide_control_sockets()

    @bentoml.on_startup
    async def connect(self) -> None:
        model = glue.connect(self.model, settings)
        siblings = Siblings(settings.tiffin_run_dir, glue.worker_number())
        leads = siblings.worker == 0  # Only the first front announces, reads the prompts and runs the stored batches.
        if path := settings.tiffin_prompts:
            self.watch = asyncio.create_task(follow_prompts(app, path, settings.tiffin_run_dir).watch(leads))
        own_url = Front.url if leads else None  # type: ignore[attr-defined]
        self.gateway = app.state.gateway = Gateway(model, settings, own_url, siblings)
        self.batches = app.state.batches = Batches(app, Store(settings.data_dir, settings.api_key), leads)
        self.beat = asyncio.create_task(watchdog.keep_beating(settings))
        shutdown.drain_first(settings, self.gateway.admission.drain)
        gc.freeze()  # Otherwise each full collection would stall every caller while it walks the libraries' objects.

    async def __is_ready__(self) -> bool:
        return self.gateway.state == "ready"

    async def __metrics__(self, others: str) -> str:
        return others + monitoring.toolkit_gauges(self.gateway)

    @bentoml.on_shutdown
    async def close(self) -> None:
        await self.batches.close()
        await self.gateway.close()
        telemetry.send_last_spans()
