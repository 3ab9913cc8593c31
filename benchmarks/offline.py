"""Times offline work against the libraries, at two sizes, and beside an interactive client.

Usage: python -m benchmarks.offline [embed|generate|scale|beside]...
"""

import random
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import orjson
import psutil

from benchmarks.generation import Library, Scenario, in_batches
from benchmarks.servers import Server
from benchmarks.tables import row, spread
from tiffin import LLM, SamplingParams
from tiffin.samples.texts import distinct_texts

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ROUNDS = 3
_PHASE_SECONDS = 10


def _compare(name: str, rounds: Iterator[tuple[int, Callable[[], object], Callable[[], object]]]) -> None:
    """Prints our rate and the library's. Each round gives an amount of work, and a function for each to do it."""
    ours: list[float] = []
    theirs: list[float] = []
    for number, (amount, *ways) in enumerate(islice(rounds, _ROUNDS)):
        for rates, way in list(zip((ours, theirs), ways, strict=True))[:: -1 if number % 2 else 1]:
            started = time.perf_counter()
            way()
            rates.append(amount / (time.perf_counter() - started))
    row("Work", "Tiffin", "The library", "Ratio (range)", header=True)
    ratio = spread([a / b for a, b in zip(ours, theirs, strict=True)])
    row(name, f"{statistics.median(ours):.0f}", f"{statistics.median(theirs):.0f}", ratio)


def embed() -> None:
    from sentence_transformers import SentenceTransformer

    llm, library, texts = LLM(_MINILM), SentenceTransformer(_MINILM, device="cpu"), distinct_texts(0)
    rng = random.Random(0)
    llm.embed("warm", use_tqdm=False), library.encode("warm")

    def one_round() -> tuple[int, Callable[[], object], Callable[[], object]]:
        some = [" ".join(islice(texts, rng.choice((1, 1, 1, 2, 4)))) for _ in range(1000)]
        return len(some), lambda: llm.embed(some, use_tqdm=False), lambda: library.encode(some)

    _compare("Texts/s", iter(one_round, None))


def generate() -> None:
    llm, library, rng = LLM(_SMOL), Library(_SMOL), random.Random(0)
    tokens = (token for text in distinct_texts(0) for token in library.tokenizer.encode(" " + text))
    in_batches(library.generate, Scenario(1, 1, new_tokens=(2, 2)).inputs(tokens, rng), 1)

    def one_round() -> tuple[int, Callable[[], object], Callable[[], object]]:
        requests = Scenario(16, 64, new_tokens=(8, 128)).inputs(tokens, rng)
        sampling = [
            SamplingParams(temperature=0, max_tokens=request.new_tokens, ignore_eos=True) for request in requests
        ]
        return (
            sum(request.new_tokens for request in requests),
            lambda: llm.generate([request.prompt for request in requests], sampling, use_tqdm=False),
            lambda: in_batches(library.generate, requests, 16),
        )

    _compare("New tokens/s", iter(one_round, None))


def scale() -> None:
    """Times `tiffin batch` on texts of two words, so that the command's own costs show."""
    row("Rows", "Seconds", "Peak MB, with the runner", header=True)
    for count in (20_000, 200_000):
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "in.csv")
            source.write_text("id,text\n" + "".join(f"{at},item {at}\n" for at in range(count)))
            command = [sys.executable, "-m", "tiffin.cli", "batch", "--model", _MINILM, "-i", str(source), "-o"]
            started, peak = time.perf_counter(), 0
            job = psutil.Popen([*command, f"{folder}/out.jsonl"], stderr=subprocess.DEVNULL)
            while job.poll() is None:
                with suppress(psutil.Error):
                    peak = max(peak, sum(each.memory_info().rss for each in (job, *job.children())))
                time.sleep(0.2)
            if job.returncode:
                raise RuntimeError(f"the job ended with code {job.returncode}")
            row(count, f"{time.perf_counter() - started:.0f}", f"{peak / 1e6:.0f}")


def beside() -> None:
    from openai import OpenAI

    texts = distinct_texts(0)
    lines = (
        {"custom_id": str(at), "url": "/v1/embeddings", "body": {"input": text}}
        for at, text in enumerate(islice(texts, 40_000))
    )
    with Server({"HF_MODEL_ID": _MINILM}) as server:
        server.wait_until_ready()
        client = OpenAI(base_url=server.url + "/v1", api_key="unused")
        computed = partial(server.counter, "tiffin_input_tokens_total")

        def phase(interactive: bool) -> tuple[float, float]:
            """Returns the client's median ms and the job's rate, in tokens because its rows are sorted by length."""
            latencies, own, before, started = [], 0, computed(), time.perf_counter()
            while (sent := time.perf_counter()) < started + _PHASE_SECONDS:
                if interactive:
                    body = orjson.dumps({"input": next(texts)})
                    with urllib.request.urlopen(server.url + "/v1/embeddings", body) as response:
                        own += orjson.loads(response.read())["usage"]["total_tokens"]
                latencies.append(time.perf_counter() - sent)
                time.sleep(0.1)
            return statistics.median(latencies) * 1000, (computed() - before - own) / (time.perf_counter() - started)

        file = client.files.create(file=b"\n".join(map(orjson.dumps, lines)), purpose="batch")
        idle, _ = phase(interactive=True)
        client.batches.create(input_file_id=file.id, endpoint="/v1/embeddings", completion_window="24h")
        time.sleep(5)
        row("Idle p50, ms", "p50 beside a job", "The job's tokens/s alone", "Beside the client", header=True)
        for _ in range(_ROUNDS):
            (_, alone), (busy, shared) = phase(interactive=False), phase(interactive=True)
            row(f"{idle:.1f}", f"{busy:.1f}", f"{alone:.0f}", f"{shared:.0f}")


if __name__ == "__main__":
    parts = {each.__name__: each for each in (embed, generate, scale, beside)}
    for wanted in sys.argv[1:] or parts:
        parts[wanted]()
