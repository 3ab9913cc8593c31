"""One run of `tiffin bench`: a first request, then a round for each count of clients."""

import textwrap
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from tiffin.bench import verdict
from tiffin.bench.inputs import read_rows, sample_calls
from tiffin.bench.load import Outcome, run_load
from tiffin.bench.server import LOAD_SECONDS, RunningServer
from tiffin.errors import StartupError
from tiffin.jobs.calls import RouteCall
from tiffin.jobs.row_requests import RowRequestBuilder

Show = Callable[[str], None]

_MAX_CLIENTS, _MAX_ROUNDS, _MAX_SECONDS = 1000, 16, 600
_LEAST_PATIENCE_SECONDS = 20
_FIRST_TRIES = 8  # A file may begin with rows that the model refuses.
_COLUMNS = ("Clients", "Requests/s", "p50 ms", "p99 ms", "Batch size", "Queue ms", "Failed")


class Trial:
    def __init__(self, server: RunningServer, clients: list[int], seconds: float) -> None:
        if not all(1 <= count <= _MAX_CLIENTS for count in clients) or len(clients) > _MAX_ROUNDS:
            raise StartupError(f"--clients takes up to {_MAX_ROUNDS} counts from 1 to {_MAX_CLIENTS}")
        if not 0.1 <= seconds <= _MAX_SECONDS:
            raise StartupError(f"--seconds must be from 0.1 to {_MAX_SECONDS}")
        self._server = server
        self._counts = sorted({1, *clients})  # A lone client is the baseline for the other counts.
        self._seconds = seconds
        self._patience = max(_LEAST_PATIENCE_SECONDS, seconds)

    def run(self, file: Path | None, encoding: str | None, builder: RowRequestBuilder, show: Show) -> bool:
        """Returns whether any request went unanswered. Raises StartupError."""
        if not file and (builder.columns or builder.chat or encoding):
            raise StartupError("--column, --chat and --encoding need --input")
        rows = read_rows(file, encoding, builder) if file else None
        if rows and self._server.path != "/" and any(call.path != "/" for call in rows.calls):
            raise StartupError("the file's lines are whole requests, so --model cannot apply")
        model = self._server.describe()
        given = cycle(rows.calls) if rows else sample_calls(model, builder.parameters)
        calls = (call._replace(path=self._server.path) if call.path == "/" else call for call in given)

        show(f"{model['model_id']} as {model['task']}, with {model['engine']} on {model['device']}.")
        inputs = f"the rows of {file} ({len(rows.calls)})" if rows else "sample inputs"
        rounds, most = len(self._counts), len(self._counts) * (self._seconds + self._patience)
        show(f"Sending {inputs} for {rounds} x {self._seconds:g} s; with late answers, at most {most:g} s.")
        if rows and rows.faults:
            show(f"Rows left out: {len(rows.faults)}. The first: {rows.faults[0]}")
        self._require_an_answer(calls, bool(rows))

        show("\n" + _line(_COLUMNS))
        outcomes = {}
        for count in self._counts:
            outcomes[count] = outcome = self._load(calls, count, self._seconds, self._patience)
            show(_line(_cells(count, outcome)))
            if outcome.abandoned or not outcome.latencies:  # More clients would only wait longer.
                break
        repeats = bool(rows and sum(len(each.latencies) for each in outcomes.values()) > len(rows.calls))
        for finding in verdict.findings(model, outcomes, repeats):
            show("\n" + textwrap.fill(finding, 100, break_on_hyphens=False))
        if not any(each.latencies for each in outcomes.values()):
            raise StartupError("no round had an answer")
        return any(each.unanswered for each in outcomes.values())

    def _require_an_answer(self, calls: Iterator[RouteCall], from_file: bool) -> None:
        """Raises StartupError unless a first request is answered. That request also wakes an unloaded model."""
        for _ in range(_FIRST_TRIES if from_file else 1):
            first = self._load(islice(calls, 1), 1, 1, LOAD_SECONDS)
            if first.latencies:
                return
            if first.abandoned:
                raise StartupError(f"the first request had no answer after {LOAD_SECONDS} s")
        remedy = "" if from_file else ". --parameters adds to the samples, and --input replaces them"
        raise StartupError(f"the server did not take the first inputs: {next(iter(first.reasons.values()))}{remedy}")

    def _load(self, calls: Iterator[RouteCall], clients: int, seconds: float, patience: float) -> Outcome:
        return run_load(self._server.url, calls, clients, seconds, patience, self._server.headers)


def _cells(clients: int, outcome: Outcome) -> tuple[Any, ...]:
    def mean(values: list[Any]) -> str:
        return f"{fmean(values):.1f}" if values else "-"

    times = [f"{np.percentile(outcome.latencies, at) * 1000:.1f}" if outcome.latencies else "-" for at in (50, 99)]
    served = mean(outcome.batch_sizes), mean(outcome.queue_ms)
    return clients, f"{outcome.rate:.1f}", *times, *served, outcome.unanswered


def _line(cells: tuple[Any, ...]) -> str:
    return "  ".join(f"{cell:>{max(8, len(name))}}" for cell, name in zip(cells, _COLUMNS, strict=True))
