"""One run of `tiffin bench`: a first request, then a round for each count of clients."""

import textwrap
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from tiffin.bench import verdict
from tiffin.bench.inputs import read_rows, sample_calls
from tiffin.bench.load import Outcome, run_load
from tiffin.bench.server import LOAD_SECONDS, RunningServer
from tiffin.bench.streams import OPENAI_PATHS, streamed
from tiffin.errors import StartupError
from tiffin.front.responses.events import EVENT_STREAM
from tiffin.jobs.calls import RouteCall
from tiffin.jobs.row_requests import RowRequestBuilder

Show = Callable[[str], None]

_MAX_CLIENTS, _MAX_ROUNDS, _MAX_SECONDS = 1000, 16, 600
_LEAST_PATIENCE_SECONDS = 20
_FIRST_TRIES = 8  # A file may begin with rows that the model refuses.
_COLUMNS = ("Clients", "Requests/s", "p50 ms", "p99 ms", "Batch size", "Queue ms", "Failed")
_STREAM_COLUMNS = (*_COLUMNS[:4], "Batch size", "Tokens/s", "TTFT p50", "TTFT p99", "ITL ms", "Failed")
_LEGEND = "TTFT is the time to the first token, in ms. ITL is the mean time between two tokens of an answer."
_REPORT_SECONDS = 0.1  # A runner reports its last passes within this time.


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
        self._headers = server.headers

    def run(self, file: Path | None, encoding: str | None, builder: RowRequestBuilder, show: Show) -> bool:
        """Returns whether any request went unanswered. Raises StartupError."""
        if not file and (builder.columns or builder.chat or encoding):
            raise StartupError("--column, --chat and --encoding need --input")
        rows = read_rows(file, encoding, builder) if file else None
        if rows and self._server.path != "/" and any(call.path != "/" for call in rows.calls):
            raise StartupError("the file's lines are whole requests, so --model cannot apply")
        model = self._server.describe()

        def calls_of(change: Callable[[RouteCall], RouteCall]) -> Iterator[RouteCall]:
            given = cycle(map(change, rows.calls)) if rows else sample_calls(model, builder.parameters)
            return (call._replace(path=self._server.path) if call.path == "/" else call for call in given)

        show(f"{model['model_id']} as {model['task']}, with {model['engine']} on {model['device']}.")
        inputs = f"the rows of {file} ({len(rows.calls)})" if rows else "sample inputs"
        rounds, most = len(self._counts), len(self._counts) * (self._seconds + self._patience)
        show(f"Sending {inputs} for {rounds} x {self._seconds:g} s; with late answers, at most {most:g} s.")
        if rows and rows.faults:
            show(f"Rows left out: {len(rows.faults)}. The first: {rows.faults[0]}")
        generates = model["streams"] or bool(rows and any(call.path in OPENAI_PATHS for call in rows.calls))
        streams = generates and builder.parameters.get("stream") is not False
        refusal = ""
        if streams:
            calls = calls_of(streamed)
            self._headers = self._server.headers | ({"Accept": EVENT_STREAM} if model["streams"] else {})
            refusal = self._first_refusal(calls, bool(rows))
            streams = not refusal
        if not streams:  # A list of prompts, or a beam search, can only be answered whole.
            calls, self._headers = calls_of(lambda call: call), self._server.headers
            if reason := self._first_refusal(calls, bool(rows)):
                remedy = "" if rows else ". --parameters adds to the samples, and --input replaces them"
                raise StartupError(f"the server did not take the first inputs: {reason}{remedy}")
            if refusal:
                show(f"Tokens are not timed, because a stream was refused: {refusal}")

        columns = _STREAM_COLUMNS if streams else _COLUMNS
        show(f"\n{_LEGEND}" if streams else "")
        show(_line(columns, columns))
        outcomes = {}
        for count in self._counts:
            outcomes[count] = outcome = self._round(calls, count, streams)
            cells = _cells(count, outcome)
            show(_line(map(cells.__getitem__, columns), columns))
            if outcome.abandoned or not outcome.latencies:  # More clients would only wait longer.
                break
        repeats = bool(rows and sum(len(each.latencies) for each in outcomes.values()) > len(rows.calls))
        for finding in verdict.findings(model, outcomes, repeats):
            show("\n" + textwrap.fill(finding, 100, break_on_hyphens=False))
        if not any(each.latencies for each in outcomes.values()):
            raise StartupError("no round had an answer")
        return any(each.unanswered for each in outcomes.values())

    def _first_refusal(self, calls: Iterator[RouteCall], from_file: bool) -> str:
        """Returns why no first request was answered, or else "". That request also wakes an unloaded model."""
        for _ in range(_FIRST_TRIES if from_file else 1):
            first = self._load(islice(calls, 1), 1, 1, LOAD_SECONDS)
            if first.latencies:
                return ""
            if first.abandoned:
                raise StartupError(f"the first request had no answer after {LOAD_SECONDS} s")
        return next(iter(first.reasons.values())) or "it gave no reason"

    def _round(self, calls: Iterator[RouteCall], clients: int, streams: bool) -> Outcome:
        """A stream's headers leave before its work is done, so its batches are read from the server's totals."""
        before = self._counters() if streams else None
        outcome = self._load(calls, clients, self._seconds, self._patience)
        if before is not None and outcome.latencies and (after := self._counters()):
            gained = after - before
            if gained["forward_passes"] and gained["requests"]:
                queue_ms = 1000 * gained["queue_seconds"] / gained["requests"]
                outcome.batch_sizes, outcome.queue_ms = [gained["items"] / gained["forward_passes"]], [queue_ms]
                outcome.compute_ms = [1000 * fmean(outcome.latencies) - queue_ms]
        return outcome

    def _counters(self) -> Counter[str] | None:
        time.sleep(_REPORT_SECONDS)
        return self._server.counters()

    def _load(self, calls: Iterator[RouteCall], clients: int, seconds: float, patience: float) -> Outcome:
        return run_load(self._server.url, calls, clients, seconds, patience, self._headers)


def _cells(clients: int, outcome: Outcome) -> dict[str, Any]:
    def mean(values: list[float]) -> str:
        return f"{fmean(values):.1f}" if values else "-"

    def milliseconds(seconds: list[float], percentile: int) -> str:
        return f"{np.percentile(seconds, percentile) * 1000:.1f}" if seconds else "-"

    between = outcome.seconds_between_tokens
    return {
        "Clients": clients,
        "Requests/s": f"{outcome.rate:.1f}",
        "p50 ms": milliseconds(outcome.latencies, 50),
        "p99 ms": milliseconds(outcome.latencies, 99),
        "Batch size": mean(outcome.batch_sizes),
        "Queue ms": mean(outcome.queue_ms),
        "Tokens/s": f"{outcome.tokens / outcome.seconds:.1f}",
        "TTFT p50": milliseconds(outcome.first_token_seconds, 50),
        "TTFT p99": milliseconds(outcome.first_token_seconds, 99),
        "ITL ms": "-" if between is None else f"{between * 1000:.1f}",
        "Failed": outcome.unanswered,
    }


def _line(cells: Iterable[Any], columns: tuple[str, ...]) -> str:
    return "  ".join(f"{cell:>{max(8, len(name))}}" for cell, name in zip(cells, columns, strict=True))
