"""Whether the native step can run a model here, and where its machine code is kept."""

import hashlib
import logging
import os
import platform
import tempfile
from pathlib import Path
from typing import Any

from tiffin.engines.generation.blocks import BLOCK_TOKENS

logger = logging.getLogger(__name__)

_LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3")


def native_obstacle(config: Any) -> str | None:
    if config.model_type == "gpt2":
        usual = config.activation_function in ("gelu_new", "gelu_pytorch_tanh") and config.scale_attn_weights
    elif config.model_type in _LIKE_LLAMA:
        usual = config.hidden_act == "silu"
    else:
        return f"there is no native step for {config.model_type} models"
    if not usual or (getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads) % 16:
        return "the native step lacks this model's activation or head size"

    from tiffin.engines.generation.native.intrinsics import FEATURES

    if platform.machine() not in ("aarch64", "arm64") and not {"avx2", "fma", "f16c"} <= FEATURES:
        return "the native step needs AVX2 or 64-bit Arm"
    return None


def keep_machine_code_in(cache_dir: Path) -> None:
    """Before the kernels are imported. numba would notice a change only in an entry point's own file."""
    import numba

    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    folder = cache_dir / "native" / hashlib.sha256(sources + bytes([BLOCK_TOKENS])).hexdigest()[:32]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        writable = os.access(folder, os.W_OK)
    except OSError:
        writable = False
    if not writable:
        logger.warning("Cannot keep the compiled step in %s; set TIFFIN_CACHE_DIR to start faster", cache_dir)
        folder = Path(tempfile.mkdtemp(prefix="tiffin-"))
    elif not any(folder.iterdir()):
        logger.info("Compiling the step for this CPU; later starts will reuse it")
    numba.config.CACHE_DIR = str(folder)
