"""Times the server over HTTP, and the library in this process, on the same weights."""

import itertools
import json
import shutil
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.answers import sentence_model
from benchmarks.gpu.models import BERT, LLAMA, QWEN, ModelFactory, Shape, texts
from benchmarks.servers import Server
from benchmarks.tables import row
from benchmarks.timing import least_seconds
from tiffin.bench.load import Outcome, run_load
from tiffin.jobs.calls import RouteCall
from tiffin.system.memory import release_device_memory

# These targets are for an H100.
_STREAM_TARGETS = {LLAMA.name: (155, 9000), QWEN.name: (500, 15000)}
_LONG_TEXTS_TARGET, _LONE_MS_TARGET, _SENTENCES_TARGET, _READY_SECONDS_TARGET = 1_200_000, 4, 5000, 25

_SENTENCE_WORDS = 14
_READY_SECONDS = 240


class SpeedTrial:
    def __init__(self, factory: ModelFactory, env: dict[str, str]) -> None:
        self._factory = factory
        self._env = env
        self._tokens, self._clients = (3, 3) if factory.tiny else (128, 256)
        self._seconds = 0.5 if factory.tiny else 4.0
        row("Work", "Tiffin", "Target", "Met", "Library", "Times the library's speed", header=True)

    def decoder(self, shape: Shape) -> None:
        model, folder = self._factory.build(shape, torch.float32 if self._factory.tiny else torch.bfloat16)
        counts, prompts = (1, self._clients), texts(model, itertools.repeat(self._tokens))
        library = [self._generate(model, count) for count in counts]
        del model
        body = {"max_tokens": self._tokens, "ignore_eos": True, "temperature": 0, "stream": True}
        calls = (RouteCall("/v1/completions", json.dumps({"prompt": text, **body}).encode()) for text in prompts)
        with self._serving(folder) as (server, _):
            for count, target, theirs in zip(counts, _STREAM_TARGETS[shape.name], library, strict=True):
                self._load(server, calls, count, 0.1)
                before, outcome = _output_tokens(server), self._load(server, calls, count, self._seconds)
                # A stream's status is sent before its tokens, so the server's count shows that none broke off.
                if (tokens := _output_tokens(server) - before) != self._tokens * len(outcome.latencies):
                    raise RuntimeError(f"{len(outcome.latencies)} streams brought {tokens} tokens")
                _report(f"{shape.name}, {count} at a time: new tokens/s", tokens / outcome.seconds, target, theirs)
        if shape is QWEN:
            with self._serving(folder) as (_, seconds):
                _report(f"{shape.name}, second start: seconds", seconds, _READY_SECONDS_TARGET, None, less=True)
        shutil.rmtree(folder)

    def encoder(self) -> None:
        model, folder = self._factory.build(BERT, torch.float32)
        length, per_list = model.config.max_position_embeddings, 2 if self._factory.tiny else 32
        long, short = (list(texts(model, [words] * self._clients)) for words in (length - 2, _SENTENCE_WORDS))
        library = sentence_model(folder, self._factory.device).half()
        long_seconds, lone_seconds, short_seconds = (
            min(least_seconds(library.encode, given, batch_size=size) for size in (32, 256))
            for given in (long, short[:1], short)
        )
        del model, library

        def calls(inputs: list[Any]) -> Iterator[RouteCall]:
            bodies = [json.dumps({"input": each, "encoding_format": "base64"}).encode() for each in inputs]
            return itertools.cycle(RouteCall("/v1/embeddings", body) for body in bodies)

        lists = calls([long[at : at + per_list] for at in range(0, len(long) - per_list + 1, per_list)])
        with self._serving(folder) as (server, _):
            self._load(server, lists, 2, 0.5)
            rate = self._load(server, lists, min(8, self._clients), self._seconds).rate * per_list * length
            _report("BERT-base, long texts: tokens/s", rate, _LONG_TEXTS_TARGET, len(long) * length / long_seconds)
            latency = statistics.median(self._load(server, calls(short), 1, self._seconds / 2).latencies)
            _report("BERT-base, a sentence alone: ms", 1000 * latency, _LONE_MS_TARGET, 1000 * lone_seconds, less=True)
            rate = self._load(server, calls(short), self._clients, self._seconds).rate
            _report(
                f"BERT-base, {self._clients} clients: sentences/s", rate, _SENTENCES_TARGET, len(short) / short_seconds
            )

    def _generate(self, model: Any, count: int) -> float:
        """Returns the library's tokens a second in its best case: prompts of equal length, all in one batch."""
        ids = torch.randint(4, model.config.vocab_size, (count, self._tokens), device=model.device)

        def generate(new: int) -> None:
            model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, min_new_tokens=new).cpu()

        generate(2)
        return count * self._tokens / least_seconds(generate, self._tokens, rounds=1)

    @contextmanager
    def _serving(self, folder: Path) -> Iterator[tuple[Server, float]]:
        release_device_memory()
        with Server({**self._env, "HF_MODEL_ID": str(folder)}) as server:
            seconds = server.wait_until_ready(timeout=_READY_SECONDS)
            info = json.loads(server.get("/info"))
            if info["engine"] != "triton":
                raise RuntimeError(f"{info['engine']} serves {folder.name}: {info['engine_reason']}")
            yield server, seconds

    def _load(self, server: Server, calls: Iterator[RouteCall], clients: int, seconds: float) -> Outcome:
        outcome = run_load(server.url, calls, clients, seconds, patience=60)
        if outcome.unanswered:
            raise RuntimeError(f"{outcome.unanswered} requests had no answer: {outcome.reasons}\n{server.log[-2000:]}")
        return outcome


def _output_tokens(server: Server) -> int:
    return int(server.counter("tiffin_output_tokens_total"))


def _report(work: str, ours: float, target: float, theirs: float | None, less: bool = False) -> None:
    met = ours <= target if less else ours >= target
    peer = (f"{theirs:,.1f}", f"{theirs / ours if less else ours / theirs:.2f}") if theirs else ("", "")
    row(work, f"{ours:,.1f}", f"{target:,}", "met" if met else "missed", *peer)
