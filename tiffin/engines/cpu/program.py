"""Writes a program of operations on tables, and runs it. The kernels check no bounds, so shapes are checked here."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from tiffin.engines.cpu.kernels import codes, machine
from tiffin.engines.cpu.kernels.features import LANES
from tiffin.engines.cpu.matrices import Array, Matrix, aligned, padded

_LONE_WORK = 16_000_000  # One thread finishes this many multiplications before another would have woken.
_FETCH_ROWS = 8  # Fetching a weight takes as long as multiplying this many rows by it.


class Columns(NamedTuple):
    """Some columns of an array that each run is given or, if it has `rows_of`, that the program keeps for itself."""

    name: str
    width: int = 0  # 0 means the array's own width.
    start: int = 0
    rows_of: str = ""

    def columns(self, start: int, width: int) -> "Columns":
        return self._replace(start=self.start + start, width=width)


class Program:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._recorded: list[dict[str, Any]] = []
        self._constants: list[Array] = []
        self._tables: dict[Columns, int] = {}
        self._needed: dict[str, int] = {}  # This counts the words of each array's row that operations touch.
        self.scratch: dict[str, Array] = {}  # Programs that never run at the same time may share this.
        self._operations: Array = None
        self._weights = 0

    def add(self, kind: int, **fields: Any) -> None:
        for name in fields.keys() & codes.OPERAND_FIELDS:
            fields[name] = self._number(fields[name])
        if self._recorded and _share_a_phase(self._recorded[-1]["kind"], kind):
            self._recorded[-1]["joins_next"] = True
        self._recorded.append({"kind": kind, **fields})

    def multiply(self, out: Columns, x: Columns, *matrices: Matrix, adds: bool = False) -> None:
        """Multiplies by matrices that lie side by side, each from the start of a panel."""
        starts = [0, *accumulate(padded(matrix.columns) for matrix in matrices[:-1])]
        if any(x.width != matrix.depth for matrix in matrices) or out.width != starts[-1] + matrices[-1].columns:
            raise ValueError(f"{x} times {[(each.depth, each.columns) for each in matrices]} cannot make {out}")
        forms = (min(matrix.storage, codes.Q4) for matrix in matrices)  # All block storages read the same input.
        inputs = {form: self._input_for(form, x) for form in dict.fromkeys(forms)}
        for start, matrix in zip(starts, matrices, strict=True):
            own, steps = inputs[min(matrix.storage, codes.Q4)]
            self._weights += matrix.depth * matrix.columns
            last: dict[str, Any] = next((x for x in reversed(self._recorded) if x["kind"] == codes.PRODUCT), {})
            parts = {"weights": matrix.panels, "bias": matrix.bias, "scales": matrix.scales}
            target = out.columns(start, padded(matrix.columns))
            self.add(codes.PRODUCT, out=target, x=own, variant=matrix.storage, depth=steps, adds=adds, **parts)
            last["upcoming"] = self._recorded[-1]["weights"]  # The previous product ends by prefetching these weights.

    def _input_for(self, storage: int, x: Columns) -> tuple[Columns, int]:
        """Quantizes the input if the storage needs that. Also returns the steps of the product's innermost loop."""
        if storage < codes.INT8:
            return x, x.width
        size, words = (codes.GROUP, codes.GROUP_WORDS) if storage == codes.INT8 else (codes.BLOCK, codes.BLOCK_WORDS)
        steps = -(-x.width // size)
        quantized = Columns(f"{x.name} in groups of {size}", steps * words, rows_of=x.rows_of or x.name)
        self.add(codes.QUANTIZE, out=quantized, x=x, variant=storage)
        return quantized, steps

    def run(self, **given: Array) -> None:
        """Runs on the input `x`. Elements must have four bytes, and output rows must be padded to whole panels."""
        if self._operations is None:
            self._assemble()
        operands = self._operands.copy()  # A thread that starts late must still find its own run's operands.
        found = np.array([self._place(name, rows_of, given) for name, rows_of in self._arrays.items()])[self._array_of]
        found[:, 0] += self._starts
        found[:, 2] = np.where(self._widths, self._widths, found[:, 2])
        operands[self._numbers] = found
        threads = self._threads if (len(given["x"]) + _FETCH_ROWS) * self._weights > _LONE_WORK else 1
        counters = np.zeros((threads + 1, len(self._operations) + codes.COUNTER_PADDING), np.int32)
        shared = (self._operations, operands.view(codes.OPERAND)[:, 0], counters, threads)
        for thread in range(1, threads):  # A thread that starts too late finds no task, so none is waited for.
            _helpers(threads - 1).submit(machine.run, *shared, thread)
        machine.run(*shared, 0)

    def _number(self, operand: Columns | Array | None) -> int:
        if operand is None:
            return 0
        if not isinstance(operand, Columns):
            self._constants.append(operand)
            return len(self._constants)
        if operand not in self._tables:
            self._constants.append(None)
            self._tables[operand] = len(self._constants)
            self._needed[operand.name] = max(self._needed.get(operand.name, 0), operand.start + operand.width)
        return self._tables[operand]

    def _assemble(self) -> None:
        self._operations = np.zeros(len(self._recorded), codes.OPERATION)
        for operation, fields in zip(self._operations, self._recorded, strict=True):
            for name, value in fields.items():
                operation[name] = value
        self._operands = np.array([(0,) * 4 if each is None else _described(each) for each in (None, *self._constants)])
        self._arrays = {table.name: table.rows_of for table in self._tables}
        self._array_of = np.array([list(self._arrays).index(table.name) for table in self._tables])
        self._starts, self._widths = np.array([(table.start, table.width) for table in self._tables]).T
        self._numbers = np.array(list(self._tables.values()))

    def _place(self, name: str, rows_of: str, given: dict[str, Array]) -> tuple[int, int, int, int]:
        if not rows_of:
            place = _described(given[name])
            if place[2] < self._needed[name]:
                raise ValueError(f"{name} needs rows of {self._needed[name]}, and has {place[2]}")
            return place
        # A row takes an odd number of cache lines. Otherwise a tile's rows would compete for one set of the cache.
        rows, stride = len(given[rows_of]), (-(-self._needed[name] // LANES) | 1) * LANES
        if len(self.scratch.get(name, ())) <= rows * stride:
            self.scratch[name] = aligned((2 ** math.ceil(math.log2(rows + 1)) * stride,))
        return self.scratch[name].ctypes.data // 4, rows, stride, stride


def _share_a_phase(first: int, second: int) -> bool:
    """Says whether a row may go on to the second operation before the other rows have finished the first."""
    # A gather reads other rows.
    return first in codes.ROW_BY_ROW and second in codes.ROW_BY_ROW and second != codes.GATHER


def _described(array: Array) -> tuple[int, int, int, int]:
    """Returns an array's address, rows, width and stride. An array of one dimension is a single row."""
    if array.itemsize != 4 or not array.flags.c_contiguous:
        raise ValueError("the kernels need contiguous words")
    return array.ctypes.data // 4, len(array) if array.ndim > 1 else 1, array.shape[-1], array.shape[-1]


@functools.cache
def _helpers(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "native")


class Linear:
    """A matrix product that can be called as a function."""

    def __init__(self, matrix: Matrix, threads: int, activation: int | None = None) -> None:
        self._columns, self._program = matrix.columns, Program(threads)
        self._program.multiply(Columns("out", matrix.columns), Columns("x", matrix.depth), matrix)
        if activation is not None:
            self._program.add(codes.ACTIVATE, x=Columns("out", matrix.columns), variant=activation)

    def __call__(self, x: Array) -> Array:
        rows = aligned((math.prod(x.shape[:-1]), x.shape[-1]))
        rows.reshape(x.shape)[...] = x
        out = np.empty((len(rows), padded(self._columns)), np.float32)
        self._program.run(out=out, x=rows)
        self._program.scratch.clear()  # A model has hundreds of these layers, so none keeps its scratch.
        return out[:, : self._columns].reshape(*x.shape[:-1], self._columns)
