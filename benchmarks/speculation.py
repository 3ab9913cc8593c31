"""Compares chats with and without speculative decoding, over HTTP. The rates include the prompts' time."""

import argparse
import asyncio
import statistics
import time
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import aiohttp
import orjson
import uvloop

from benchmarks.servers import Server
from benchmarks.tables import row, spread
from tiffin.samples.texts import distinct_texts

_ROUTE = "/v1/chat/completions"
_SENTENCES = 5
_TOPICS = (
    "the sea",
    "an old library",
    "winter",
    "a journey by train",
    "bread",
    "the first telescope",
    "a city at night",
)


class Work(NamedTuple):
    prompt: str  # It may have places for a `passage`, a `topic` and a `number`.
    clients: int = 1
    requests: int = 4
    max_tokens: int = 128

    def prompts(self, texts: Iterator[str], number: int) -> list[str]:
        numbers = range(number * self.requests, (number + 1) * self.requests)
        return [
            self.prompt.format(passage=" ".join(islice(texts, _SENTENCES)), topic=_TOPICS[at % len(_TOPICS)], number=at)
            for at in numbers
        ]


_PROSE = "Essay {number}: write at length about {topic}."
WORKS = {
    "edit": Work("Fix the spelling in this text, and change nothing else:\n\n{passage}"),
    "quote": Work("{passage}\n\nRepeat the text above word for word."),
    "extract": Work("{passage}\n\nCopy out the sentences of the text above that state a rule."),
    "prose": Work(_PROSE, max_tokens=96),
    "sixteen": Work(_PROSE, 16, 32, 64),
}


async def _rate(url: str, work: Work, prompts: list[str]) -> float:
    places, started = asyncio.Semaphore(work.clients), time.perf_counter()

    async def tokens(prompt: str) -> int:
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": work.max_tokens, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        async with places, session.post(url, json=body, raise_for_status=True) as response:
            events = [line async for line in response.content if line.startswith(b"data: {")]
        return orjson.loads(events[-1].removeprefix(b"data: "))["usage"]["completion_tokens"]

    async with aiohttp.ClientSession() as session:
        return sum(await asyncio.gather(*map(tokens, prompts))) / (time.perf_counter() - started)


def compare(name: str, ours: Server, urls: dict[str, str], texts: Iterator[str], rounds: int) -> None:
    def drafts() -> list[float]:
        return [ours.counter(f"tiffin_{kind}_tokens_total") for kind in ("draft", "accepted_draft")]

    work, before = WORKS[name], drafts()
    rates: dict[str, list[float]] = {each: [] for each in urls}
    for number in range(rounds):
        prompts = work.prompts(texts, number)
        for each in list(urls)[:: -1 if number % 2 else 1]:
            rates[each].append(uvloop.run(_rate(urls[each], work, prompts)))
    own, *others = rates.values()
    drafted, accepted = (after - first for after, first in zip(drafts(), before, strict=True))
    ratios = (spread([a / b for a, b in zip(own, other, strict=True)]) for other in others)
    row(name, f"{statistics.median(own):.0f}", f"{accepted / (drafted or 1):.0%}", *ratios)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speculation", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--works", nargs="+", choices=list(WORKS), default=list(WORKS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", action="append", default=[], metavar="[NAME=]URL", help=f"of {_ROUTE}")
    arguments = parser.parse_args()
    env = {"HF_MODEL_ID": arguments.model}
    with Server(env) as ours, Server({**env, "TIFFIN_SPECULATE": "0"}) as plain:
        ours.wait_until_ready()
        plain.wait_until_ready()
        peers = {name or url: url for name, _, url in (peer.rpartition("=") for peer in arguments.peer)}
        urls, texts = {"Tiffin": ours.url + _ROUTE, "no drafts": plain.url + _ROUTE, **peers}, distinct_texts(0)
        for url in urls.values():  # This warms the server up.
            uvloop.run(_rate(url, Work("", max_tokens=8), ["Hello"]))
        row("Work", "Tokens/s", "Accepted", *(f"Against {name}" for name in list(urls)[1:]), header=True)
        for name in arguments.works:
            compare(name, ours, urls, texts, arguments.rounds)


if __name__ == "__main__":
    main()
