"""Loads a server: with clients that wait for their answers, or with arrivals that wait for nobody."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import aiohttp
import uvloop

_REQUEST_TIMEOUT_SECONDS = 120


@dataclass
class Outcome:
    seconds: float = 0.0
    latencies: list[float] = field(default_factory=list)  # of the answered requests
    failures: int = 0

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds


def run_load(url: str, bodies: Iterator[bytes], clients: int, seconds: float) -> Outcome:
    """Each client sends its next request when the last is answered, until the bodies or the seconds run out."""

    async def client(sender: _Sender) -> None:
        while time.perf_counter() < sender.started + seconds and (body := next(bodies, None)):
            await sender.send(body, time.perf_counter())

    async def run() -> Outcome:
        async with _sending(url) as sender:
            await asyncio.gather(*(client(sender) for _ in range(clients)))
        return sender.outcome

    return uvloop.run(run())


def run_arrivals(url: str, bodies: Iterator[bytes], rate: float, seconds: float) -> Outcome:
    """At random times. Latency counts from when a request was due, so a stalled sender hides nothing."""

    async def run() -> Outcome:
        chance = random.Random(0)
        async with _sending(url) as sender, asyncio.TaskGroup() as requests:
            due = sender.started
            while (due := due + chance.expovariate(rate)) < sender.started + seconds:
                await asyncio.sleep(due - time.perf_counter())
                requests.create_task(sender.send(next(bodies), min(due, time.perf_counter())))
        return sender.outcome

    return uvloop.run(run())


class _Sender:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url
        self.started, self.outcome = time.perf_counter(), Outcome()

    async def send(self, body: bytes, since: float) -> None:
        kind = {b"RI": "audio/wav", b"\xff\xd8": "image/jpeg"}.get(body[:2], "application/json")
        try:
            async with self._session.post(self._url, data=body, headers={"Content-Type": kind}) as response:
                await response.read()
            self.outcome.latencies.append(time.perf_counter() - since)
        except (aiohttp.ClientError, TimeoutError):
            self.outcome.failures += 1


@asynccontextmanager
async def _sending(url: str) -> AsyncIterator[_Sender]:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(_REQUEST_TIMEOUT_SECONDS)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, raise_for_status=True) as session:
        yield (sender := _Sender(session, url))
        sender.outcome.seconds = time.perf_counter() - sender.started
