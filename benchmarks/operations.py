"""Measures a server under a long load, overload, kills and SIGTERMs, and at rest.

Usage: python -m benchmarks.operations [soak|overload|kills|sigterms|idle]...
"""

import gc
import json
import statistics
import sys
import time
import urllib.request
from collections import Counter
from functools import cache
from itertools import islice

import numpy as np
import uvloop

from benchmarks import trials
from benchmarks.servers import Server
from benchmarks.tables import row
from tiffin.bench.load import run_load
from tiffin.jobs.calls import RouteCall
from tiffin.samples.texts import distinct_texts

_MINILM = {"HF_MODEL_ID": "sentence-transformers/all-MiniLM-L6-v2"}
_SST2 = {"HF_MODEL_ID": "distilbert/distilbert-base-uncased-finetuned-sst-2-english"}
_TEXTS = list(islice(distinct_texts(0), 500))
_GOOD_SECONDS = 10  # A later answer is of no use to its caller.


@cache
def _embeddings() -> trials.Workload:
    from sentence_transformers import SentenceTransformer

    wanted = dict(zip(_TEXTS, SentenceTransformer(_MINILM["HF_MODEL_ID"], device="cpu").encode(_TEXTS), strict=True))
    return trials.Workload(_TEXTS, lambda text, answer: np.allclose(answer["embeddings"], wanted[text], atol=1e-3))


def _labels() -> trials.Workload:
    from transformers import pipeline

    scored = pipeline("text-classification", _SST2["HF_MODEL_ID"], device="cpu")(_TEXTS)
    wanted = dict(zip(_TEXTS, scored, strict=True))
    return trials.Workload(_TEXTS, lambda text, answer: abs(answer[0]["score"] - wanted[text]["score"]) < 1e-3)


def _listed(outcomes: Counter[str]) -> str:
    return ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())


def soak() -> None:
    subject = _embeddings()
    gc.freeze()
    with Server(_MINILM) as server:
        server.wait_until_ready()
        tally = uvloop.run(trials.soak(server, subject, clients=256, seconds=600))
    minutes = " ".join(f"{np.median(part) / 1e6:.0f}" for part in np.array_split(tally.resident_bytes, 10))
    row("Outcomes", "Resident MB, by minute", "/health p99, ms", header=True)
    row(_listed(tally.outcomes), minutes, f"{np.percentile(tally.probe_seconds, 99) * 1000:.0f}")


def overload() -> None:
    subject, seconds = _labels(), 30
    gc.freeze()  # Otherwise collecting the reference library's objects would count as the server's delay.
    row("Peak/s", "Offered/s", "Goodput/s", "Share", "Refusals p50 / p99 / max, ms", "Outcomes", header=True)
    with Server({**_SST2, "TIFFIN_MAX_QUEUE": "64"}) as server:
        server.wait_until_ready()
        for _ in range(3):
            calls = (RouteCall("", json.dumps({"inputs": text}).encode()) for text in _TEXTS * 100)
            peak = run_load(server.url, calls, clients=64, seconds=15).rate
            ended = uvloop.run(trials.flood(server.url, subject, 5 * peak, seconds))
            good = sum(x == "right" and took < _GOOD_SECONDS for x, _, took in ended) / max(at for _, at, _ in ended)
            refusals = np.percentile([took * 1000 for outcome, _, took in ended if outcome == "503"], (50, 99, 100))
            rates = (f"{rate:.1f}" for rate in (peak, len(ended) / seconds, good))
            outcomes = _listed(Counter(x[0] for x in ended))
            row(*rates, f"{good / peak:.0%}", " / ".join(f"{x:.0f}" for x in refusals), outcomes)


def kills() -> None:
    subject = _embeddings()
    with Server(_MINILM) as server:
        server.wait_until_ready()
        print("\n20 kills of the runner:", _listed(uvloop.run(trials.kill_runners(server, subject, 64, kills=20))))


def sigterms() -> None:
    subject, outcomes = _embeddings(), Counter[str]()
    for number in range(20):
        with Server(_MINILM) as server:
            server.wait_until_ready()
            outcomes += uvloop.run(trials.terminate(server, subject, clients=64, delay=number / 20))
    print("\n20 SIGTERMs:", _listed(outcomes))


def idle() -> None:
    row("Unloaded at the start, MB", "Loaded", "Unloaded again", "First answer, s", "After an unload", header=True)
    with Server({**_MINILM, "UNLOAD_IDLE": "1", "IDLE_TIMEOUT": "1"}) as server:
        server.wait_until_ready()
        sizes, seconds = [trials.resident_bytes(server)], []
        for text in _TEXTS[:4]:
            started = time.perf_counter()
            urllib.request.urlopen(server.url, json.dumps({"inputs": text}).encode()).close()
            seconds.append(time.perf_counter() - started)
            sizes[1:] = [trials.resident_bytes(server)]
            time.sleep(3)
        sizes.append(trials.resident_bytes(server))
        row(*(f"{size / 1e6:.0f}" for size in sizes), f"{seconds[0]:.1f}", f"{statistics.median(seconds[1:]):.1f}")


if __name__ == "__main__":
    parts = {each.__name__: each for each in (soak, overload, kills, sigterms, idle)}
    for wanted in sys.argv[1:] or parts:
        parts[wanted]()
