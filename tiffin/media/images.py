"""Reads an image as a viewer would show it, and writes one."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tiffin.errors import BadInput, TooLarge
from tiffin.media.source import file_bytes
from tiffin.messages import IMAGE_TYPES

MAX_PIXELS = 64_000_000
# A processor scales the short side up, and the long side with it.
MAX_ASPECT_RATIO = 200

_MIN_DETAILED_SIDE = 16
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Pillow hands others to outside programs


def read_image(value: Any, where: str) -> Image.Image:
    """Upright and RGB, with whatever is transparent shown on white."""
    if isinstance(value, Image.Image):  # from a hook
        return _as_rgb(value)
    data = file_bytes(value, where)
    try:
        image = _open(data)
        width, height = image.size
        if width * height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise BadInput(f"{where} is {width}x{height}: one side may be at most {MAX_ASPECT_RATIO} times the other")
        image.load()
    except Image.DecompressionBombError:
        raise TooLarge(f"{where} has more than {MAX_PIXELS // 10**6} million pixels") from None
    except UnidentifiedImageError:
        raise BadInput(f"{where} is not an image in one of these formats: {', '.join(_FORMATS)}") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise BadInput(f"{where} is a damaged or incomplete image ({str(error)[:80]})") from None
    return _as_rgb(_upright(image))


def read_detailed_image(value: Any, where: str) -> Image.Image:
    """For the tasks that answer for each pixel, whose libraries fail on a speck."""
    image = read_image(value, where)
    if min(image.size) < _MIN_DETAILED_SIDE:
        raise BadInput(f"{where} must be at least {_MIN_DETAILED_SIDE} pixels wide and high")
    return image


def is_image(data: bytes) -> bool:
    try:
        _open(data)
    except (OSError, SyntaxError, ValueError):
        return False
    except Image.DecompressionBombError:
        pass
    return True


def _open(data: bytes) -> Image.Image:
    Image.init()
    return Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])


def _upright(image: Image.Image) -> Image.Image:
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except Exception:  # damaged EXIF data, which viewers ignore too
        image.info.pop("exif", None)
    return image


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        levels = np.nan_to_num(np.asarray(image))
        white = 65535 if image.mode.startswith("I;16") else next((n for n in (1, 255) if levels.max() <= n), 65535)
        image = Image.fromarray((levels * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        shown = Image.new("RGB", image.size, "white")
        image = image.convert("RGBA")
        shown.paste(image, mask=image)
        return shown
    return image if image.mode == "RGB" else image.convert("RGB")


def image_bytes(image: Image.Image, media_type: str) -> bytes:
    file, kind = io.BytesIO(), IMAGE_TYPES[media_type]
    (image.convert("RGB") if kind == "JPEG" and image.mode not in ("L", "RGB") else image).save(file, kind)
    return file.getvalue()


def image_base64(image: Image.Image, media_type: str = "image/png") -> str:
    return base64.b64encode(image_bytes(image, media_type)).decode()
