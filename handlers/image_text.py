"""Serves embeddings of images and texts in one space, from models such as CLIP and SigLIP."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

from tiffin.engines.encoder import Encoder
from tiffin.engines.model import ModelSource
from tiffin.errors import BadInput
from tiffin.hub.sentence_types import is_image_text_model
from tiffin.media.images import is_image, read_image
from tiffin.media.source import file_bytes, is_data_uri
from tiffin.messages import Blob, FetchedUrl, Request
from tiffin.runner.handler import Item

from ._parameters import LabelParameters
from ._vectors import InputParameters
from .embeddings import EmbeddingState, SentenceEmbeddings
from .vision import ZeroShotImageClassification

if TYPE_CHECKING:
    from tiffin.engines.torch.image_text import ImageTextEncoder, ImageTextModel
    from tiffin.engines.towers import Towers

_BASE64 = re.compile(r"[A-Za-z0-9+/_\r\n-]{64,}={0,2}\s*")
_LABELS = {"candidate_labels", *LabelParameters.synonyms}


class ImageTextEmbeddings(SentenceEmbeddings):
    takes_media = True

    @classmethod
    def suits(cls, folder: Path) -> bool:
        return is_image_text_model(folder)

    def __init__(self, source: ModelSource, loaded: "tuple[ImageTextModel, Towers] | None" = None) -> None:
        """Takes the model and its towers, if another task has loaded them."""
        import torch

        from tiffin.engines.torch.image_text import load_image_text_model
        from tiffin.engines.towers import take_over_towers

        if not loaded:
            model = load_image_text_model(source)
            loaded = model, take_over_towers(model.model, source)
            if loaded[1].engine == "numba":
                torch.set_num_threads(1)  # Torch's idle threads would spin and compete with the engine's.
        self._model, self._towers = loaded
        super().__init__(source)

    def open(self, source: ModelSource) -> tuple[Encoder, str | None]:
        from tiffin.engines.torch.image_text import image_text_encoder

        return image_text_encoder(self._model, source), self._towers.reason

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), **self._towers.describe(), "modalities": ["text", "image"]}

    def input_items(self, inputs: list[Any], parameters: InputParameters, request: Request) -> Iterator[Item]:
        modality = "image" if request.holds_files else parameters.modality
        options, encoder = self.token_options(parameters, request), cast("ImageTextEncoder", self.encoder)
        for are_images, group in groupby(enumerate(inputs), lambda each: _is_image(each[1], modality)):
            places, values = zip(*group, strict=True)
            if not are_images:
                yield from self.items(values, options, places[0])
                continue
            for at, value in zip(places, values, strict=True):
                yield Item(*encoder.encode_image(read_image(value, f"input {at}")))


class ZeroShotAndEmbeddings(ZeroShotImageClassification):
    """Answers the embedding routes too, from the weights that classify."""

    tasks: ClassVar = {**ZeroShotImageClassification.tasks, **ImageTextEmbeddings.tasks}

    @classmethod
    def suits(cls, folder: Path) -> bool:
        # The pipeline would leave out any modules that sentence-transformers has put after the towers.
        return is_image_text_model(folder) and not (folder / "modules.json").is_file()

    def load(self, source: ModelSource) -> None:
        from tiffin.engines.torch.image_text import ImageTextModel

        super().load(source)
        model = ImageTextModel(self.pipeline.model, self.pipeline.tokenizer, self.pipeline.image_processor)
        self._embeddings = ImageTextEmbeddings(source, (model, self.towers))

    def describe(self) -> dict[str, Any]:
        return self._embeddings.describe() | super().describe()

    def prepare(self, request: Request) -> tuple[Iterable[Item], Any]:
        # If nobody chose the task, a request with no labels can only be for vectors.
        if request.task in ImageTextEmbeddings.tasks or not (self.source.settings.hf_task or _may_have_labels(request)):
            items, state = self._embeddings.prepare(request)
            return (Item(each.data, each.size, ("vectors", each.key), each.truncated) for each in items), state
        return super().prepare(request)

    def compute(self, items: Sequence[Item]) -> list[Any]:
        is_for_vectors = isinstance(key := items[0].key, tuple) and key[0] == "vectors"
        return self._embeddings.compute(items) if is_for_vectors else super().compute(items)

    def finish(self, state: Any, outputs: list[Any]) -> Any:
        return (self._embeddings.finish if isinstance(state, EmbeddingState) else super().finish)(state, outputs)


def _is_image(value: Any, modality: str | None) -> bool:
    if modality == "image" or isinstance(value, Blob):
        return True
    if not isinstance(value, str):
        return False
    if is_data_uri(value):
        return True
    return modality is None and (isinstance(value, FetchedUrl) or _is_image_as_base64(value))


def _is_image_as_base64(text: str) -> bool:
    try:
        return bool(_BASE64.fullmatch(text)) and is_image(file_bytes(text, "an input"))
    except BadInput:
        return False


def _may_have_labels(request: Request) -> bool:
    inputs = request.inputs if isinstance(request.inputs, list) else [request.inputs]
    return bool(_LABELS & {*request.parameters, *request.extras}) or any(isinstance(each, dict) for each in inputs)
