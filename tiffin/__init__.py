"""Tiffin serves Hugging Face models. In Python, the names in `__all__` are public, and the modules are private."""

import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tiffin.llm import LLM
    from tiffin.llm_types import (
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        PoolingOutput,
        RequestOutput,
        SamplingParams,
        ScoringOutput,
        ScoringRequestOutput,
        SparseEmbeddingOutput,
    )

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "PoolingOutput",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "SparseEmbeddingOutput",
]

if sys.platform == "win32":
    raise SystemExit("Tiffin does not run on Windows itself; install it in WSL, or use its container")

# A wheel holds handlers/ inside this package. In a checkout or a bento it lies beside it.
if not (Path(__file__).parent / "handlers").is_dir():
    __path__.append(str(Path(__file__).parent.parent))


def __getattr__(name: str) -> Any:
    # These are imported late, because a runner must load no library before a model's requirements are in place.
    if name in __all__:
        return getattr(import_module("tiffin.llm" if name == "LLM" else "tiffin.llm_types"), name)
    raise AttributeError(f"module 'tiffin' has no attribute {name!r}")
