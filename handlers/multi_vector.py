"""Serves models such as ColBERT, which give a vector for each token and rank by MaxSim."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tiffin.engines.encoder import Floats, unit_length
from tiffin.engines.model import Recipe
from tiffin.hub.sentence_types import sentence_type
from tiffin.messages import Request
from tiffin.runner.handler import Item

from ._inputs import unlisted
from ._rankings import EXAMPLE, Rankings, RankParameters, read_rankings
from ._shortening import shortened_items
from ._text import reducing
from ._vectors import VectorHandler, VectorParameters, read_inputs, require_texts

_ROLES = ("query", "document")


class _Embedding(NamedTuple):
    single: bool
    bare: bool  # InferenceClient reads the numbers alone, with no object around them.


@dataclass
class _Query:
    vectors: Floats | None = None


@dataclass
class _MaxSims:
    rankings: Rankings[RankParameters]
    queries: list[_Query | None] = field(default_factory=list)  # A document's item has its query here.


class MultiVectorEmbeddings(VectorHandler[_Embedding | _MaxSims]):
    tasks: ClassVar = {
        "multi-vector-embeddings": "A cat sleeps on the windowsill",
        "sentence-ranking": EXAMPLE,
    }
    aliases: ClassVar = {"text-ranking": "sentence-ranking"}
    parameters = VectorParameters
    recipe = Recipe("sentence_transformers", "MultiVectorEncoder")
    default_role = "document"  # Such a model has never seen a text without one of its two markers.

    @classmethod
    def suits(cls, folder: Path) -> bool:
        return sentence_type(folder) == "MultiVectorEncoder"

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "similarity": self.facts.similarity}

    def prepare(self, request: Request) -> tuple[Iterable[Item], _Embedding | _MaxSims]:
        first = request.inputs[0] if isinstance(request.inputs, list) and request.inputs else request.inputs
        if request.task == "sentence-ranking" or (isinstance(first, dict) and "query" in first):
            scoring = _MaxSims(read_rankings(request, RankParameters))
            return self._scored_items(scoring, request), scoring
        texts, single, given = read_inputs(request)
        parameters = VectorParameters.parse(given)
        self.require_dimensions(parameters.truncate_dim)
        shaped = partial(_shaped, parameters.truncate_dim or self.facts.truncate_dim, parameters.normalize)
        return reducing(self.input_items(texts, parameters, request), shaped), _Embedding(single, request.compat)

    def finish(self, state: _Embedding | _MaxSims, outputs: list[Any]) -> Any:
        if isinstance(state, _Embedding):
            embeddings = unlisted(outputs, state.single)
            return embeddings if state.bare else {"embeddings": embeddings}
        documents = ((query, output) for query, output in zip(state.queries, outputs, strict=True) if query)
        scores = (each if isinstance(each, float) else self._score(query, each) for query, each in documents)
        return state.rankings.answer(scores, lambda score, _: score)

    def _scored_items(self, scoring: _MaxSims, request: Request) -> Iterator[Item]:
        cuts = request.cuts_long_input or self.source.settings.tiffin_auto_truncate
        for pairs, parameters in scoring.rankings.groups:
            require_texts(text for pair in pairs for text in pair)
            options, first = parameters.cutting_only_if(cuts).token_options, 0
            as_query, as_document = (options(prompt=self.facts.prompt_of(role), role=role) for role in _ROLES)
            for text, own in groupby(pairs, itemgetter(0)):  # A query is embedded once for all its documents.
                query, documents = _Query(), [(document,) for _, document in own]
                scoring.queries += [None, *[query] * len(documents)]
                limit = parameters.max_tokens_per_query
                items = shortened_items(self, [(text,)], (limit,), as_query, first, "the query of input")
                yield from reducing(items, partial(self._keep, query))
                items = shortened_items(self, documents, (parameters.max_tokens_per_doc,), as_document, first)
                yield from reducing(items, partial(self._score, query))
                first += len(documents)

    def _keep(self, query: _Query, vectors: Floats) -> Floats:
        query.vectors = _shaped(self.facts.truncate_dim, False, vectors)
        return query.vectors

    def _score(self, query: _Query, vectors: Floats) -> Any:
        """Returns the score or, if the query has not been computed yet, the document's vectors."""
        if query.vectors is None:
            return vectors
        products = np.einsum("qd,td->qt", query.vectors, _shaped(self.facts.truncate_dim, False, vectors))
        total = float(products.max(axis=1).sum()) if products.size else 0.0
        return total / max(1, len(products)) if "mean" in str(self.facts.similarity) else total


def _shaped(dimensions: int | None, normalize: bool, vectors: Floats) -> Floats:
    """Shortens the vectors, after which the library always gives them unit length."""
    return unit_length(vectors[:, :dimensions]) if dimensions or normalize else vectors
