"""A closed-loop load: each client sends its next request when the last is answered."""

import asyncio
import time
from collections.abc import Iterator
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
    """Stops sending when the bodies or the seconds run out, then waits for what is in flight."""
    return uvloop.run(_run(url, bodies, clients, seconds))


def _typed(body: bytes) -> dict[str, str]:
    return {"Content-Type": {b"RI": "audio/wav", b"\xff\xd8": "image/jpeg"}.get(body[:2], "application/json")}


async def _run(url: str, bodies: Iterator[bytes], clients: int, seconds: float) -> Outcome:
    outcome = Outcome()

    async def client(session: aiohttp.ClientSession) -> None:
        while time.perf_counter() < started + seconds and (body := next(bodies, None)):
            sent = time.perf_counter()
            try:
                async with session.post(url, data=body, headers=_typed(body), raise_for_status=True) as response:
                    await response.read()
                outcome.latencies.append(time.perf_counter() - sent)
            except (aiohttp.ClientError, TimeoutError):
                outcome.failures += 1

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(_REQUEST_TIMEOUT_SECONDS),
    ) as session:
        started = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(clients)))
        outcome.seconds = time.perf_counter() - started
    return outcome
