"""Whether the kernels can run here, and where their machine code is kept."""

import functools
import hashlib
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from tiffin.engines.model import ModelSource, Recipe
from tiffin.engines.native.codes import GROUP
from tiffin.engines.native.design import Unsupported
from tiffin.errors import one_line
from tiffin.hub.files import read_json

logger = logging.getLogger(__name__)

_ENCODERS = ("bert", "camembert", "distilbert", "electra", "mpnet", "roberta", "xlm-roberta")


def require_native_encoder(source: ModelSource, recipe: Recipe) -> None:
    """Rules out what it can before an export is tried."""
    config = read_json(source.weights / "config.json", {})
    if config.get("model_type") not in _ENCODERS or config.get("is_decoder"):
        raise Unsupported(f"the native engine does not run {config.get('model_type') or 'such'} models")
    if source.base or recipe.class_name == "AutoModelForMaskedLM":
        raise Unsupported(f"the native engine does not run {'adapters' if source.base else 'fill-mask'}")
    hidden = config.get("hidden_size") or config.get("dim")
    heads = config.get("num_attention_heads") or config.get("n_heads")
    if hidden and heads and hidden // heads % 16:
        raise Unsupported("the native engine lacks this model's head size")


def prepare_kernels(source: ModelSource) -> None:
    """Before they are imported. It compiles them if need be, and raises Unsupported if they cannot serve."""
    try:
        from tiffin.engines.native.cpu import FEATURES, IS_ARM

        if not IS_ARM and not {"avx2", "fma", "f16c"} <= FEATURES:
            raise Unsupported("the native engine needs AVX2 or 64-bit Arm")
        keep_machine_code_in(source.settings.cache_dir)
        if not _products_are_right():
            raise Unsupported("the compiled matrix product disagrees with numpy")
    except Unsupported:
        raise
    except Exception as error:
        logger.debug("The kernels failed", exc_info=True)
        folder = source.settings.cache_dir / "native"
        raise Unsupported(f"the kernels failed with {one_line(error, 200)}; deleting {folder} may help") from None


def keep_machine_code_in(cache_dir: Path) -> None:
    """numba would notice a change only in an entry point's own file."""
    import numba

    if _products_are_right.cache_info().currsize:  # this process has them already
        return
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    folder = cache_dir / "native" / hashlib.sha256(sources).hexdigest()[:32]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        writable = os.access(folder, os.W_OK)
    except OSError:
        writable = False
    if not writable:
        logger.warning("Cannot keep the compiled kernels in %s; set TIFFIN_CACHE_DIR to start faster", cache_dir)
        folder = Path(tempfile.mkdtemp(prefix="tiffin-"))
    elif not any(folder.iterdir()):
        logger.info("Compiling the kernels for this CPU; later starts will reuse them")
    numba.config.CACHE_DIR = str(folder)


@functools.cache
def _products_are_right() -> bool:
    """The later checks of whole models may be against modules that use this very kernel."""
    from tiffin.engines.native.matrices import pack
    from tiffin.engines.native.program import Linear

    chance = np.random.default_rng(0)
    x, levels = (chance.integers(-127, 128, (rows, 100)).astype(np.float32) for rows in (11, 70))
    x[:, ::GROUP] = levels[:, 0] = 127  # so that int8 loses nothing
    cases: list[tuple[Any, bool]] = [(levels, True), (levels, False), (levels * 3 / 4, False), (levels / 3, False)]
    return all(
        np.allclose(Linear(pack([(weights, x[0, :70])], quantized), 1)(x), x @ weights.T + x[0, :70], 1e-5, 1)
        for weights, quantized in cases
    )
