"""The folder beside a job's output, which holds the job's progress and proves that the job wrote that output."""

import errno
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tiffin.errors import StartupError
from tiffin.jobs import journal
from tiffin.jobs.disk import file_digest, sync
from tiffin.jobs.journal import Journal

_LOCK, _DRAFT = "lock", "draft"
_OWN_NAMES = {_LOCK, _DRAFT, journal.NAME, f"{journal.NAME}-journal", ".DS_Store"}


class Checkpoint:
    def __init__(self, output: Path, folder: Path, saved: Journal) -> None:
        self.journal = saved
        self._output = output
        self._draft = folder / _DRAFT
        self._draft.unlink(missing_ok=True)
        self._facts = saved.facts()
        self.published = os.path.lexists(output)
        if self.published:
            self._require_own_output()
        self._has_work = self.published or saved.counts().done > 0

    @property
    def summary(self) -> dict[str, Any]:
        return self._facts["summary"]

    def finished(self, total: int) -> bytearray:
        return bytearray(b"\1" * total) if self.published else self.journal.finished(total)

    def is_outdated(self, facts: dict[str, Any], replace: bool) -> bool:
        """Returns whether saved work was done under other facts. Raises StartupError for that, unless `replace`."""
        differing = [name for name, value in facts.items() if self._has_work and self._facts.get(name) != value]
        if differing and not replace:
            what = "model or its settings" if differing[0] == "model" else differing[0]
            raise StartupError(
                f"the {what} changed since {self._output} was begun; "
                "--replace discards that work, and another -o keeps it"
                + (". --export FILE writes out its finished rows" * (not self.published))
            )
        return bool(differing)

    def migrate(self, name: str, former: str, current: str) -> None:
        """Rewrites a fact that an earlier release stored in another form."""
        if self._facts.get(name) == former:
            self.journal.note(**{name: current})
            self._facts[name] = current

    def adopt(self, facts: dict[str, Any]) -> None:
        """Stores these facts, and discards any work that was done under different ones."""
        if any(self._facts.get(name) != value for name, value in facts.items()):
            if self.published:
                self._require_own_output()
                self._output.unlink()
            self.journal.forget(facts=True)
            self.journal.note(**facts)
            self._facts, self.published, self._has_work = dict(facts), False, False

    def _require_own_output(self) -> None:
        if not (self._output.is_file() and file_digest(self._output) == self._facts.get("output")):
            raise _not_ours(self._output)

    def publish(self, write: Callable[[Path], None]) -> None:
        """Writes the output through a draft, so that it appears whole or not at all."""
        try:
            write(self._draft)
            sync(self._draft)
            self._facts["summary"] = self._summarize()
            self.journal.note(output=file_digest(self._draft), summary=self.summary)
            self._name_output()
        finally:
            self._draft.unlink(missing_ok=True)
        sync(self._output.parent)
        self.published = True

    def _summarize(self) -> dict[str, Any]:
        # The error for too long an input is recognized by the setting that it names.
        ((too_long,),) = self.journal.select("SELECT count(*) FROM answers WHERE instr(error, 'TIFFIN_AUTO_TRUNCATE')")
        return {**self.journal.counts()._asdict(), "first_error": self.journal.first_error(), "too_long": too_long}

    def _name_output(self) -> None:
        try:
            os.link(self._draft, self._output)  # Unlike a rename, a link never replaces a file.
        except OSError as error:
            if error.errno == errno.EEXIST or os.path.lexists(self._output):
                raise _not_ours(self._output) from None
            os.rename(self._draft, self._output)  # The file system has no hard links.


def folder_of(output: Path) -> Path:
    return output.with_name(output.name + ".tiffin")


@contextmanager
def checkpoint_of(output: Path) -> Iterator[Checkpoint]:
    folder = folder_of(output)
    if os.path.lexists(output) and not folder.exists():
        raise _not_ours(output)
    if folder.exists() and not (folder.is_dir() and set(os.listdir(folder)) <= _OWN_NAMES):
        raise StartupError(f"{folder} is in the way: the job keeps its progress there")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK).acquire(timeout=0)
    except Timeout:
        raise StartupError(f"another job is writing {output}") from None
    with lock, closing(Journal(folder)) as saved:
        checkpoint = Checkpoint(output, folder, saved)
        yield checkpoint
        if checkpoint.published:
            with suppress(sqlite3.OperationalError):  # If the disk is full, the next run tidies up.
                saved.forget(facts=False)


def _not_ours(output: Path) -> StartupError:
    return StartupError(f"{output} exists, and is not this job's output as it was written; move it or use another -o")
