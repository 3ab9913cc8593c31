"""Follows the changes of a file that a variable names, so that they take effect with no restart."""

import asyncio
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Generic, TypeVar

from tiffin.config.config_file import config_bytes
from tiffin.errors import StartupError, one_line

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

POLL_SECONDS = 0.5


class WatchedFile(Generic[Value]):
    """One worker reads the file, and numbers a copy of each good version in the run directory.

    The others read those copies. So all agree, and a worker that restarts beside a bad file gets the last good one.
    """

    def __init__(
        self,
        variable: str,
        path: Path,
        parse: Callable[[bytes], Value],
        adopt: Callable[[Value], None],
        run_dir: Path | None = None,
        check: Callable[[Value], None] = lambda _: None,
    ) -> None:
        """`adopt` gets each good version, the first of them at once. Raises StartupError if there is none.

        `check` may take its time to refuse a later version, since it runs on a thread.
        """
        self._variable = variable
        self._path = path
        self._parse = parse
        self._adopt = adopt
        self._check = check
        self._run_dir = run_dir
        self._versions = 0
        self._adopted = b""
        self.catch_up()
        if not self._versions:
            self._publish(config_bytes(variable, path))
        # Each of these is the file's bytes, or why it could not be read.
        self._seen: bytes | str = self._adopted
        self._judged: bytes | str = self._adopted

    async def watch(self, leads: bool) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                if leads or not self._run_dir:
                    await self.look()
                self.catch_up()
            except Exception as error:
                logger.error("The last good %s stays in use: %s", self._variable, one_line(error))

    async def look(self) -> None:
        """Acts once on what has been found twice in a row, since a file that is still being written may parse."""
        found = await asyncio.to_thread(self._read)  # A network's file system may be slow.
        is_steady, self._seen = found == self._seen, found
        if not is_steady or found == self._judged:
            return
        self._judged = found
        if isinstance(found, str):
            raise StartupError(found)
        if found != self._adopted:
            await asyncio.to_thread(self._check, self._parse(found))
            self._publish(found)
        logger.info("Reloaded %s=%s", self._variable, self._path)

    def catch_up(self) -> None:
        """Adopts the versions that have been published since the last call."""
        while (copy := self._next_copy()) and copy.exists():
            self._take(copy.read_bytes())

    def _read(self) -> bytes | str:
        """Reads by the path each time, which also follows a link that has been swapped."""
        try:
            return config_bytes(self._variable, self._path)
        except StartupError as error:
            return str(error)

    def _publish(self, data: bytes) -> None:
        if not (copy := self._next_copy()):
            return self._take(data)
        self._parse(data)
        (draft := copy.with_suffix(f".draft{os.getpid()}")).write_bytes(data)
        with suppress(FileExistsError):  # At the start, another worker may be first.
            os.link(draft, copy)
        draft.unlink()
        return self.catch_up()

    def _take(self, data: bytes) -> None:
        self._adopt(self._parse(data))
        self._adopted = data
        self._versions += 1

    def _next_copy(self) -> Path | None:
        return self._run_dir and _copy(self._run_dir, self._variable, self._versions)


def last_good(variable: str, run_dir: Path | None) -> bytes | None:
    """Returns the version that the server uses, or None if it has kept none."""
    if not run_dir:
        return None
    copies = list(takewhile(Path.exists, (_copy(run_dir, variable, number) for number in count())))
    return copies[-1].read_bytes() if copies else None


def _copy(run_dir: Path, variable: str, number: int) -> Path:
    return run_dir / f"{variable}-{number}"
