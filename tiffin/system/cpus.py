"""Decides how many threads and processes are worth starting."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from tiffin.config.settings import Settings
from tiffin.system import cgroups

_CORES_PER_FRONT = 4  # The other cores are for the model worker, the runner and its tokenizer.
_MAX_FRONTS = 4


def compute_threads(settings: Settings, worker: int, root: Path = Path("/")) -> int:
    """Returns one worker's share of the usable cores. Workers count from 0."""
    if settings.omp_num_threads:
        return settings.omp_num_threads
    share, spare = divmod(_usable_cores(root), settings.workers)
    return max(1, share + (worker < spare))


def front_workers(settings: Settings, root: Path = Path("/")) -> int:
    """Returns 1 beside a CPU model, which needs every core. A GPU answers faster than one process can speak HTTP."""
    on_gpu = settings.likely_device.startswith("cuda")
    return settings.tiffin_front_workers or max(1, min(_MAX_FRONTS, on_gpu * _usable_cores(root) // _CORES_PER_FRONT))


def _usable_cores(root: Path) -> int:
    return min([_visible_cores(), *(math.floor(quota) for quota in _quotas(root))])


def _visible_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Two threads on one core share its arithmetic units.
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def _quotas(root: Path) -> Iterator[float]:
    """Finds the CPU limits of our control group and its ancestors, in cores."""
    for folder in cgroups.folders("cpu", root):
        limit = cgroups.read(folder / "cpu.max").split()
        limit = limit or [cgroups.read(folder / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
        if limit[0].isdigit():  # A group with no limit says "max" or -1.
            yield int(limit[0]) / int(limit[1])
