"""The two BentoML services. This file only wires them up; docs/architecture.md traces a request."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict
from functools import partial
from typing import Any

import bentoml

from tiffin import glue, metrics, supervisor
from tiffin.front import calls
from tiffin.front.app import build_app
from tiffin.front.gateway import Gateway
from tiffin.host.host import Host
from tiffin.jobs.batches import Batches
from tiffin.jobs.routes import ROUTES
from tiffin.jobs.store import Store
from tiffin.prompts import read_templates
from tiffin.settings import read_settings, settings_or_defaults

GATEWAY_TIMEOUT_SECONDS = 3600  # for BentoCloud's gateway; the services set no deadline themselves

settings = settings_or_defaults()
app = build_app(settings, ROUTES)


@bentoml.service(
    service_class=glue.TunedService,
    workers=settings.workers,
    traffic={"timeout": GATEWAY_TIMEOUT_SECONDS},
    logging={"access": {"enabled": False}},
)
class Model:
    """Holds the model, in a child process of each worker. Requests and replies are pickled: keep it private."""

    @bentoml.on_deployment
    def prepare_supervisor() -> None:
        supervisor.prepare()

    def __init__(self) -> None:
        own = read_settings()
        give_up = partial(supervisor.end_server, own)
        self.host = Host(own, glue.worker_number(), metrics.RunnerMetrics().record, give_up)

    @bentoml.api(batchable=True, max_batch_size=max(256, settings.tiffin_max_batch_size))
    async def predict(self, requests: list[tuple[int, bytes]]) -> list[bytes]:
        """Light requests, each with its count of inputs. The dispatcher merges concurrent calls."""
        return await self.host.run([request for _, request in requests])

    @bentoml.api
    async def predict_heavy(self, requests: list[bytes]) -> list[bytes]:
        """Past the dispatcher, which would hold everyone's results until the longest was done."""
        return await self.host.run(requests)

    @bentoml.api
    async def stream(self, request: bytes) -> AsyncGenerator[bytes, None]:
        """A language model's replies, as it writes them."""
        async with aclosing(self.host.stream(request)) as replies:
            async for some in replies:
                yield some

    @bentoml.api
    async def status(self) -> dict[str, Any]:
        return asdict(self.host.status())

    @bentoml.api
    async def describe(self) -> dict[str, Any]:
        """What the model takes and gives. It waits for a model that is loading."""
        return await self.host.describe()

    @bentoml.api
    async def totals(self) -> dict[str, float]:
        return metrics.totals()

    async def __is_ready__(self) -> bool:
        return self.host.status().loaded is not None

    @bentoml.on_shutdown
    async def close(self) -> None:
        await self.host.close()


@bentoml.service(
    service_class=glue.TunedService,
    http={"port": settings.port},
    traffic={"timeout": GATEWAY_TIMEOUT_SECONDS},
    runner_probe={"enabled": False},  # __is_ready__ answers from the gateway's cached status
)
@bentoml.asgi_app(app)
class Front:
    """Owns HTTP: the Inference Toolkit's routes and OpenAI's."""

    model = bentoml.depends(Model)

    @bentoml.on_deployment
    def prepare_supervisor() -> None:
        supervisor.prepare()

    @bentoml.on_startup
    async def connect(self) -> None:
        app.state.templates = read_templates(settings.tiffin_prompts)
        self.gateway = app.state.gateway = Gateway(calls.connect(self.model), Front.url)  # type: ignore[attr-defined]
        self.batches = app.state.batches = Batches(app, Store(settings.data_dir))

    async def __is_ready__(self) -> bool:
        return self.gateway.watch.state == "ready"

    @bentoml.on_shutdown
    async def close(self) -> None:
        await self.batches.close()
        await self.gateway.close()
