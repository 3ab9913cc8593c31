"""Tells how much memory there is, and whether it has run out."""

import gc
import sys
from pathlib import Path

import psutil

from tiffin.system import cgroups

_LIMIT_FILES = ("memory.max", "memory.limit_in_bytes")
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "failed to allocate memory", "bad_alloc", "bad allocation")


def usable_bytes(root: Path = Path("/")) -> int:
    limits = (cgroups.read(folder / name) for folder in cgroups.folders("memory", root) for name in _LIMIT_FILES)
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def release_device_memory() -> None:
    """Gives back what dropped tensors held, even those in cycles."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    """Reads the message too, because torch and ONNX Runtime say so only in words."""
    return isinstance(error, MemoryError) or any(words in str(error).lower() for words in _OUT_OF_MEMORY)
