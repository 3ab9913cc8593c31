"""Tells how much of its device's memory a model takes."""

from tiffin.engines.cuda.support import wants_triton
from tiffin.engines.model import ModelSource
from tiffin.hub.files import model_files
from tiffin.runner.wire import Fetched
from tiffin.system.memory import usable_bytes

_LIBRARY_BYTES = 100 << 20  # Every runner takes at least this much.


def expected(source: ModelSource) -> Fetched:
    """Estimates the memory from the files, until there is a loaded model to measure."""
    names = model_files(source.folder)
    weights = sum((source.folder / name).stat().st_size for name in names)
    tries_triton = wants_triton(source) and not source.settings.tiffin_triton_failure
    if not source.device.startswith("cuda"):
        return Fetched("cpu", usable_bytes(), weights + _LIBRARY_BYTES, tries_triton)
    import torch

    return Fetched(source.device, torch.cuda.get_device_properties(source.device).total_memory, weights, tries_triton)


def gpu_bytes(device: str) -> int:
    if not device.startswith("cuda"):
        return 0
    import torch

    return torch.cuda.memory_reserved(device)
