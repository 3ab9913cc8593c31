"""Runs Tiffin and its peers in turn on the same inputs, and prints Markdown tables."""

import argparse
import statistics
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from benchmarks import plot, workloads
from benchmarks.old_library import DROPPED_TASKS, old_python
from benchmarks.servers import Server
from benchmarks.tables import row, spread
from tiffin.bench.load import Outcome, run_arrivals, run_load
from tiffin.jobs.calls import RouteCall

_BURSTS = 15
_PATIENCE_SECONDS = 900  # The baseline takes minutes for a few questions about photos.


@dataclass
class Contender:
    name: str
    url: str
    model: str
    task: str
    server: Server | None = None
    ready_seconds: float | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    shape: str = "sentence"
    _seen: set[int] = field(default_factory=set)

    def calls(self, seed: int) -> Iterator[RouteCall]:
        for body in workloads.bodies(self.task, seed, self.parameters, self.shape):
            if hash(body) not in self._seen:
                self._seen.add(hash(body))
                yield workloads.call_of(workloads.translated(body, self.url, self.model))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--model",
        default="sentence-transformers/all-MiniLM-L6-v2",
        help="or `nothing`, to time the serving alone, or `qwen3-embedding-shape`",
    )
    parser.add_argument("--task", default="", help="as HF_TASK")
    parser.add_argument("--parameters", type=orjson.loads, default={}, metavar="JSON", help="sent with each text")
    parser.add_argument("--shape", choices=["sentence", "long", "list"], default="sentence", help="of a request's text")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--seconds", type=float, default=8, help="for each server, client count and round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--soak", type=int, default=0, metavar="N", help="then send Tiffin N more requests")
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="[NAME=]URL",
        help="a running server of yours to compare with, in place of the baseline; it gets the toolkit's bodies, "
        "or Infinity's if the URL ends in /embeddings, /classify or /rerank",
    )
    parser.add_argument("--baseline", action="store_true", help="beside the peers")
    parser.add_argument("--arrivals", action="store_true", help="then an open loop, at 50%% and 90%% of the best rate")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="of throughput against latency; needs matplotlib")
    return parser.parse_args()


def start_contenders(arguments: argparse.Namespace, servers: ExitStack) -> list[Contender]:
    model, peers, parameters = arguments.model, arguments.peer, arguments.parameters
    if save := workloads.MADE_MODELS.get(model):
        model = save(servers.enter_context(tempfile.TemporaryDirectory(prefix="tiffin-")))
    with Server({"HF_MODEL_ID": model, "HF_TASK": arguments.task}) as first:  # This start downloads and exports.
        first.wait_until_ready()
        task = orjson.loads(first.get("/info"))["task"]

    def timed(name: str, server: Server) -> Contender:
        servers.enter_context(server)
        ready_seconds = server.wait_until_ready()
        return Contender(name, server.url + "/", model, task, server, ready_seconds, parameters, arguments.shape)

    # The servers start offline, so that no timed start waits for the network.
    offline = {"HF_MODEL_ID": model, "HF_TASK": task, "HF_HUB_OFFLINE": "1"}
    contenders = [timed("Tiffin", Server(offline))]
    for name, _, url in (peer.rpartition("=") for peer in peers):
        contenders.append(Contender(name or url, url, model, task, parameters=parameters, shape=arguments.shape))
    if peers and not arguments.baseline:
        return contenders
    python = old_python() if task.startswith(DROPPED_TASKS) else sys.executable
    baseline = (python, "-m", "benchmarks.baseline", model, task, "{port}")
    return [*contenders, timed("baseline", Server(offline, baseline))]


def compare_rates(contenders: list[Contender], arguments: argparse.Namespace) -> dict[str, plot.Points]:
    curves: dict[str, dict[int, tuple[float, float]]] = {each.name: {} for each in contenders}
    row("Clients", "Server", "Requests/s", "p50 ms", "p99 ms", "Failed", "Tiffin's ratio (range)", header=True)
    for clients in arguments.clients:
        rounds: dict[str, list[Outcome]] = {each.name: [] for each in contenders}
        for number in range(arguments.rounds):
            for each in contenders[:: -1 if number % 2 else 1]:
                calls = each.calls(seed=clients * 1000 + number)
                rounds[each.name].append(run_load(each.url, calls, clients, arguments.seconds, _PATIENCE_SECONDS))
        for name, outcomes in rounds.items():
            latencies = [latency for outcome in outcomes for latency in outcome.latencies] or [np.nan]
            p50, p99 = np.percentile(latencies, [50, 99]) * 1000
            ratios = [ours.rate / (own.rate or np.nan) for ours, own in zip(rounds["Tiffin"], outcomes, strict=True)]
            ratio = spread(ratios)
            rate = statistics.median(outcome.rate for outcome in outcomes)
            failed = sum(outcome.unanswered for outcome in outcomes)
            row(clients, name, f"{rate:.1f}", f"{p50:.1f}", f"{p99:.1f}", failed, "" if name == "Tiffin" else ratio)
            curves[name][clients] = (rate, p50)
    return dict(curves)


def try_arrivals(ours: Contender, capacity: float, seconds: float) -> None:
    row("Arrivals, of capacity", "Requests/s", "p50 ms", "p99 ms", "Failed", header=True)
    for percent in (50, 90):
        outcome = run_arrivals(ours.url, ours.calls(seed=percent), capacity * percent / 100, seconds)
        p50, p99 = np.percentile(outcome.latencies, [50, 99]) * 1000
        row(f"{percent}%", f"{outcome.rate:.1f}", f"{p50:.1f}", f"{p99:.1f}", outcome.unanswered)


def compare_lone_requests(ours: Contender) -> None:
    """Times the same few requests on an idle server and straight after a burst."""
    burst = ours.calls(seed=1)
    ratios, idle_times = [], []
    for lone in islice(ours.calls(seed=2), _BURSTS):
        time.sleep(0.5)
        idle = run_load(ours.url, iter([lone]), 1, 10).seconds
        run_load(ours.url, islice(burst, 192), 64, 30)
        ratios.append(run_load(ours.url, iter([lone]), 1, 10).seconds / idle)
        idle_times.append(idle)
    print(
        f"\nA lone request takes {statistics.median(idle_times) * 1000:.1f} ms when idle, "
        f"and {statistics.median(ratios):.2f} times that just after a burst (medians of {_BURSTS})."
    )


def compare_footprints(contenders: list[Contender]) -> None:
    row("Server", "Ready after", "Resident MB", "By process", header=True)
    for each in contenders:
        if each.server:
            sizes = [(role, process.memory_info().rss / 1e6) for role, process in each.server.processes()]
            parts = ", ".join(f"{role} {size:.0f}" for role, size in sizes)
            row(each.name, f"{each.ready_seconds:.1f} s", f"{sum(size for _, size in sizes):.0f}", parts)


def main() -> None:
    arguments = parse_arguments()
    with ExitStack() as servers:
        contenders = start_contenders(arguments, servers)
        ours = contenders[0]
        print(f"{arguments.model} as {ours.task}: medians of {arguments.rounds} rounds of {arguments.seconds:g} s")
        for each in contenders:
            run_load(
                each.url, each.calls(seed=0), 1 if ours.task == "image-text-to-text" else 8, min(2, arguments.seconds)
            )  # This warms the server up.
        curves = compare_rates(contenders, arguments)
        if arguments.plot:
            plot.draw(curves, arguments.model, arguments.plot)
        if arguments.arrivals:
            capacity = max(rate for rate, _ in curves[ours.name].values())
            try_arrivals(ours, capacity, arguments.seconds * arguments.rounds)
        if 1 in arguments.clients and arguments.shape == "sentence":
            compare_lone_requests(ours)
        if arguments.soak:
            soak = run_load(ours.url, islice(ours.calls(seed=3), arguments.soak), 64, 1800)
            answered, failed = len(soak.latencies), soak.unanswered
            print(f"\nSoak at 64 clients: {answered} answered, {failed} failed, {soak.rate:.0f}/s.")
        compare_footprints(contenders)
        with urllib.request.urlopen(ours.url + "stats") as response:
            print("\nTiffin's /stats over the whole run:", response.read().decode())


if __name__ == "__main__":
    main()
