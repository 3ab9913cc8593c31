"""Puts load on a server, in a closed loop of clients or an open loop of random arrivals."""

import asyncio
import random
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import aiohttp
import orjson
import uvloop

from tiffin.bench.streams import read_stream
from tiffin.errors import one_line
from tiffin.front.responses.events import EVENT_STREAM
from tiffin.jobs.calls import RouteCall

NO_ANSWER = 0  # This stands for the status of a request that got no response.
BROKEN_STREAM = 1  # And this for a stream whose last event is an error.

_PATIENCE_SECONDS = 120
_PAUSE_AFTER_FAILURE_SECONDS = 0.05  # Without a pause, refused clients would take the server's time from the others.
_TIMING = re.compile(r"queue;dur=([\d.]+), compute;dur=([\d.]+)")


@dataclass
class Outcome:
    seconds: float = 0.0
    latencies: list[float] = field(default_factory=list)  # Only answered requests are counted.
    failures: Counter[int] = field(default_factory=Counter)  # The key is the status.
    reasons: dict[int, str] = field(default_factory=dict)  # This keeps the first message for each status.
    abandoned: int = 0  # These requests were still waiting when the time was up.
    # A Tiffin server reports these in the headers of each answer.
    batch_sizes: list[float] = field(default_factory=list)
    queue_ms: list[float] = field(default_factory=list)
    compute_ms: list[float] = field(default_factory=list)
    # These come from streams.
    tokens: int = 0
    first_token_seconds: list[float] = field(default_factory=list)
    decode_seconds: float = 0.0  # This adds up the time from each sequence's first token to its last.
    token_gaps: int = 0

    @property
    def unanswered(self) -> int:
        return self.failures.total() + self.abandoned

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds

    @property
    def throughput(self) -> float:
        """Counts tokens a second where there are any, because answers differ in length. Otherwise this is `rate`."""
        return self.tokens / self.seconds or self.rate

    @property
    def seconds_between_tokens(self) -> float | None:
        """Returns a mean. The server sends a stream's middle tokens in groups, so a single gap cannot be timed."""
        return self.decode_seconds / self.token_gaps if self.token_gaps else None


def run_load(
    url: str,
    calls: Iterator[RouteCall],
    clients: int,
    seconds: float,
    patience: float = _PATIENCE_SECONDS,
    headers: Mapping[str, str] | None = None,
) -> Outcome:
    """Each client sends its next request when the last is answered, until the calls or the seconds run out.

    Answers that are then due get `patience` seconds more.
    """

    async def client(sender: _Sender) -> None:
        while time.perf_counter() < sender.started + seconds and (call := next(calls, None)):
            if not await sender.send(call, time.perf_counter()):
                await asyncio.sleep(_PAUSE_AFTER_FAILURE_SECONDS)

    async def run() -> Outcome:
        async with _sending(url, seconds + patience, headers) as sender, asyncio.TaskGroup() as running:
            for _ in range(clients):
                running.create_task(client(sender))
        return sender.outcome

    return uvloop.run(run())


def run_arrivals(url: str, calls: Iterator[RouteCall], rate: float, seconds: float) -> Outcome:
    """Sends requests at random times. Latency counts from when each was due, so a stalled sender hides nothing."""

    async def run() -> Outcome:
        rng = random.Random(0)
        async with _sending(url, seconds + _PATIENCE_SECONDS) as sender, asyncio.TaskGroup() as running:
            due = sender.started
            while (due := due + rng.expovariate(rate)) < sender.started + seconds:
                await asyncio.sleep(due - time.perf_counter())
                running.create_task(sender.send(next(calls), min(due, time.perf_counter())))
        return sender.outcome

    return uvloop.run(run())


def refusal_text(body: bytes) -> str:
    """Returns the message of an error response, in any of our protocols' envelopes."""
    with suppress(orjson.JSONDecodeError, KeyError, TypeError):
        error = orjson.loads(body)["error"]
        return str(error["message"] if isinstance(error, dict) else error)[:400]
    return " ".join(body[:100].decode(errors="replace").split())


class _Sender:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url
        self.started, self.outcome = time.perf_counter(), Outcome()

    async def send(self, call: RouteCall, since: float) -> bool:
        outcome, headers = self.outcome, {"Content-Type": call.content_type}
        try:
            # A redirect would send the load to a server that the user has not named.
            posting = self._session.post(self._url + call.path, data=call.body, headers=headers, allow_redirects=False)
            async with posting as response:
                is_stream = response.content_type == EVENT_STREAM
                start = await response.content.readany() if is_stream else b""  # A stream sends nothing before a token.
                first = time.perf_counter()
                body = start + await response.read()
        except aiohttp.ClientError as error:
            return self._fail(NO_ANSWER, one_line(error))
        except asyncio.CancelledError:
            outcome.abandoned += 1
            raise
        if response.status >= 300:
            return self._fail(response.status, refusal_text(body))
        last = time.perf_counter()
        if is_stream:
            tokens, sequences, fault = read_stream(body)
            if fault:
                return self._fail(BROKEN_STREAM, fault[:400])
            outcome.tokens += tokens
            outcome.first_token_seconds.append(first - since)
            if tokens > sequences:
                outcome.decode_seconds += (last - first) * sequences
                outcome.token_gaps += tokens - sequences
        outcome.latencies.append(last - since)
        if timing := _TIMING.match(response.headers.get("Server-Timing", "")):
            outcome.batch_sizes.append(int(response.headers.get("X-Batch-Size", 0)))
            outcome.queue_ms.append(float(timing[1]))
            outcome.compute_ms.append(float(timing[2]))
        return True

    def _fail(self, status: int, reason: str) -> bool:
        self.outcome.failures[status] += 1
        self.outcome.reasons.setdefault(status, reason)
        return False


@asynccontextmanager
async def _sending(url: str, seconds: float, headers: Mapping[str, str] | None = None) -> AsyncIterator[_Sender]:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, headers=headers) as session:
        sender = _Sender(session, url)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                yield sender
        sender.outcome.seconds = time.perf_counter() - sender.started
