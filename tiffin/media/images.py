"""Reads an image as a viewer would show it, and writes one."""

import base64
import io
import struct
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from pillow_heif import register_heif_opener

from tiffin.errors import BadInput, TooLarge
from tiffin.media.source import file_bytes
from tiffin.messages import IMAGE_TYPES

MAX_PIXELS = 64_000_000
# The ratio is limited because a processor scales the short side up, and the long side with it.
MAX_ASPECT_RATIO = 200

_MIN_DETAILED_SIDE = 16
# Only these formats are read, because Pillow hands some others to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM")
_MAX_TIFF_PARTS = 64
_SUBFILE_TYPE, _PREVIEW_OR_MASK = 254, 0b101  # This TIFF tag has two bits that mark a preview or a mask.
# Pillow's and libheif's decoders report bad bytes with these errors.
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, RuntimeError)

register_heif_opener()  # PyAV decodes HEVC too, but does not say where a photo's tiles belong.


def read_image(value: Any, where: str) -> Image.Image:
    """Returns the image upright and in RGB, with whatever is transparent shown on white."""
    if isinstance(value, Image.Image):  # A hook may have decoded it already.
        return _as_rgb(value)
    data = file_bytes(value, where)
    try:
        image: Any = _open(data)
        width, height = image.size
        if width * height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise BadInput(f"{where} is {width}x{height}: one side may be at most {MAX_ASPECT_RATIO} times the other")
        if _has_several_pictures(data):
            raise BadInput(f"{where} has several pages or frames; send each as an image of its own")
        if image.format == "PNG" and image.mode in ("L", "RGB") and image.tile and "transparency" in image.info:
            _mark_transparent(image, data)
        image.load()
    except Image.DecompressionBombError:
        raise TooLarge(f"{where} has more than {MAX_PIXELS // 10**6} million pixels") from None
    except UnidentifiedImageError:
        raise BadInput(f"{where} is not an image in one of these formats: {', '.join(_FORMATS)}") from None
    except _DAMAGE as error:
        raise BadInput(f"{where} is a damaged or incomplete image ({str(error)[:80]})") from None
    return _as_rgb(_upright(image))


def read_detailed_image(value: Any, where: str) -> Image.Image:
    """Reads an image for a task that answers for each pixel. It refuses a tiny one, on which their libraries fail."""
    image = read_image(value, where)
    if min(image.size) < _MIN_DETAILED_SIDE:
        raise BadInput(f"{where} must be at least {_MIN_DETAILED_SIDE} pixels wide and high")
    return image


def is_image(data: bytes) -> bool:
    try:
        _open(data)
    except _DAMAGE:
        return False
    except Image.DecompressionBombError:
        pass
    return True


def _open(data: bytes) -> Image.Image:
    Image.init()
    return Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])


def _has_several_pictures(data: bytes) -> bool:
    """Returns whether the file has several pages or frames.

    A camera's JPEG or HEIC may hold depth maps and previews too, but it names one picture as the photo.
    """
    image: Any = _open(data)
    try:
        if image.format != "TIFF":
            return image.format not in ("MPO", "HEIF") and getattr(image, "is_animated", False)
        for at in range(1, _MAX_TIFF_PARTS):
            image.seek(at)
            if not image.tag_v2.get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK:
                break
    except EOFError:
        return False
    except (TypeError, KeyError, IndexError, struct.error):  # Pillow raises these only after the first picture.
        raise OSError("it points to a second picture that cannot be read") from None
    return True


def _mark_transparent(image: Any, data: bytes) -> None:
    """Repairs a PNG's transparent colour, which is stated at the file's bit depth and not at Pillow's 8 bits."""
    key, tile = image.info["transparency"], image.tile[0]
    if tile.args in ("L;2", "L;4"):
        image.info["transparency"] = key * 255 // (3 if tile.args == "L;2" else 15)
    elif tile.args == "RGB;16B":
        low_bytes: Any = _open(data)
        low_bytes.tile = [tile._replace(args="RGB;16L")]
        high, low = np.divmod(image.info.pop("transparency"), 256)
        clear = (np.asarray(image) == high).all(2) & (np.asarray(low_bytes) == low).all(2)
        image.paste("white", mask=Image.fromarray(clear))


def _upright(image: Image.Image) -> Image.Image:
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except Exception:  # Viewers ignore damaged EXIF data too.
        image.info.pop("exif", None)
    return image


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these modes at 255.
        levels = np.nan_to_num(np.asarray(image))
        white = 65535 if image.mode.startswith("I;16") else next((n for n in (1, 255) if levels.max() <= n), 65535)
        if "transparency" in image.info:
            levels = np.where(levels == image.info["transparency"], white, levels)
        image = Image.fromarray((levels * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        shown = Image.new("RGB", image.size, "white")
        image = image.convert("RGBA")
        shown.paste(image, mask=image)
        return shown
    return image if image.mode == "RGB" else image.convert("RGB")


def image_bytes(image: Image.Image, media_type: str, quality: int | None = None) -> bytes:
    file, kind = io.BytesIO(), IMAGE_TYPES[media_type]
    options = {"quality": quality} if quality is not None and kind in ("JPEG", "WEBP") else {}
    (image.convert("RGB") if kind == "JPEG" and image.mode not in ("L", "RGB") else image).save(file, kind, **options)
    return file.getvalue()


def image_base64(image: Image.Image, media_type: str = "image/png", quality: int | None = None) -> str:
    return base64.b64encode(image_bytes(image, media_type, quality)).decode()
