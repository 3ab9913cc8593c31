"""Tiffin serves Hugging Face models. Its interface is HTTP and environment variables; modules are private."""

from pathlib import Path

__version__ = "0.1.0"

# A wheel holds handlers/ inside this package. In a checkout or a bento it lies beside it.
if not (Path(__file__).parent / "handlers").is_dir():
    __path__.append(str(Path(__file__).parent.parent))
