"""Converts images to a model's inputs and to answers."""

from typing import Any

from tiffin.media.images import image_base64, image_bytes
from tiffin.messages import IMAGE_TYPES, JSON, Blob, Request

PICTURE_TYPES = (JSON, *IMAGE_TYPES)


def picture(image: Any, request: Request, quality: int | None = None) -> str | Blob:
    if request.accept == JSON or request.detailed:
        return image_base64(image, "image/png" if request.accept == JSON else request.accept, quality)
    return Blob(image_bytes(image, request.accept, quality), request.accept)


def pixel_inputs(processor: Any, model: Any, image: Any, **options: Any) -> dict[str, Any]:
    return dict(processor(images=image, return_tensors="pt", **options).to(model.device, model.dtype))
