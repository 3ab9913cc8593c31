"""Keeps the failure of a batch from harming the requests that did not cause it."""

from collections.abc import Callable, Hashable
from typing import TypeVar

from tiffin.engines.lost_device import exit_if_device_is_lost
from tiffin.system.memory import is_out_of_memory

RowT = TypeVar("RowT")
ResultT = TypeVar("ResultT")


def run_isolating(
    batch: list[RowT],
    run: Callable[[list[RowT]], list[ResultT]],
    fail: Callable[[list[RowT], Exception], list[ResultT]],
    owner: Callable[[RowT], Hashable] = id,
    shrink: Callable[[RowT], list[RowT]] = lambda _: [],
    retry: Callable[[list[RowT]], list[ResultT]] | None = None,
) -> list[ResultT]:
    """Runs a batch. If that raises, the batch is halved until one owner's rows stand alone, and those go to `fail`.

    If memory ran out, one owner's rows are halved too, and `shrink` may replace a lone row with a smaller one.
    The parts go to `retry`, if that is given.
    """
    try:
        return run(batch)
    except Exception as error:
        exit_if_device_is_lost(error)
        parts = _halves(batch, owner)
        if not parts and is_out_of_memory(error):
            parts = _halves(batch, id) or [[row] for row in shrink(batch[0])]
        if not parts:
            return fail(batch, error)
    # The retries come after the except block, because the error holds on to the failed batch's tensors.
    return [result for part in parts for result in run_isolating(part, retry or run, fail, owner, shrink)]


def _halves(batch: list[RowT], owner: Callable[[RowT], Hashable]) -> list[list[RowT]]:
    owners = list(dict.fromkeys(map(owner, batch)))
    if not (first := set(owners[: len(owners) // 2])):
        return []
    return [[row for row in batch if owner(row) in first], [row for row in batch if owner(row) not in first]]
