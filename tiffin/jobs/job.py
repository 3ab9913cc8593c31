"""One run of `tiffin batch`, which surveys the input, answers the remaining rows and writes the output."""

import asyncio
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import orjson
from tqdm import tqdm

from tiffin.config.settings import Settings
from tiffin.errors import BadInput, StartupError, TooLarge
from tiffin.formats import workbooks
from tiffin.formats.headers import MAX_COLUMNS
from tiffin.jobs import openai_lines
from tiffin.jobs.calls import CUT_NAMES, Answer, RouteCall, refusal
from tiffin.jobs.checkpoint import Checkpoint, checkpoint_of
from tiffin.jobs.fingerprint import Fingerprint
from tiffin.jobs.in_flight import Answers, InFlightRows, Numbered, Save
from tiffin.jobs.local import LocalModel
from tiffin.jobs.row_requests import RowRequestBuilder
from tiffin.jobs.sinks import Record, sink_for
from tiffin.jobs.sources import UNREADABLE, Folder, Row, open_source

_ADDED_COLUMNS = ("output", "error", "truncated")


class _Discarded(Exception):
    """The saved work has been discarded, so the rows that were skipped as finished must be answered too."""


class Answerer(Protocol):
    def __call__(self, rows: Iterator[Numbered], loaded: Callable[[Fingerprint], None], save: Save) -> None:
        """Calls `loaded` with a model's fingerprint before it saves any answer of that model."""


@dataclass
class LocalAnswerer:
    settings: Settings

    def __call__(self, rows: Iterator[Numbered], loaded: Callable[[Fingerprint], None], save: Save) -> None:
        async def run() -> None:
            model = LocalModel(self.settings)
            try:
                await model.load()
                loaded(model.fingerprint())
                await InFlightRows(model.answer, lambda some: asyncio.to_thread(save, some), model.window).run(rows)
            finally:
                await model.close()

        asyncio.run(run())


class Job:
    def __init__(
        self, input_path: Path, encoding: str | None, builder: RowRequestBuilder, sheet: str | None = None
    ) -> None:
        """Reads the whole input first, so that an unreadable file raises StartupError before any work is done."""
        self._builder = builder
        self._read_options = [encoding] if sheet is None else [encoding, sheet]
        self._openai: bool | None = None  # This says whether the rows are OpenAI's batch lines.
        self._columns: dict[str, None] = {}
        self._total = 0
        self._bar: Any = None
        try:
            self._source = open_source(input_path, encoding, builder.column_sets, sheet)
            self._digest = self._source.digest()
            self._survey()
        except UNREADABLE as error:
            raise StartupError(f"{input_path}: {error}") from None

    def _survey(self) -> None:
        usable, first_fault = False, None
        for row in self._source.rows():
            self._total += 1
            self._columns |= dict.fromkeys(row.columns)
            if len(self._columns) > MAX_COLUMNS:
                raise BadInput(f"its rows have more than {MAX_COLUMNS} different columns")
            if self._openai is None and not row.fault:
                self._openai = openai_lines.is_request(row.columns)
            if not usable and isinstance(call := self._call(row), Answer):
                first_fault = first_fault or call.error
            else:
                usable = True
        if not self._total:
            raise BadInput("it has no images or recordings" if isinstance(self._source, Folder) else "it has no rows")
        if not usable:
            raise BadInput(f"no row can be used. The first: {first_fault}")
        given = self._builder
        if (self._openai or isinstance(self._source, Folder)) and (given.columns or given.template or given.chat):
            raise BadInput("--column, --template, --prompt and --chat are for rows with columns")
        if self._openai and given.parameters:
            raise BadInput("its lines are whole requests, so --parameters cannot apply")
        if isinstance(self._source, Folder) and self._source.left_out:
            print(f"Leaving out {self._source.left_out} files that are not images or recordings.", file=sys.stderr)

    def run(self, output: Path, answer: Answerer, replace: bool) -> dict[str, Any]:
        """Answers the remaining rows, writes the output and returns the job's summary."""
        if output.suffix.lower() == ".xlsx":
            workbooks.require_room(self._total, len(self._columns) + len(_ADDED_COLUMNS))
        with checkpoint_of(output) as checkpoint:
            try:
                self._answer_the_rest(checkpoint, answer, replace)
            except _Discarded:
                self._answer_the_rest(checkpoint, answer, replace=False)
            if not checkpoint.published:
                self._publish(checkpoint, output)
            return checkpoint.summary

    def _answer_the_rest(self, checkpoint: Checkpoint, answer: Answerer, replace: bool) -> None:
        given, template = self._builder, self._builder.template
        options = [list(given.columns), template and template.model_dump(mode="json"), given.chat, given.parameters]
        facts = {"input": self._digest, "options": [*options, *self._read_options], **self._source.facts()}
        # Nothing is discarded before the model has loaded.
        if outdated := checkpoint.is_outdated(facts, replace):
            finished, failed = bytearray(self._total), 0
        else:
            finished, failed = checkpoint.finished(self._total), checkpoint.journal.counts().failed
        done = finished.count(1)

        def left() -> Iterator[Numbered]:
            if done < self._total:
                numbered = zip(range(self._total), self._source.rows(), strict=False)
                yield from ((number, self._call(row)) for number, row in numbered if not finished[number])

        def loaded(model: Fingerprint) -> None:
            if facts.setdefault("model", model.digest) != model.digest:
                raise StartupError("the cluster's nodes have different versions of the model")
            if self._bar is None:
                if self._openai and model.has_new_length:
                    facts["length of vectors"] = 1
                checkpoint.migrate("model", model.former, model.digest)
                discards = checkpoint.is_outdated(facts, replace)
                checkpoint.adopt(facts)
                if discards and not outdated:
                    raise _Discarded
                pause = 0.2 if sys.stderr.isatty() else 10
                self._bar = tqdm(total=self._total, initial=done, unit="row", smoothing=0.02, mininterval=pause)

        def save(answers: Answers) -> None:
            nonlocal failed
            self._source.require_unchanged()
            checkpoint.journal.save(answers)
            failed += sum(each.error is not None for _, each in answers)
            self._bar.set_postfix_str(f"{failed} failed" if failed else "", refresh=False)
            self._bar.update(len(answers))

        try:
            answer(left(), loaded, save)
        finally:
            if self._bar is not None:
                self._bar.close()

    def _call(self, row: Row) -> RouteCall | Answer:
        try:
            return self._builder.call(row, bool(self._openai))
        except BadInput as error:
            return refusal(error, 413 if isinstance(error, TooLarge) else 400)

    def _publish(self, checkpoint: Checkpoint, output: Path) -> None:
        saved, whole = checkpoint.journal, output.suffix.lower() in (".csv", ".xlsx", ".parquet")

        def records() -> Iterator[Record]:
            for row, (number, answer) in zip(self._source.rows(), saved.answers(), strict=True):
                yield self._record(number, row, answer, whole)

        def write(draft: Path) -> None:
            sink_for(output)(draft, records)
            self._source.require_unchanged()

        checkpoint.publish(write)

    def _record(self, number: int, row: Row, answer: Answer, whole: bool) -> Record:
        """Returns the row's record for the output. If `whole`, the record has every column that any row has."""
        own = row.carried or row.columns
        columns = {**self._columns, **own} if whole else own
        if self._openai:  # The line has the form that vLLM writes.
            bare = answer._replace(body=b"null") if answer.error else answer
            line = openai_lines.result(self._digest, number, columns.get("custom_id"), bare) | {"error": answer.error}
            line["response"] = orjson.Fragment(orjson.dumps(line["response"]))
            for name, value in columns.items():
                if name not in ("custom_id", "method", "url", "body"):
                    while name in line:
                        name = f"input_{name}"
                    line[name] = value
            return line
        values = (None if answer.error else orjson.Fragment(answer.body), answer.error, CUT_NAMES[answer.cuts])
        return columns | dict(zip(self._added_columns, values, strict=True))

    @cached_property
    def _added_columns(self) -> list[str]:
        prefix = ""
        # An answer may spread into columns such as output.label.
        taken = {name.partition(".")[0] if "output." in name else name for name in self._columns}
        while any(prefix + name in taken for name in _ADDED_COLUMNS):
            prefix += "tiffin_"
        return [prefix + name for name in _ADDED_COLUMNS]
