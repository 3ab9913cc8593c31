"""Runs a program on several threads, as a series of phases.

Each thread has a share of a phase's tasks, and afterwards takes what is left of the others'. So a thread that the
system has descheduled to run the front holds up nobody, unless it is in the middle of a task.
"""

from functools import partial
from typing import Any

import numpy as np

from tiffin.engines.cpu.kernels.attention import attend
from tiffin.engines.cpu.kernels.codes import ATTEND, COUNTER_PADDING, PRODUCT, Q4
from tiffin.engines.cpu.kernels.products import multiply, multiply_blocks, row_blocks, share
from tiffin.engines.cpu.kernels.rows import on_row
from tiffin.engines.cpu.kernels.vectors import count_up, inlined, kernel, read_count, sleep_microseconds, yield_core

_TASKS_PER_THREAD = 16
_SPINS = 4000
_YIELDS = 100


@partial(kernel, cache=True, no_cpython_wrapper=False)
def run(operations: Any, operands: Any, counters: Any, threads: int, thread: int) -> None:
    """Does one thread's part. `counters` has a row of tasks taken for each thread, and a last row of tasks done."""
    first, stride = 0, len(operations) + COUNTER_PADDING
    for last in range(len(operations)):
        if operations[last].joins_next:
            continue
        operation, taken, done = operations[first], int(np.int64(counters.ctypes.data)) // 4 + last, 0
        units = _units(operation, operands)
        tasks = min(units, threads * _TASKS_PER_THREAD)
        for turn in range(threads):
            owner = (thread + turn) % threads
            begin, end = share(tasks, owner, threads)
            counter = taken + owner * stride
            while begin + read_count(counter) < end:  # Reading first avoids a write to a finished share's counter.
                task = begin + count_up(counter, 1)
                if task >= end:
                    break
                start, stop = share(units, task, tasks)
                if operation.kind == PRODUCT and operation.variant >= Q4:
                    multiply_blocks(operation, operands, start, stop)
                elif operation.kind == PRODUCT:
                    upcoming = operands[operation.upcoming]
                    own = upcoming.at + upcoming.rows * thread // threads * upcoming.stride
                    multiply(operation, operands, start, stop, own if task == end - 1 else 0)
                elif operation.kind == ATTEND:
                    for unit in range(start, stop):
                        attend(operation, operands, unit, thread)
                else:
                    for row in range(start, stop):
                        for each in range(first, last + 1):
                            on_row(operations[each], operands, row)
                done += 1
        _barrier(taken + threads * stride, done, tasks)
        first = last + 1


@inlined
def _units(operation: Any, operands: Any) -> int:
    if operation.kind == PRODUCT:
        return row_blocks(operands[operation.x]) * operands[operation.weights].rows
    if operation.kind == ATTEND:
        return operands[operation.spans].rows * operation.key_heads
    return operands[operation.out or operation.x].rows


@inlined
def _barrier(counter: int, done: int, tasks: int) -> None:
    if done:
        count_up(counter, done)
    waits = 0
    while read_count(counter) < tasks:
        waits += 1
        if waits > _SPINS + _YIELDS:  # The last task's thread has lost its core, and can have this one.
            sleep_microseconds(20)
        elif waits > _SPINS:
            yield_core()
