"""Compares a later start with the baseline's: the time until ready, and the memory after one answer.

Usage: python -m benchmarks.starts [MODEL ...]
"""

import sys
from statistics import median

import orjson

from benchmarks import workloads
from benchmarks.servers import Server
from benchmarks.tables import row
from tiffin.bench.load import run_load

_MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "dslim/bert-base-NER",
    "openai/whisper-tiny",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
_ROUNDS = 3


def _start(server: Server, model: str, task: str) -> tuple[float, float]:
    with server:
        seconds = server.wait_until_ready()
        parameters = {"max_new_tokens": 8} if task == "text-generation" else {}
        call = workloads.call_of(next(workloads.bodies(task, 0, parameters)))
        if run_load(server.url + "/", iter([call]), 1, 60).unanswered:
            raise RuntimeError(f"{model} did not answer:\n{server.log}")
        return seconds, sum(process.memory_info().rss for _, process in server.processes()) / 1e6


def compare(model: str) -> None:
    with Server({"HF_MODEL_ID": model}) as first:  # This start downloads, exports and checks.
        first.wait_until_ready()
        task = orjson.loads(first.get("/info"))["task"]
    offline = {"HF_MODEL_ID": model, "HF_HUB_OFFLINE": "1"}
    baseline = (sys.executable, "-m", "benchmarks.baseline", model, task, "{port}")
    rounds = [
        (*_start(Server(offline), model, task), *_start(Server(offline, baseline), model, task)) for _ in range(_ROUNDS)
    ]
    seconds, size, its_seconds, its_size = map(median, zip(*rounds, strict=True))
    row(model.rpartition("/")[2], f"{seconds:.1f} s", f"{its_seconds:.1f} s", f"{size:,.0f}", f"{its_size:,.0f}")


if __name__ == "__main__":
    row("Model", "Ready after", "Baseline's", "Resident MB", "Baseline's", header=True)
    for name in sys.argv[1:] or _MODELS:
        compare(name)
