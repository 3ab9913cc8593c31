"""Serves sparse-embeddings, which gives a weight for a few of many dimensions, as SPLADE does for words."""

from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from tiffin.engines.encoder import Floats
from tiffin.engines.model import Recipe
from tiffin.messages import Request
from tiffin.runner.handler import Item

from ._inputs import unlisted
from ._text import reducing
from ._vectors import InputParameters, VectorHandler, read_inputs


class SparseParameters(InputParameters):
    max_active_dims: int | None = Field(None, ge=1)


class SparseEmbeddings(VectorHandler[bool]):
    tasks: ClassVar = {"sparse-embeddings": "A cat sleeps on the windowsill"}
    parameters = SparseParameters
    recipe = Recipe("sentence_transformers", "SparseEncoder")

    def prepare(self, request: Request) -> tuple[Iterable[Item], bool]:
        texts, single, given = read_inputs(request)
        parameters = SparseParameters.parse(given)
        active = partial(_active, parameters.max_active_dims or self.facts.max_active_dims)
        return reducing(self.input_items(texts, parameters, request), active), single

    def finish(self, state: bool, outputs: list[Any]) -> Any:
        return {"embeddings": unlisted(outputs, state)}


def _active(most: int | None, vector: Floats) -> dict[str, Any]:
    indices = np.flatnonzero(vector).astype(np.int32)
    if most and len(indices) > most:
        indices = np.sort(indices[np.argsort(-np.abs(vector[indices]), kind="stable")[:most]])
    return {"indices": indices, "values": vector[indices]}
