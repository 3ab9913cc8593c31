"""Compares Tiffin over HTTP with transformers' `generate` in this process, on the same prompts."""

import argparse
import asyncio
import random
import statistics
import time
from collections.abc import AsyncIterator, Callable, Iterator
from itertools import islice
from typing import NamedTuple

import aiohttp
import numpy as np
import orjson
import torch
import transformers
import uvloop

from benchmarks.servers import Server
from benchmarks.tables import row, spread
from tiffin.samples.texts import distinct_texts

_LATECOMERS = 9
_TIMEOUT = aiohttp.ClientTimeout(1200)


class GenerationInput(NamedTuple):
    prompt: list[int]
    new_tokens: int
    arrival: float = 0


Generate = Callable[[list[GenerationInput]], None]


class Scenario(NamedTuple):
    clients: int  # This is also the library's batch size.
    requests: int
    prompt_tokens: tuple[int, int] = (32, 32)
    new_tokens: tuple[int, int] = (64, 64)
    gap_seconds: float = 0

    def inputs(self, tokens: Iterator[int], rng: random.Random) -> list[GenerationInput]:
        return [
            GenerationInput(
                list(islice(tokens, rng.randint(*self.prompt_tokens))),
                rng.randint(*self.new_tokens),
                at * self.gap_seconds,
            )
            for at in range(self.requests)
        ]


SCENARIOS = {
    "lone": Scenario(1, 4),
    "sixteen": Scenario(16, 32),
    "mixed": Scenario(16, 32, (8, 200), (8, 128), 0.25),
    "long": Scenario(4, 4, (1000, 1000)),
    "prefill": Scenario(1, 1, (1500, 1500), (1, 1)),
}


class Timing(NamedTuple):
    """The times of one request, in seconds from the start of its round."""

    sent: float
    first: float
    done: float


class Library:
    def __init__(self, name: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self._model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def generate(self, batch: list[GenerationInput]) -> None:
        most = max(request.new_tokens for request in batch)
        inputs = self.tokenizer.pad({"input_ids": [request.prompt for request in batch]}, return_tensors="pt")
        self._model.generate(**inputs, do_sample=False, min_new_tokens=most, max_new_tokens=most)


class OpenVino:
    """OpenVINO GenAI's continuous batching, in this process and with its own choice of precision."""

    def __init__(self, gguf: str) -> None:
        import openvino
        import openvino_genai

        self._tensor, self._settings = openvino.Tensor, openvino_genai.GenerationConfig
        scheduling = openvino_genai.SchedulerConfig()
        scheduling.cache_size = 1
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(gguf, scheduling, "CPU")

    def generate(self, batch: list[GenerationInput]) -> None:
        settings = [self._settings(max_new_tokens=request.new_tokens, ignore_eos=True) for request in batch]
        results = self._pipeline.generate([self._tensor(np.array([request.prompt])) for request in batch], settings)
        assert [len(each.m_generation_ids[0]) for each in results] == [request.new_tokens for request in batch]


def in_batches(generate: Generate, requests: list[GenerationInput], size: int) -> list[Timing]:
    """Runs static batches: each takes the requests that have arrived, and runs until its longest is done."""
    started, waiting = time.perf_counter(), requests
    timings: list[Timing] = []
    while waiting:
        time.sleep(max(0, started + waiting[0].arrival - time.perf_counter()))
        now = max(time.perf_counter() - started, waiting[0].arrival)
        generate(batch := [request for request in waiting[:size] if request.arrival <= now])
        waiting, done = waiting[len(batch) :], time.perf_counter() - started
        timings += [Timing(request.arrival if requests[-1].arrival else now, done, done) for request in batch]
    return timings


async def _events(session: aiohttp.ClientSession, url: str, request: GenerationInput) -> AsyncIterator[None]:
    body = {"prompt": request.prompt, "max_tokens": request.new_tokens, "temperature": 0, "ignore_eos": True}
    usage: dict[str, int] = {}
    async with session.post(url, json={**body, "stream": True, "stream_options": {"include_usage": True}}) as response:
        response.raise_for_status()
        async for line in response.content:
            if line.startswith(b"data: {"):
                usage = orjson.loads(line[6:]).get("usage") or usage
                yield
    if usage.get("completion_tokens") != request.new_tokens:
        raise RuntimeError(f"asked for {request.new_tokens} tokens, and the usage was {usage}")


async def over_http(url: str, requests: list[GenerationInput], clients: int) -> list[Timing]:
    started, places = time.perf_counter(), asyncio.Semaphore(len(requests) if requests[-1].arrival else clients)

    async def one(request: GenerationInput) -> Timing:
        await asyncio.sleep(request.arrival)
        async with places:
            sent = time.perf_counter() - started
            times = [time.perf_counter() - started async for _ in _events(session, url, request)]
        return Timing(sent, times[0], times[-1])

    async with aiohttp.ClientSession(timeout=_TIMEOUT) as session:
        return await asyncio.gather(*map(one, requests))


async def latecomers(url: str, tokens: Iterator[int]) -> None:
    """Times short requests, one after another, while fifteen long ones run."""
    counts = [0] * 15

    async def long(at: int) -> None:
        async for _ in _events(session, url, GenerationInput(list(islice(tokens, 32)), 900)):
            counts[at] += 1

    async with aiohttp.ClientSession(timeout=_TIMEOUT) as session:
        streams = [asyncio.create_task(long(at)) for at in range(len(counts))]
        await asyncio.sleep(2)
        before = max(counts)
        await asyncio.sleep(1)
        step_seconds, steps, waits = 1 / (max(counts) - before), [], []
        for _ in range(_LATECOMERS):
            before, sent = max(counts), time.perf_counter()
            events = _events(session, url, GenerationInput(list(islice(tokens, 32)), 2))
            seen = [(max(counts) - before, time.perf_counter() - sent) async for _ in events]
            steps.append(seen[0][0])
            waits.append(seen[0][1])
            await asyncio.sleep(0.3)
        for stream in streams:
            stream.cancel()
    print(
        f"\nAmong 15 streams, a 32-token prompt got its first token within {max(steps)} of their steps, after a median "
        f"of {statistics.median(waits) * 1000:.0f} ms. A step without a prompt took {step_seconds * 1000:.0f} ms."
    )


def compare(
    name: str, urls: dict[str, str], libraries: dict[str, Generate], tokens: Iterator[int], rounds: int
) -> None:
    scenario = SCENARIOS[name]
    rates: dict[str, list[float]] = {each: [] for each in (*urls, *libraries)}
    timings: dict[str, list[Timing]] = {each: [] for each in rates}
    for number in range(rounds):
        requests = scenario.inputs(tokens, random.Random(number))
        for each in list(rates)[:: -1 if number % 2 else 1]:
            if each in urls:
                found = uvloop.run(over_http(urls[each], requests, scenario.clients))
            else:
                found = in_batches(libraries[each], requests, scenario.clients)
            rates[each].append(sum(request.new_tokens for request in requests) / max(timing.done for timing in found))
            timings[each] += found
    for each, own in rates.items():
        first, done = np.median([(x.first - x.sent, x.done - x.sent) for x in timings[each]], axis=0)
        ratio = "" if each == "Tiffin" else spread([a / b for a, b in zip(rates["Tiffin"], own, strict=True)])
        row(name, each, f"{statistics.median(own):.1f}", f"{first:.3f}" if each in urls else "", f"{done:.2f}", ratio)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scenarios", nargs="+", choices=list(SCENARIOS), default=list(SCENARIOS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", action="append", default=[], metavar="[NAME=]URL", help="of /v1/completions")
    parser.add_argument("--gguf", metavar="FILE", help="the model for Tiffin, with the tokenizer of --model")
    parser.add_argument("--no-library", action="store_true", help="leaves transformers' `generate` out")
    parser.add_argument("--openvino", metavar="GGUF", help="the model for OpenVINO GenAI, which you install")
    arguments = parser.parse_args()
    with Server({"HF_MODEL_ID": arguments.gguf or arguments.model}) as server:
        server.wait_until_ready()
        library = Library(arguments.model)
        libraries: dict[str, Generate] = {} if arguments.no_library else {"generate": library.generate}
        if arguments.openvino:
            libraries["OpenVINO"] = OpenVino(arguments.openvino).generate
        peers = [peer.rpartition("=") for peer in arguments.peer]
        urls = {"Tiffin": server.url + "/v1/completions", **{name or url: url for name, _, url in peers}}
        tokens = (token for text in distinct_texts(0) for token in library.tokenizer.encode(" " + text))
        warm_up = Scenario(2, 2, new_tokens=(8, 8)).inputs(tokens, random.Random(0))
        for generate in libraries.values():
            generate(warm_up)
        for url in urls.values():
            uvloop.run(over_http(url, warm_up, 2))
        row("Load", "Server", "New tokens/s", "First token, s", "Answer, s", "Tiffin's ratio (range)", header=True)
        for name in arguments.scenarios:
            compare(name, urls, libraries, tokens, arguments.rounds)
        if "mixed" in arguments.scenarios:
            uvloop.run(latecomers(urls["Tiffin"], tokens))


if __name__ == "__main__":
    main()
