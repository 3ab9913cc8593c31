"""Decides whether the native kernels can run here, and where their machine code is kept."""

import functools
import hashlib
import logging
from pathlib import Path
from typing import Any

import numpy as np

from tiffin.engines.architectures.spec import Spec, Unsupported
from tiffin.engines.cpu.kernels.codes import BLOCK
from tiffin.engines.cpu.precompiled import precompiled_kernels
from tiffin.engines.machine_code import machine_code_folder
from tiffin.engines.model import ModelSource
from tiffin.errors import one_line
from tiffin.system.progress import logged_wait

logger = logging.getLogger(__name__)

_VECTOR_FEATURES = 16


def require_supported(spec: Spec) -> None:
    """Raises Unsupported, with the reason, unless the kernels compute all that the description asks for."""
    mixers = [layer.mixer for layer in spec.layers]
    if any(each.head_size % _VECTOR_FEATURES or each.heads % each.kv_heads for each in mixers):
        raise Unsupported("the native engine lacks this model's head size")
    spec.require_same_heads("the native engine")


def prepare_kernels(source: ModelSource) -> None:
    """Compiles the kernels if need be, or raises Unsupported if they cannot serve. Call it before importing them."""
    try:
        if not _products_are_right.cache_info().currsize:  # Otherwise this process has loaded the kernels already.
            _load_kernels(source.settings.cache_dir)
        if not _products_are_right():
            raise Unsupported("the compiled matrix product disagrees with numpy")
    except Unsupported:
        raise
    except Exception as error:
        logger.debug("The kernels failed", exc_info=True)
        folder = source.settings.cache_dir / "native"
        raise Unsupported(f"the kernels failed with {one_line(error, 200)}; deleting {folder} may help") from None


def _load_kernels(cache_dir: Path) -> None:
    with precompiled_kernels() as are_precompiled, logged_wait("Compiling the kernels"):
        from tiffin.engines.cpu.kernels.features import FEATURES, IS_ARM

        if not IS_ARM and not {"avx2", "fma", "f16c"} <= FEATURES:
            raise Unsupported("the native engine needs AVX2 or 64-bit Arm")
        if not are_precompiled:
            keep_machine_code_in(cache_dir)
        _products_are_right()


def keep_machine_code_in(cache_dir: Path) -> None:
    """Names numba's cache by a hash of all our sources, because numba notices changes only in an entry point's file."""
    import numba

    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    folder = cache_dir / "native" / hashlib.sha256(sources).hexdigest()[:32]
    numba.config.CACHE_DIR = str(machine_code_folder(folder))


@functools.cache
def _products_are_right() -> bool:
    """Checks the product against numpy, because later checks may compare with modules that use this same kernel."""
    from tiffin.engines.cpu.matrices import pack
    from tiffin.engines.cpu.program import Linear

    rng = np.random.default_rng(0)
    x, levels = (rng.integers(-top, top, (rows, 100)).astype(np.float32) for top, rows in ((63, 11), (127, 70)))
    x[:, ::BLOCK], x[:, 1::BLOCK], levels[:, 0] = 127, 0, 127  # With these maxima, quantizing loses nothing.
    nibbles = (levels % 16)[:, :64]
    nibbles[:, ::BLOCK], nibbles[:, 1::BLOCK] = 0, 15
    cases: list[tuple[Any, int]] = [(levels, 8), (nibbles, 4), (levels, 0), (levels * 3 / 4, 0), (levels / 3, 0)]
    return all(
        np.allclose(Linear(pack([(weights, bias)], bits), 1)(own), own @ weights.T + bias, 1e-5, 1)
        for weights, bits in cases
        for own, bias in [(x[:, : weights.shape[1]], x[0, :70])]
    )
