"""Carries the front's calls to the model service, over HTTP or within the process."""

import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit
from urllib.request import url2pathname

import aiohttp
from opentelemetry import propagate

from tiffin.errors import InternalError, Unavailable
from tiffin.formats.packing import MEDIA_TYPE, pack, pack_in_pieces, unpack
from tiffin.front.client.unix_http import UnixHttp

# The model service closes an idle connection after five seconds.
_KEEP_ALIVE_SECONDS = 4
_SLICE_BYTES = 1 << 20
_UNREACHABLE = "the model service cannot be reached"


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
        address, headers = urlsplit(url), {**headers, "Content-Type": MEDIA_TYPE}
        self._unix_http: UnixHttp | None = None
        connector: aiohttp.BaseConnector
        if address.scheme == "file":
            path = _lasting(url2pathname(address.path), run_dir)
            connector = aiohttp.UnixConnector(path, limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
            self._url, self._unix_http = "http://localhost", UnixHttp(path, headers, _KEEP_ALIVE_SECONDS)
        else:
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
            self._url = url.replace("tcp://", "http://").rstrip("/")
        self._session = aiohttp.ClientSession(
            connector=connector,
            headers=headers,
            timeout=aiohttp.ClientTimeout(),  # A slow request is not a fault, so there is no timeout.
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def call(self, api: str, **arguments: Any) -> Any:
        body, headers = _written(arguments)
        if self._unix_http and api == "predict" and isinstance(body, bytes):
            try:
                status, answer = await self._unix_http.post(api, body, headers)
            except OSError as error:
                raise Unavailable(_UNREACHABLE) from error
            _require_success(status)
            return unpack(answer)
        async with self._post(api, body, headers) as response:
            return unpack(await response.read())

    async def stream(self, **arguments: Any) -> AsyncGenerator[bytes, None]:
        async with self._post("stream", *_written(arguments)) as response:
            async for piece in response.content.iter_any():
                yield piece

    @asynccontextmanager
    async def _post(self, api: str, body: Any, headers: dict[str, str]) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.post(f"{self._url}/{api}", data=body, headers=headers) as response:
                _require_success(response.status)
                yield response
        except aiohttp.ClientError as error:
            raise Unavailable(_UNREACHABLE) from error

    async def close(self) -> None:
        if self._unix_http:
            self._unix_http.close()
        await self._session.close()


def _written(arguments: dict[str, Any]) -> tuple[bytes | AsyncIterator[bytes], dict[str, str]]:
    """Returns a body and its headers."""
    packed_requests = [arguments["request"]] if "request" in arguments else arguments.get("requests", ())
    is_large = sum(len(payload) for _, _, payload in packed_requests) > _SLICE_BYTES
    pieces = list(pack_in_pieces(arguments)) if is_large else [pack(arguments)]
    headers = {"Content-Length": str(sum(map(len, pieces)))}
    propagate.inject(headers)
    return pieces[0] if len(pieces) == 1 else _sliced(pieces), headers


def _require_success(status: int) -> None:
    if status in (502, 503, 504):  # These come from a load balancer between the services.
        raise Unavailable("the model service is not available")
    if status == 401:
        raise InternalError("the front and the model service need the same TIFFIN_API_KEY")
    if status != 200:
        raise InternalError(f"the model service answered {status}")


async def _sliced(pieces: list[bytes]) -> AsyncIterator[bytes]:
    for piece in pieces:
        for start in range(0, len(piece), _SLICE_BYTES):
            yield piece[start : start + _SLICE_BYTES]


def _lasting(socket_path: str, run_dir: Path | None) -> str:
    """Links to the socket, because at SIGTERM the supervisor deletes it while accepted requests still need it."""
    if run_dir:
        with suppress(OSError):
            os.link(socket_path, link := run_dir / f"{os.getpid()}.sock")
            return str(link)
    return socket_path
