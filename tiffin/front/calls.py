"""Calls to the model service."""

import pickle
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Protocol
from urllib.parse import urlsplit
from urllib.request import url2pathname

import aiohttp
from opentelemetry import propagate

from tiffin.errors import InternalError, Unavailable
from tiffin.messages import PICKLE_TYPE

# Below the five seconds after which the model service closes an idle connection.
_KEEP_ALIVE_SECONDS = 4


class ModelService(Protocol):
    async def call(self, api: str, **arguments: Any) -> Any:
        """Calls one of the APIs of service.py's Model."""

    def stream(self, request: bytes) -> AsyncGenerator[bytes, None]:
        """In pieces of any size. Closing it ends the request's work."""

    async def close(self) -> None: ...


def connect(dependency: Any) -> ModelService:
    """Takes what `bentoml.depends` resolved to."""
    client = dependency.to_async
    return _Remote(client.url, client.default_headers) if hasattr(client, "url") else _InProcess(client)


class _InProcess:
    """`bentoml serve --development` runs both services in one process, with no dispatcher."""

    def __init__(self, model: Any) -> None:
        self._model = model

    async def call(self, api: str, **arguments: Any) -> Any:
        return await getattr(self._model, api)(**arguments)

    def stream(self, request: bytes) -> AsyncGenerator[bytes, None]:
        return self._model.stream(request=request)

    async def close(self) -> None:
        pass


class _Remote:
    """Speaks BentoML's protocol without its proxy, which allows 100 connections and cuts live calls to renew them."""

    def __init__(self, url: str, headers: dict[str, str]) -> None:
        address = urlsplit(url)
        connector: aiohttp.BaseConnector
        if address.scheme == "file":
            path = url2pathname(address.path)
            connector = aiohttp.UnixConnector(path, limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
            self._url = "http://localhost"
        else:
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
            self._url = url.replace("tcp://", "http://").rstrip("/")
        self._session = aiohttp.ClientSession(
            connector=connector,
            headers={**headers, "Content-Type": PICKLE_TYPE},
            timeout=aiohttp.ClientTimeout(),  # a slow request is not a fault
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def call(self, api: str, **arguments: Any) -> Any:
        async with self._post(api, arguments) as response:
            return pickle.loads(await response.read())

    async def stream(self, request: bytes) -> AsyncGenerator[bytes, None]:
        async with self._post("stream", {"request": request}) as response:
            async for piece in response.content.iter_any():
                yield piece

    @asynccontextmanager
    async def _post(self, api: str, arguments: dict[str, Any]) -> AsyncIterator[aiohttp.ClientResponse]:
        trace: dict[str, str] = {}
        propagate.inject(trace)
        body = pickle.dumps(arguments, pickle.HIGHEST_PROTOCOL)
        try:
            async with self._session.post(f"{self._url}/{api}", data=body, headers=trace) as response:
                if response.status in (502, 503, 504):  # from a load balancer between the services
                    raise Unavailable("the model service is not available")
                if response.status != 200:
                    raise InternalError(f"the model service answered {response.status}")
                yield response
        except aiohttp.ClientError as error:
            raise Unavailable("the model service cannot be reached") from error

    async def close(self) -> None:
        await self._session.close()
