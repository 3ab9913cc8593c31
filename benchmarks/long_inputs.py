"""Measures time and memory for one long input, at two lengths: up to an hour of speech or a megabyte of text.

Usage: python -m benchmarks.long_inputs [speech|text]
"""

import sys
import threading
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

import numpy as np
import orjson
import psutil

from benchmarks import workloads
from benchmarks.servers import Server
from benchmarks.tables import row
from tiffin.samples.texts import distinct_texts


def speech(share: float) -> tuple[str, bytes]:
    sound = np.resize(workloads.speech(), round(share * 3600 * workloads.RATE))
    return f"{share * 60:g} min of WAV", workloads.wav(sound)


def text(share: float) -> tuple[str, bytes]:
    prose = " ".join(islice(distinct_texts(0), 20_000))[: round(share * 10**6)]
    return f"{share:g} MB of text", orjson.dumps({"inputs": prose, "parameters": {"aggregation_strategy": "simple"}})


def measure(server: Server, body: bytes) -> tuple[float, int]:
    return peak_memory(server, lambda: urllib.request.urlopen(server.url, body, timeout=3600).read())


def peak_memory(server: Server, work: Callable[[], object]) -> tuple[float, int]:
    """Returns the seconds that the work took, and the peak memory of all the server's processes meanwhile."""
    peak, done = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.05):
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(process.memory_info().rss for _, process in server.processes()))

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    work()
    done.set()
    return time.perf_counter() - started, peak


def main(wanted: list[str]) -> None:
    kinds: dict[str, tuple[str, Callable[[float], tuple[str, bytes]]]] = {
        "speech": ("openai/whisper-tiny", speech),
        "text": ("dslim/bert-base-NER", text),
    }
    row("Model", "Input", "Seconds", "Extra MB at the peak", header=True)
    for model, make in (kinds[name] for name in wanted or kinds):
        with Server({"HF_MODEL_ID": model}) as server:
            server.wait_until_ready()
            _, idle = measure(server, make(0.001)[1])
            for name, body in map(make, (0.1, 1)):
                seconds, peak = measure(server, body)
                row(model, name, f"{seconds:.0f}", f"{(peak - idle) / 1e6:.0f}")


if __name__ == "__main__":
    main(sys.argv[1:])
