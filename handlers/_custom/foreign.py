"""The base of handlers that run custom code, and the conversion of that code's arguments, results and errors."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import orjson
from PIL import Image

from tiffin.engines.model import ModelSource
from tiffin.errors import BadInput, InternalError, TiffinError, UnwritableType, one_line
from tiffin.media.images import image_bytes, is_image, read_image
from tiffin.media.results import plain
from tiffin.media.sound_files import audio_bytes
from tiffin.messages import AUDIO_TYPES, IMAGE_TYPES, JSON, Blob
from tiffin.runner.handler import Handler, State
from tiffin.runner.plan import Costs
from tiffin.system.logs import log_fault

logger = logging.getLogger("tiffin.custom")


class ForeignHandler(Handler[State]):
    takes_media = True
    slow = True  # Nothing tells us how long custom code takes.
    batches = False

    def __init__(self, source: ModelSource) -> None:
        size = source.max_batch_size
        self.costs = Costs(size, pass_overhead=size, lingers=self.batches, passes_per_round=1)

    def describe(self) -> dict[str, Any]:
        return {"engine": "custom code", "batch_sharing": "any" if self.batches else "none"}


@contextmanager
def their_code() -> Iterator[None]:
    """Turns whatever custom code raises into a 400 with its message, as the toolkit does."""
    try:
        yield
    except TiffinError:
        raise
    except BaseException as error:  # This includes sys.exit() and a Rust panic, which would end the runner.
        log_fault(logger, "The custom code raised an error", error, logging.WARNING)
        raise BadInput(one_line(error)) from None


def one_for_each(call: Callable[[], Any], count: int, name: str) -> Sequence[Any]:
    with their_code():
        results = list(call())
    if len(results) != count:
        logger.error("%s returned %d results for %d items", name, len(results), count)
        raise InternalError(f"{name} must return one result for each item")
    return results


def opened(value: Any) -> Any:
    """Returns a body as the toolkit hands it to custom code: an image is decoded, and other files are bytes."""
    if isinstance(value, Blob):
        image = value.media_type.startswith("image/") or is_image(value.data)
        return read_image(value, "the body") if image else value.data
    if isinstance(value, dict) and "inputs" in value:
        return {**value, "inputs": opened(value["inputs"])}
    holds_files = isinstance(value, list) and any(type(each) is Blob for each in value)
    return [opened(each) for each in value] if holds_files else value


def serialized(result: Any, accept: str) -> Blob | None:
    """Encodes a result as the accepted type. The front cannot do that, since it may lack the result's classes."""
    if result is None:
        return None
    if accept == JSON:
        try:
            return Blob(orjson.dumps(plain(result), option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS), JSON)
        except TypeError as error:
            logger.error("The custom code's result cannot be written as JSON: %s", error)
            raise InternalError(f"the custom code's result cannot be written as JSON: {error}") from None
    if isinstance(result, bytes | bytearray):
        return Blob(bytes(result), accept)
    if accept in IMAGE_TYPES and isinstance(result, Image.Image):
        return Blob(image_bytes(result, accept), accept)
    if accept in AUDIO_TYPES and isinstance(result, dict) and {"audio", "sampling_rate"} <= result.keys():
        sound = np.asarray(plain(result["audio"]), np.float32)
        return Blob(audio_bytes(sound.reshape(-1, sound.shape[-1]), int(result["sampling_rate"]), accept), accept)
    raise UnwritableType(f"the custom code's result cannot be written as {accept}; accept {JSON}")
