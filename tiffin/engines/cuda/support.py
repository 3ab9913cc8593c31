"""Decides whether the Triton engine can run here, and can run a model. It imports torch and Triton only when called."""

import os
from importlib.metadata import PackageNotFoundError, version

from tiffin.engines.architectures.spec import Spec, Unsupported
from tiffin.engines.fallback import fallback_reason
from tiffin.engines.lost_device import abandon_device
from tiffin.engines.machine_code import machine_code_folder
from tiffin.engines.model import ModelSource
from tiffin.errors import StartupError

_LEAST_RELEASES = {"torch": (2, 11), "triton": (3, 6)}
_LEAST_CAPABILITY = (8, 0)
_MAX_HEAD_SIZE = 256


def wants_triton(source: ModelSource) -> bool:
    engine = source.settings.tiffin_engine
    return engine == "triton" or (engine == "auto" and source.device.startswith("cuda") and not source.static_shape)


def prepare_triton(source: ModelSource) -> None:
    """Sets Triton up, or raises Unsupported if it cannot serve. Call it before importing the kernels."""
    settings = source.settings
    if settings.tiffin_triton_failure:
        raise Unsupported(settings.tiffin_triton_failure)
    if settings.hf_device_map:
        raise Unsupported("HF_DEVICE_MAP is set")
    for library, least in _LEAST_RELEASES.items():
        if _release(library) < least:
            raise Unsupported(f"the Triton engine needs {library} {least[0]}.{least[1]} or later")

    import torch
    import triton

    if not source.device.startswith("cuda"):
        if source.device != "cpu" or not triton.knobs.runtime.interpret:
            raise StartupError("TIFFIN_ENGINE=triton needs an NVIDIA GPU, or HF_DEVICE=cpu with TRITON_INTERPRET=1")
        if _release("triton") == (3, 6) and _release("numpy") >= (2, 4):
            raise StartupError("the interpreter of Triton 3.6 needs a numpy before 2.4")
        if settings.tiffin_precision == "bfloat16":
            raise StartupError("Triton's interpreter cannot compute in bfloat16; use float16 or float32")
        return
    if torch.version.hip or torch.cuda.get_device_capability(source.device) < _LEAST_CAPABILITY:
        raise Unsupported("the Triton engine needs an NVIDIA GPU of compute capability 8.0 or later")
    torch.cuda.set_device(source.device)  # Triton launches on the current device.
    if "TRITON_CACHE_DIR" not in os.environ:
        triton.knobs.cache.dir = str(machine_code_folder(settings.cache_dir / "triton"))


def require_supported(spec: Spec) -> None:
    """Raises Unsupported, with the reason, unless the kernels compute all that the description asks for."""
    mixers, embeddings = [layer.mixer for layer in spec.layers], spec.embeddings
    if embeddings.convolutions or any(layer.cross for layer in spec.layers):
        raise Unsupported("the Triton engine does not run encoder-decoder models")
    spec.require_same_heads("the Triton engine")
    require_heads(mixers[0].heads, mixers[0].kv_heads, mixers[0].head_size)
    if any(norm and norm.kind != "rms" for each in mixers for norm in (each.query_norm, each.key_norm)):
        raise Unsupported("the Triton engine has only RMS norms of queries and keys")
    if spec.causal and (embeddings.first_position or embeddings.padding_id is not None):
        raise Unsupported("the Triton engine counts a decoder's positions from 0")


def require_heads(count: int, kv_count: int, size: int) -> None:
    """Raises Unsupported unless the head size is supported and the query heads of one KV head fit in a tile."""
    if size > _MAX_HEAD_SIZE or count % kv_count or count // kv_count > (64 if size <= 128 else 32):
        raise Unsupported("the Triton engine lacks this model's head size or grouping")


def fall_back_to_torch(source: ModelSource, error: Exception) -> str:
    """Returns why torch serves in place of Triton. If the device is lost, the process ends instead."""
    reason = fallback_reason(error, "the Triton engine failed", 300)
    if source.device.startswith("cuda") and not isinstance(error, Unsupported):
        import torch

        try:
            torch.cuda.synchronize()
        except RuntimeError as second:  # The worker then starts a process that does not try Triton.
            abandon_device(second)
    return reason


def _release(library: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, version(library).split(".")[:2]))
    except PackageNotFoundError:
        return ()
