"""Carries the front's calls to the model service, over HTTP or within the process."""

import os
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit
from urllib.request import url2pathname

from opentelemetry import context, propagate

from tiffin.errors import InternalError, TiffinError, Unavailable
from tiffin.formats.packing import MEDIA_TYPE, pack, pack_in_pieces, unpack
from tiffin.front.client.http_client import HttpClient, StatusError

# The model service closes an idle connection after five seconds.
_KEEP_ALIVE_SECONDS = 4
_LARGE_BYTES = 1 << 20


class ModelService(Protocol):
    async def call(self, api: str, **arguments: Any) -> Any:
        """Calls one of the APIs of service.py's Model."""

    def stream(self, **arguments: Any) -> AsyncGenerator[bytes, None]:
        """Yields a stream's bytes in pieces of any size. Closing it ends the request's work."""

    async def close(self) -> None: ...


class InProcess:
    def __init__(self, model: Any) -> None:
        self._model = model

    async def call(self, api: str, **arguments: Any) -> Any:
        return await getattr(self._model, api)(**arguments)

    def stream(self, **arguments: Any) -> AsyncGenerator[bytes, None]:
        return self._model.stream(**arguments)

    async def close(self) -> None:
        pass


class HttpTransport:
    """Calls the service without BentoML's proxy, which allows 100 connections and cuts live calls to renew them."""

    def __init__(self, url: str, headers: dict[str, str], run_dir: Path | None) -> None:
        if run_dir and url.startswith("file:"):
            # At SIGTERM the supervisor deletes the socket while accepted requests still need it, so we keep a link.
            with suppress(OSError):
                os.link(url2pathname(urlsplit(url).path), link := run_dir / f"{os.getpid()}.sock")
                url = link.absolute().as_uri()
        self._client = HttpClient(url, {**headers, "Content-Type": MEDIA_TYPE}, _KEEP_ALIVE_SECONDS)

    async def call(self, api: str, **arguments: Any) -> Any:
        try:
            return unpack(await self._client.post(api, _body(arguments), _trace_headers()))
        except (OSError, StatusError) as error:
            raise _failure(error) from error

    async def stream(self, **arguments: Any) -> AsyncGenerator[bytes, None]:
        try:
            async with aclosing(self._client.stream("stream", _body(arguments), _trace_headers())) as pieces:
                async for piece in pieces:
                    yield piece
        except (OSError, StatusError) as error:
            raise _failure(error) from error

    async def close(self) -> None:
        self._client.close()


def _body(arguments: dict[str, Any]) -> list[bytes]:
    requests = [arguments["request"]] if "request" in arguments else arguments.get("requests", ())
    is_large = sum(len(request[2]) for request in requests) > _LARGE_BYTES
    return list(pack_in_pieces(arguments)) if is_large else [pack(arguments)]


def _trace_headers() -> dict[str, str]:
    headers: dict[str, str] = {}
    if traced := context.get_current():
        propagate.inject(headers, traced)
    return headers


def _failure(error: OSError | StatusError) -> TiffinError:
    if isinstance(error, OSError):
        return Unavailable("the model service cannot be reached")
    (status,) = error.args
    if status in (502, 503, 504):  # These come from a load balancer between the services.
        return Unavailable("the model service is not available")
    if status == 401:
        return InternalError("the front and the model service need the same TIFFIN_API_KEY")
    return InternalError(f"the model service answered {status}")
