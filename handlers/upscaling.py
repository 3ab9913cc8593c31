"""Serves image-to-image with a transformers model. Transformers 5 dropped that pipeline."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image

from tiffin.engines.model import ModelSource
from tiffin.engines.tokenization.parts import load_part
from tiffin.errors import TooLarge
from tiffin.media.images import read_detailed_image
from tiffin.messages import Request
from tiffin.runner.handler import Item

from ._inputs import Given, each_input, require_one_file, unlisted
from ._intercepted import InterceptedHandler, Notes
from ._parameters import Parameters
from ._pictures import PICTURE_TYPES, picture, pixel_inputs

_MAX_PIXELS = 1 << 20  # These models treat each pixel as a token.


class Upscaling(InterceptedHandler[bool]):
    tasks: ClassVar = {"image-to-image": "@photo.jpg"}
    takes_media = True
    answer_types = PICTURE_TYPES

    @classmethod
    def suits(cls, folder: Path) -> bool:
        return not (folder / "model_index.json").is_file()

    def load(self, source: ModelSource) -> None:
        from tiffin.engines.pipelines.batching import Batching
        from tiffin.engines.torch.pretrained import load_model

        self._model = load_model(source, ["AutoModelForImageToImage"])
        self._processor = load_part(source, "image_processor")
        self.batching = Batching(self._model)

    def prepare(self, request: Request) -> tuple[Iterable[Item], bool]:
        given, single = each_input(request, ["image", "images"], Parameters)
        require_one_file(request, single)
        return (self._weighed(self.start(partial(self._upscaled, each, request))) for each in given), single

    def _weighed(self, item: Item) -> Item:
        item.size *= 8
        return item

    def _upscaled(self, given: Given[Parameters], request: Request, _: Notes) -> Any:
        image = read_detailed_image(given.value, given.where)
        if image.width * image.height > _MAX_PIXELS:
            raise TooLarge(f"{given.where} is {image.width}x{image.height}; we upscale at most {_MAX_PIXELS} pixels")
        (output,) = self._model(**pixel_inputs(self._processor, self._model, image)).reconstruction
        levels = (output.float().cpu().clamp(0, 1) * 255).round().byte().permute(1, 2, 0).squeeze(2)
        return picture(Image.fromarray(levels.numpy()), request)

    def finish(self, state: bool, outputs: list[Any]) -> Any:
        return unlisted(outputs, state)
