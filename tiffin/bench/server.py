"""The server that is to be timed. It must say that it is a Tiffin before it gets any load."""

import asyncio
from collections import Counter
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp
import orjson

from tiffin.bench.load import refusal_text
from tiffin.errors import StartupError, one_line, quoted

LOAD_SECONDS = 120

_ANSWER_SECONDS = 15
_MAX_INFO_BYTES = 16 << 20


class RunningServer:
    def __init__(self, address: str, key: str, model: str | None) -> None:
        self.url = _root(address)
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._model = model

    @property
    def path(self) -> str:
        return f"/models/{quote(self._model, safe='')}" if self._model else "/"

    def describe(self) -> dict[str, Any]:
        """Returns the model's /info once the model is loaded. Raises StartupError."""
        default = self._info({}, _ANSWER_SECONDS)["model_id"]
        model = self._info({"model": self._model or default}, LOAD_SECONDS)
        if "medium" not in model:
            raise StartupError("that server's Tiffin is older than this command; upgrade it")
        return model

    def counters(self) -> Counter[str] | None:
        """Returns the totals in /stats that a stream's headers cannot give, or None if they cannot be had."""
        with suppress(TimeoutError, aiohttp.ClientError, orjson.JSONDecodeError, KeyError):
            stats = orjson.loads(asyncio.run(self._get("/stats", {}, _ANSWER_SECONDS))[1])
            return Counter({name: stats[name] for name in ("items", "forward_passes", "requests", "queue_seconds")})
        return None

    def _info(self, query: dict[str, str], seconds: float) -> dict[str, Any]:
        try:
            status, body = asyncio.run(self._get("/info", query, seconds))
        except TimeoutError:
            late = "the model is still loading" if query else f"{self.url} does not answer"
            raise StartupError(f"{late} after {seconds} s") from None
        except (aiohttp.ClientError, UnicodeError) as error:
            raise StartupError(f"cannot reach {self.url}; is the server running? ({one_line(error, 150)})") from None
        if status == 401:
            problem = "refused the key in TIFFIN_API_KEY" if self.headers else "needs its key: set TIFFIN_API_KEY"
            raise StartupError(f"the server {problem}")
        if status == 503 or (query and status != 200):
            raise StartupError(refusal_text(body))
        with suppress(orjson.JSONDecodeError):
            if isinstance(info := orjson.loads(body), dict) and {"model_id", "max_wait_ms"} <= info.keys():
                return info
        raise StartupError(f"{self.url}/info is not a Tiffin server's; give the server's own address, with no route")

    async def _get(self, path: str, query: dict[str, str], seconds: float) -> tuple[int, bytes]:
        async with (
            aiohttp.ClientSession(headers=self.headers, timeout=aiohttp.ClientTimeout(seconds)) as session,
            session.get(self.url + path, params=query, allow_redirects=False) as response,
        ):
            try:
                return response.status, await response.content.readexactly(_MAX_INFO_BYTES)
            except asyncio.IncompleteReadError as shorter:  # This is the normal case: the body is below the limit.
                return response.status, shorter.partial


def _root(address: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(address if "://" in address else f"http://{address}")
        if parts.username is not None:
            raise StartupError("the address cannot hold a password; a key goes in TIFFIN_API_KEY")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
    raise StartupError(f"{quoted(address, 100)} is not an address such as localhost:3000")
