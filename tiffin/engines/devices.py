"""Picks a worker's device."""

import ctypes
import logging
import os
import platform
from pathlib import Path

from tiffin.config.settings import NVIDIA_DEVICE_FILE, Settings
from tiffin.errors import StartupError

logger = logging.getLogger(__name__)

_OLDEST_DRIVERS = {12: 525, 13: 580}  # NVIDIA's table of minor version compatibility has one for each major version.
_GPU_DEVICE_FILES = (NVIDIA_DEVICE_FILE, "/dev/kfd", "/dev/dxg")  # These belong to NVIDIA, AMD and WSL.


def pick_device(settings: Settings, worker: int) -> str:
    """Returns the worker's device. With HF_DEVICE_MAP, this is the kind of device that the map will use."""
    device_map = settings.hf_device_map
    wanted = settings.hf_device
    if wanted == "cpu" or device_map == "cpu" or (wanted == "auto" and not _may_have_gpu()):
        return "cpu"

    import torch  # The import takes seconds, which a CPU server with a cached export never spends.

    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if torch.version.cuda and not is_hidden:
        _require_driver(torch.version.cuda)
    gpus = torch.cuda.device_count()
    if wanted in ("auto", "cuda") and gpus:
        return f"cuda:{worker % gpus}"
    if wanted in ("auto", "mps") and torch.backends.mps.is_available():
        return "mps"
    if wanted == "auto":
        if NVIDIA_DEVICE_FILE.exists() and not is_hidden:
            logger.warning("Serving on the CPU: there is an NVIDIA driver, but torch %s sees no GPU", torch.__version__)
        return "cpu"
    if wanted.startswith("cuda:") and int(wanted.removeprefix("cuda:")) < gpus:
        return wanted
    raise StartupError(f"HF_DEVICE={wanted} is not available: torch {torch.__version__} sees {gpus} CUDA devices")


def _require_driver(cuda: str) -> None:
    """Stops the start if the driver is too old for torch's CUDA, since torch counts even GPUs that it cannot use."""
    needed, supported = int(cuda.partition(".")[0]), _drivers_cuda()
    if supported and supported[0] < needed:
        driver = f"NVIDIA driver {_OLDEST_DRIVERS[needed]} or later" if needed in _OLDEST_DRIVERS else "a newer driver"
        raise StartupError(
            f"torch is built for CUDA {cuda}, which needs {driver}, and this machine's driver is for "
            f"CUDA {supported[0]}.{supported[1]}; upgrade the driver, use a torch or an image that is built for "
            f"CUDA {supported[0]}, or set HF_DEVICE=cpu"
        )


def _drivers_cuda() -> tuple[int, int] | None:
    """Returns the newest CUDA that the NVIDIA driver supports, or None if there is no driver.

    It asks the library that torch will load, so NVIDIA's forward compatibility package counts.
    """
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def _may_have_gpu() -> bool:
    return platform.system() == "Darwin" or any(Path(name).exists() for name in _GPU_DEVICE_FILES)
