"""Picks the engine for a model: ONNX Runtime where it is proven equal, else torch."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tiffin.engines.encoder import Encoder
from tiffin.engines.model import ModelSource, Recipe
from tiffin.engines.onnx.cache import NoExport, exported
from tiffin.engines.onnx.session import open_export
from tiffin.errors import StartupError, one_line
from tiffin.hub.files import has_remote_code

logger = logging.getLogger(__name__)

Opened = TypeVar("Opened")


def open_encoder(source: ModelSource, recipe: Recipe) -> tuple[Encoder, str | None]:
    """The encoder and, if torch runs it, the reason."""
    encoder, reason = open_onnx(source, recipe, open_export)
    if encoder:
        return encoder, None

    from tiffin.engines.torch.load import open_torch  # seconds, which the ONNX path never spends

    return open_torch(source, recipe), reason


def open_onnx(
    source: ModelSource, recipe: Recipe, opener: Callable[[Path, ModelSource], Opened]
) -> tuple[Opened | None, str | None]:
    """The opened export, or the reason why torch must serve."""
    if source.static_shape:
        return None, None
    reason = _reason_for_torch(source)
    if reason is None:
        try:
            with exported(source, recipe) as folder:
                try:
                    return opener(folder, source), None
                except Exception as error:
                    raise NoExport(f"the export is damaged ({one_line(error, 200)}); delete {folder}") from None
        except NoExport as error:
            reason = str(error)
    if source.settings.tiffin_engine == "onnx":
        raise StartupError(f"TIFFIN_ENGINE=onnx cannot be met: {reason}")
    logger.info("Serving with torch: %s", reason)
    return None, reason


def _reason_for_torch(source: ModelSource) -> str | None:
    settings = source.settings
    if settings.tiffin_engine == "torch":
        return "TIFFIN_ENGINE=torch"
    if settings.hf_device_map:
        return "HF_DEVICE_MAP is set"
    if source.device != "cpu":
        return f"the device is {source.device}"
    if settings.tiffin_engine == "auto" and settings.hf_trust_remote_code and has_remote_code(source.folder):
        return "the model has remote code"
    return None
