"""Puts load on a server while things go wrong, and checks every answer. The tests run short forms of these."""

import asyncio
import random
import time
import urllib.request
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import psutil

from benchmarks.servers import Server

_BAD_BODIES = (b'{"inputs": ', b"\xff\xfe\x00", b"[]", b'{"input": "a"}', b'{"inputs": 5}', b'{"inputs": {"a": [{}]}}')
_PATIENCE_SECONDS = 120


@dataclass
class Workload:
    texts: Sequence[str]
    is_right: Callable[[str, Any], bool]


@dataclass
class Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    probe_seconds: list[float] = field(default_factory=list)
    resident_bytes: list[int] = field(default_factory=list)


def session() -> aiohttp.ClientSession:
    # The keep-alive is below the five seconds after which the server closes an idle connection.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(_PATIENCE_SECONDS))


async def ask(client: aiohttp.ClientSession, url: str, subject: Workload, text: str) -> str:
    """Sends a text, and returns `right`, `wrong`, `no answer` or a refusal's status."""
    try:
        async with client.post(url, json={"inputs": text}) as response:
            if response.status != 200:
                return str(response.status)
            return "right" if subject.is_right(text, await response.json()) else "wrong"
    except (aiohttp.ClientError, TimeoutError):
        return "no answer"


def resident_bytes(server: Server) -> int:
    return sum(process.memory_info().rss for _, process in server.processes())


async def soak(server: Server, subject: Workload, clients: int, seconds: float) -> Tally:
    """Keeps the server busy for a long time. One request in ten is bad or abandoned."""
    tally, rng, end = Tally(), random.Random(0), time.monotonic() + seconds

    async def one(client: aiohttp.ClientSession) -> str:
        draw, text = rng.random(), rng.choice(subject.texts)
        if draw < 0.05:
            async with client.post(server.url, data=rng.choice(_BAD_BODIES)) as response:
                return f"bad: {response.status}"
        try:
            async with asyncio.timeout(rng.expovariate(2) if draw < 0.1 else None):
                return await ask(client, server.url, subject, text)
        except TimeoutError:
            return "abandoned"

    async def keep_sending(client: aiohttp.ClientSession) -> None:
        while time.monotonic() < end:
            outcome = await one(client)
            tally.outcomes[outcome] += 1

    def keep_probing() -> None:
        """Probes from a thread, independent as a kubelet is. In the callers' loop it would wait for their checks."""
        while (sent := time.monotonic()) < end:
            urllib.request.urlopen(server.url + "/health", timeout=_PATIENCE_SECONDS).close()
            tally.probe_seconds.append(time.monotonic() - sent)
            if len(tally.probe_seconds) % 10 == 1:
                tally.resident_bytes.append(resident_bytes(server))
            time.sleep(0.1)

    async with session() as client:
        await asyncio.gather(asyncio.to_thread(keep_probing), *(keep_sending(client) for _ in range(clients)))
    return tally


async def flood(url: str, subject: Workload, rate: float, seconds: float) -> list[tuple[str, float, float]]:
    """Sends Poisson arrivals in an open loop. Returns each outcome, when it came, and how long it took."""
    rng, started, due, sent = random.Random(0), time.monotonic(), 0.0, []

    async def one(client: aiohttp.ClientSession, due: float) -> tuple[str, float, float]:
        outcome = await ask(client, url, subject, rng.choice(subject.texts))
        return outcome, (ended := time.monotonic() - started), ended - due

    async with session() as client:
        while (due := due + rng.expovariate(rate)) < seconds:
            await asyncio.sleep(started + due - time.monotonic())
            sent.append(asyncio.create_task(one(client, due)))
        return await asyncio.gather(*sent)


@asynccontextmanager
async def _loaded(url: str, subject: Workload, clients: int) -> AsyncIterator[list[tuple[float, str]]]:
    """Keeps the clients sending, and yields each request's time and outcome. A client stops at its first failure."""
    outcomes: list[tuple[float, str]] = []
    rng, going = random.Random(0), True

    async def keep_sending(client: aiohttp.ClientSession) -> None:
        outcome = "right"
        while going and outcome == "right":
            sent, outcome = time.monotonic(), await ask(client, url, subject, rng.choice(subject.texts))
            outcomes.append((sent, outcome))

    async with session() as client:
        senders = asyncio.gather(*(keep_sending(client) for _ in range(clients)))
        try:
            yield outcomes
        finally:
            going = False
            await senders


async def _more_answers(outcomes: list[tuple[float, str]], count: int) -> None:
    wanted = len(outcomes) + count
    async with asyncio.timeout(_PATIENCE_SECONDS):
        while len(outcomes) < wanted:
            await asyncio.sleep(0.01)


def _running(processes: Sequence[psutil.Process]) -> int:
    count = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            count += process.status() != psutil.STATUS_ZOMBIE
    return count


async def kill_runners(server: Server, subject: Workload, clients: int, kills: int) -> Counter[str]:
    rng, killed = random.Random(0), []
    async with _loaded(server.url, subject, clients) as outcomes:
        for _ in range(kills):
            await _more_answers(outcomes, 2 * clients)
            await asyncio.sleep(rng.random() / 2)
            killed += [process for role, process in server.processes() if role == "runner"]
            killed[-1].kill()
        await _more_answers(outcomes, 2 * clients)
    return Counter(outcome for _, outcome in outcomes) + Counter({"left behind": _running(killed)})


async def terminate(server: Server, subject: Workload, clients: int, delay: float) -> Counter[str]:
    """Sends SIGTERM under load. A request sent in the last quarter of a second may cross the signal and be refused."""
    async with _loaded(server.url, subject, clients) as outcomes:
        await _more_answers(outcomes, clients)
        await asyncio.sleep(delay)
        processes = [process for _, process in server.processes()]
        server.process.terminate()
        signalled = time.monotonic()
        code = await asyncio.to_thread(server.process.wait, _PATIENCE_SECONDS)
    found = Counter("refused" if sent > signalled - 0.25 and x == "503" else x for sent, x in outcomes)
    found["unaccepted"] = sum(sent > signalled and outcome == "no answer" for sent, outcome in outcomes)
    found["no answer"] -= found["unaccepted"]
    return found + Counter({"left behind": _running(processes), f"exit code {code}": 1})
