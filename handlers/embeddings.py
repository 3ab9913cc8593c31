"""Serves sentence-embeddings and sentence-similarity from one loaded model."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiffin.engines.encoder import Floats, unit_length
from tiffin.engines.model import Recipe
from tiffin.engines.tokenization.tokens import Text
from tiffin.errors import BadInput
from tiffin.hub.sentence_types import is_image_text_model
from tiffin.messages import Request
from tiffin.runner.handler import Item

from ._inputs import string, strings, unlisted, wrong_shape
from ._vectors import VectorHandler, VectorParameters, read_inputs


class EmbeddingParameters(VectorParameters):
    precision: Literal["float32", "int8", "uint8", "binary", "ubinary"] = "float32"
    output_value: Literal["sentence_embedding"] = "sentence_embedding"


class EmbeddingState(NamedTuple):
    parameters: VectorParameters
    single: bool
    # For similarity, this counts the texts of each comparison, its source included.
    comparisons: list[int] | None = None
    bare: bool = False  # If this is set, the answer is the numbers alone, with no object around them.


class SentenceEmbeddings(VectorHandler[EmbeddingState]):
    tasks: ClassVar = {
        "sentence-embeddings": "A cat sleeps on the windowsill",
        "sentence-similarity": {
            "source_sentence": "Cancel my order",
            "sentences": ["Stop my purchase", "Hello"],
        },
    }
    parameters = EmbeddingParameters
    recipe = Recipe("sentence_transformers", "SentenceTransformer")

    @classmethod
    def suits(cls, folder: Path) -> bool:
        return not is_image_text_model(folder)

    def prepare(self, request: Request) -> tuple[Iterable[Item], EmbeddingState]:
        compares = request.task == "sentence-similarity"
        if request.compat:  # InferenceClient sends both tasks to the same URL.
            first = request.inputs[0] if isinstance(request.inputs, list) and request.inputs else request.inputs
            compares = isinstance(first, dict) and "source_sentence" in first
        texts, state = _read_comparisons(request) if compares else _read_texts(request)
        self.require_dimensions(state.parameters.truncate_dim)
        return self.input_items(texts, state.parameters, request), state._replace(bare=request.compat)

    def finish(self, state: EmbeddingState, outputs: list[Floats]) -> Any:
        parameters = state.parameters
        if not outputs:
            return {"embeddings": []} if state.comparisons is None and not state.bare else []
        vectors = np.stack(outputs)[:, : parameters.truncate_dim or self.facts.truncate_dim]
        if parameters.normalize or state.comparisons:
            vectors = unit_length(vectors)
        if isinstance(parameters, EmbeddingParameters):
            embeddings = np.ascontiguousarray(_quantized(vectors, parameters.precision))
            embeddings = embeddings[0] if state.single else embeddings
            return embeddings if state.bare else {"embeddings": embeddings}
        groups = np.split(vectors, np.cumsum(state.comparisons or [])[:-1])
        cosines = [(group[1:] * group[0]).sum(axis=1) for group in groups]
        return unlisted(cosines if state.bare else [{"similarities": each} for each in cosines], state.single)


def _read_texts(request: Request) -> tuple[list[Text], EmbeddingState]:
    texts, single, given = read_inputs(request)
    parameters = EmbeddingParameters.parse(given)
    if parameters.precision.endswith("int8") and len(texts) == 1:
        raise BadInput(f"precision={parameters.precision} is calibrated on the request's vectors, so it needs several")
    return texts, EmbeddingState(parameters, single)


def _read_comparisons(request: Request) -> tuple[list[Text], EmbeddingState]:
    single = not isinstance(request.inputs, list)
    texts: list[Text] = []
    counts = []
    for index, value in enumerate([request.inputs] if single else request.inputs):
        where = "inputs" if single else f"inputs[{index}]"
        if not isinstance(value, dict) or value.keys() != {"source_sentence", "sentences"}:
            raise wrong_shape(where, value, "an object with source_sentence and sentences")
        others = value["sentences"]
        others = [others] if isinstance(others, str) else strings(others, f"{where}.sentences")
        texts += [string(value["source_sentence"], f"{where}.source_sentence"), *others]
        counts.append(1 + len(others))
    return texts, EmbeddingState(VectorParameters.parse(request.parameters), single, counts)


def _quantized(vectors: Floats, precision: str) -> NDArray[Any]:
    """Quantizes as sentence-transformers does. Importing that library would cost seconds, and torch's memory."""
    if precision == "float32":
        return vectors
    if precision.endswith("binary"):
        levels = np.packbits(vectors > 0, axis=-1)
    else:  # The range is calibrated on this request's own vectors.
        lowest = vectors.min(axis=0)
        steps = (vectors.max(axis=0) - lowest) / 255
        levels = np.clip((vectors - lowest) / np.where(steps == 0, 1, steps), 0, 255).astype(np.uint8)
    return levels if precision.startswith("u") else (levels.astype(np.int16) - 128).astype(np.int8)
