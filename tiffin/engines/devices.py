"""Picks a worker's device."""

import platform
from pathlib import Path

from tiffin.config.settings import NVIDIA_DEVICE_FILE, Settings
from tiffin.errors import StartupError

_GPU_DEVICE_FILES = (NVIDIA_DEVICE_FILE, "/dev/kfd", "/dev/dxg")  # These belong to NVIDIA, AMD and WSL.


def pick_device(settings: Settings, worker: int) -> str:
    """Returns the worker's device. With HF_DEVICE_MAP, this is the kind of device that the map will use."""
    device_map = settings.hf_device_map
    wanted = settings.hf_device
    if wanted == "cpu" or device_map == "cpu" or (wanted == "auto" and not _may_have_gpu()):
        return "cpu"

    import torch  # The import takes seconds, which a CPU server with a cached export never spends.

    gpus = torch.cuda.device_count()
    if wanted in ("auto", "cuda") and gpus:
        return f"cuda:{worker % gpus}"
    if wanted in ("auto", "mps") and torch.backends.mps.is_available():
        return "mps"
    if wanted == "auto":
        return "cpu"
    if wanted.startswith("cuda:") and int(wanted.removeprefix("cuda:")) < gpus:
        return wanted
    raise StartupError(f"HF_DEVICE={wanted} is not available: torch {torch.__version__} sees {gpus} CUDA devices")


def _may_have_gpu() -> bool:
    return platform.system() == "Darwin" or any(Path(name).exists() for name in _GPU_DEVICE_FILES)
