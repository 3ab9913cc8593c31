"""A job's finished rows, by number. A row is saved whole or not at all, and never twice."""

import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from tiffin.jobs.calls import Answer
from tiffin.system.database import Database

FORMAT = 1
NAME = "job.sqlite"

_TABLES = """
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE answers (row INTEGER PRIMARY KEY, status INTEGER NOT NULL, error TEXT, cuts INTEGER NOT NULL, body BLOB)
"""
_PAGE_BYTES = 1 << 20


class Counts(NamedTuple):
    done: int  # This includes the failed rows.
    failed: int
    truncated: int


class Journal(Database):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder / NAME, FORMAT, _TABLES)

    def facts(self) -> dict[str, Any]:
        return {name: json.loads(value) for name, value in self.select("SELECT name, value FROM facts")}

    def note(self, **facts: Any) -> None:
        with self.transaction() as sql:
            sql.executemany("REPLACE INTO facts VALUES (?, ?)", [(k, json.dumps(v)) for k, v in facts.items()])

    def save(self, answers: list[tuple[int, Answer]]) -> None:
        if answers:
            rows = ((row, each.status, each.error, each.cuts, each.body) for row, each in answers)
            with self.transaction() as sql:
                sql.executemany("INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?, ?)", rows)

    def counts(self) -> Counts:
        return Counts(*self.select("SELECT count(*), count(error), count(nullif(cuts, 0)) FROM answers")[0])

    def first_error(self) -> str | None:
        """Returns the first failed row's error, with the row's number counted from 1."""
        found = self.select("SELECT row + 1, error FROM answers WHERE error IS NOT NULL ORDER BY row LIMIT 1")
        return "row {}: {}".format(*found[0]) if found else None

    def finished(self, total: int) -> bytearray:
        """Returns a byte for each row, which is 1 if the row is finished."""
        marks = bytearray(total)
        with self.transaction() as sql:
            for (row,) in sql.execute("SELECT row FROM answers"):
                marks[row] = 1
        return marks

    def answers(self) -> Iterator[tuple[int, Answer]]:
        """Yields the saved answers in the order of their rows."""
        last = -1
        while page := self._page_after(last):
            yield from page
            last = page[-1][0]

    def _page_after(self, last: int) -> list[tuple[int, Answer]]:
        page, size = [], 0
        query = "SELECT row, status, body, error, cuts FROM answers WHERE row > ? ORDER BY row"
        with self.transaction() as sql, closing(sql.execute(query, (last,))) as found:
            while size < _PAGE_BYTES and (row := found.fetchone()):
                page.append((row[0], Answer(*row[1:])))
                size += len(row[2]) + 256
        return page

    def forget(self, facts: bool) -> None:
        with self.transaction() as sql:
            sql.execute("DELETE FROM answers")
            if facts:
                sql.execute("DELETE FROM facts")
        self.shrink()
