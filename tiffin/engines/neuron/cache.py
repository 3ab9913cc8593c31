"""Compiles a model once, which takes minutes."""

import hashlib
import logging
import shutil
from collections.abc import Callable
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from filelock import FileLock

from tiffin.engines.model import ModelSource
from tiffin.errors import StartupError, one_line
from tiffin.hub.files import model_files

logger = logging.getLogger(__name__)


def optimum(name: str, module: str = "optimum.neuron") -> Any:
    try:
        return getattr(import_module(module), name)
    except ImportError as error:
        raise StartupError(f"Inferentia needs optimum-neuron[neuronx]: {one_line(error, 200)}") from None


def instance_type() -> str:
    return optimum("get_default_compilation_target", "optimum.neuron.utils.instance")()


def compiled_once(source: ModelSource, options: object, compile_into: Callable[[Path], None]) -> Path:
    """`options` are all that shapes the result, besides the model's files and the compiler."""
    chip = instance_type()
    versions = [metadata.version(name) for name in ("optimum-neuron", "neuronx-cc", "torch", "transformers")]
    key = hashlib.sha256(repr((options, chip, versions)).encode())
    for name in model_files(source.folder):
        with (source.folder / name).open("rb") as file:
            key.update(name.encode() + hashlib.file_digest(file, "sha256").digest())
    folder = source.settings.cache_dir / "neuron" / key.hexdigest()[:32]
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"cannot keep the compiled model ({error}): set TIFFIN_CACHE_DIR") from None
    with FileLock(folder.with_suffix(".lock")):
        if not folder.is_dir():  # or another worker was first
            logger.info("Compiling %s for %s; later starts will reuse it", source.settings.model_name, chip)
            draft = folder.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            try:
                compile_into(draft)
            except (KeyError, ValueError) as error:  # its words for a model that it does not know
                reason = one_line(error, 100)
                raise StartupError(
                    f"optimum-neuron cannot compile this model; HF_DEVICE=cpu may serve it: {reason}"
                ) from None
            draft.rename(folder)
    return folder
