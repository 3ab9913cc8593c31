"""Compiles a model once, which takes minutes."""

import logging
from collections.abc import Callable
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from tiffin.engines.exports.cache import content_key
from tiffin.engines.model import ModelSource
from tiffin.errors import StartupError, one_line
from tiffin.hub.files import model_files
from tiffin.system.folders import BUILT, build_once

logger = logging.getLogger(__name__)


def optimum(name: str, module: str = "optimum.neuron") -> Any:
    try:
        return getattr(import_module(module), name)
    except ImportError as error:
        raise StartupError(f"Inferentia needs optimum-neuron[neuronx]: {one_line(error, 200)}") from None


def instance_type() -> str:
    return optimum("get_default_compilation_target", "optimum.neuron.utils.instance")()


def compiled_once(source: ModelSource, options: object, compile_into: Callable[[Path], None]) -> Path:
    """Returns the compiled folder. `options` must hold all that shapes it but the model's files and the compiler."""
    chip = instance_type()
    versions = [metadata.version(name) for name in ("optimum-neuron", "neuronx-cc", "torch", "transformers")]
    key = content_key((options, chip, versions, BUILT), {source.folder: model_files(source.folder)})
    folder = source.settings.cache_dir / "neuron" / key

    def compile_model() -> None:
        logger.info("Compiling %s for %s; later starts will reuse it", source.settings.model_name, chip)
        try:
            compile_into(folder)
        except (KeyError, ValueError) as error:  # optimum-neuron raises these for a model that it does not know.
            reason = one_line(error, 100)
            raise StartupError(
                f"optimum-neuron cannot compile this model; HF_DEVICE=cpu may serve it: {reason}"
            ) from None

    try:
        build_once(folder, compile_model)
    except OSError as error:
        raise StartupError(f"cannot keep the compiled model ({error}): set TIFFIN_CACHE_DIR") from None
    return folder
