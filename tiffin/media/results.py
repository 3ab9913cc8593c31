"""Turns whatever a library or custom code returns into what the front can send."""

import base64
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from tiffin.media.images import image_base64


def plain(value: Any) -> Any:
    """Returns the value as JSON values and arrays of numbers. An image becomes a base64 PNG, as in the toolkit."""
    if hasattr(value, "detach"):  # This recognizes a tensor without importing torch.
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biuf":
        return np.ascontiguousarray(value)
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Image.Image):
        return image_base64(value)
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {plain(key): plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [plain(member) for member in value]
    return value
