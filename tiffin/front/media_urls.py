"""Fetches the files that a request names by URL, from the hosts that TIFFIN_MEDIA_HOSTS lists."""

import asyncio
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import aiohttp
from yarl import URL

from tiffin.errors import BadInput, TooLarge, quoted
from tiffin.messages import MAX_MEDIA_BODY_BYTES, FetchedUrl, Request

MAX_BYTES = MAX_MEDIA_BODY_BYTES  # This limits all of a request's files together.
MAX_SECONDS = 30
MAX_URLS = 64
MAX_REDIRECTS = 3

_URL = re.compile(r"https?://\S{1,8000}", re.IGNORECASE)
_TEXT_KEYS = {"text", "content", "question", "prompt", "negative_prompt", "candidate_labels"}
_DEFAULT_PORTS = (80, 443)


async def fetch_media(request: Request, hosts: Sequence[str], hold: Callable[[int], None]) -> None:
    """Fetches the URLs in the inputs, in place. `hold` gets the size of each chunk that arrives, and may raise."""
    inputs = [request.inputs]
    places = [(holder, key) for holder, key in _strings(inputs) if _listed(holder[key], hosts)]
    if not places:
        return
    if len(places) > MAX_URLS:
        raise TooLarge(f"a request may name {MAX_URLS} URLs, and this has {len(places)}")
    async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar(), auto_decompress=False) as session:
        fetcher = _Fetcher(session, hosts, hold)
        try:
            async with asyncio.timeout(MAX_SECONDS):
                for holder, key in places:
                    fetched = FetchedUrl(holder[key])
                    fetched.data = await fetcher.get(URL(fetched[:], encoded=fetched.isascii()))
                    holder[key] = fetched
        except TimeoutError:
            raise BadInput(f"the request's URLs were not fetched within {MAX_SECONDS} s") from None
    request.inputs = inputs[0]


def _strings(holder: Any) -> Iterator[tuple[Any, Any]]:
    """Yields the container and key of each string that may name a file."""
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, dict | list) and key != "candidate_labels":
            yield from _strings(value)
        elif isinstance(value, str) and key not in _TEXT_KEYS:
            yield holder, key


def _listed(text: str, hosts: Sequence[str]) -> bool:
    try:
        return bool(_URL.fullmatch(text)) and _allowed(URL(text), hosts)
    except ValueError:
        return False


def _allowed(url: URL, hosts: Sequence[str]) -> bool:
    """Returns whether the URL's host is listed. It takes the parsed URL that the client will use, so both agree."""
    if url.scheme not in ("http", "https") or not url.raw_host or url.user or url.password:
        return False
    for entry in hosts:
        wanted = URL(f"//{entry.removeprefix('*.')}")
        own = url.raw_host.lower()
        is_host = own.endswith(f".{wanted.raw_host}") if entry.startswith("*.") else own == wanted.raw_host
        if is_host and url.port in ([wanted.explicit_port] if wanted.explicit_port else _DEFAULT_PORTS):
            return True
    return False


class _Fetcher:
    """Downloads a request's files. Its errors name only the host, because the rest of a URL may be a signature."""

    def __init__(self, session: aiohttp.ClientSession, hosts: Sequence[str], hold: Callable[[int], None]) -> None:
        self._session = session
        self._hosts = hosts
        self._hold = hold
        self._room = MAX_BYTES

    async def get(self, url: URL) -> bytes:
        where = f"the URL on {quoted(url.raw_host, 100)}"
        try:
            for _ in range(MAX_REDIRECTS + 1):
                if not _allowed(url, self._hosts):
                    raise BadInput(f"{where} leads to a host that TIFFIN_MEDIA_HOSTS does not list")
                plain = {"Accept-Encoding": "identity"}
                async with self._session.get(url, allow_redirects=False, headers=plain) as response:
                    if response.status == 200:
                        return await self._body(response)
                    if response.status not in (301, 302, 303, 307, 308) or "Location" not in response.headers:
                        raise BadInput(f"{where} answered {response.status}")
                    location = response.headers["Location"]
                    url = url.join(URL(location, encoded=location.isascii()))
        except (aiohttp.ClientError, ValueError) as error:
            raise BadInput(f"{where} cannot be fetched: {type(error).__name__}") from None
        raise BadInput(f"{where} redirects more than {MAX_REDIRECTS} times")

    async def _body(self, response: aiohttp.ClientResponse) -> bytes:
        too_large = TooLarge(f"the files at the request's URLs are larger than {MAX_BYTES >> 20} MiB")
        if (response.content_length or 0) > self._room:
            raise too_large
        chunks = []
        async for chunk in response.content.iter_any():
            self._room -= len(chunk)
            if self._room < 0:
                raise too_large
            self._hold(len(chunk))
            chunks.append(chunk)
        return b"".join(chunks)
