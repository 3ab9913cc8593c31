"""Writes out the finished rows of a job that cannot go on. It needs neither the input nor the model."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import orjson

from tiffin.errors import StartupError
from tiffin.jobs import journal
from tiffin.jobs.calls import CUT_NAMES
from tiffin.jobs.checkpoint import checkpoint_of, folder_of
from tiffin.jobs.sinks import Record, sink_for


def unpublished_rows(output: Path) -> int:
    """Returns how many answers are saved for an output that has not been written yet."""
    if output.exists() or not (folder_of(output) / journal.NAME).is_file():
        return 0
    with closing(journal.Journal(folder_of(output))) as saved:
        return saved.counts().done


def export(output: Path, target: Path) -> int:
    """Writes the job's finished rows to `target`, and returns their count. The job keeps them too."""
    write = sink_for(target)
    if not (count := unpublished_rows(output)):
        raise StartupError(f"no unfinished job has saved rows for {output}")
    if target.resolve() == output.resolve() or target.exists():
        raise StartupError(f"{target} is taken; give --export a new name")
    with checkpoint_of(output) as checkpoint:

        def records() -> Iterator[Record]:
            for number, answer in checkpoint.journal.answers():
                body = None if answer.error else orjson.Fragment(answer.body)
                yield {"row": number + 1, "output": body, "error": answer.error, "truncated": CUT_NAMES[answer.cuts]}

        target.touch(exist_ok=False)
        try:
            write(target, records)
        except BaseException:
            target.unlink()
            raise
    return count
