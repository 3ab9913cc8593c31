"""Reads the pairs of a request for scores, and writes its answer. How a pair is scored is up to the handler."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from pydantic import Field

from tiffin.errors import BadInput
from tiffin.messages import Request

from ._inputs import in_groups, is_pair, spread, string, strings, unlisted, wrong_shape
from ._parameters import TextParameters

EXAMPLE = {"query": "What do pandas eat?", "texts": ["The zoo opened in 1932.", "Pandas eat bamboo."]}


class RankParameters(TextParameters):
    synonyms: ClassVar = {**TextParameters.synonyms, "top_n": "top_k", "return_text": "return_documents"}

    top_k: int | None = Field(None, ge=0)
    return_documents: bool = False
    raw_scores: bool = False
    max_tokens_per_query: int = Field(0, ge=0)  # In these two, 0 is no limit.
    max_tokens_per_doc: int = Field(0, ge=0)


P = TypeVar("P", bound=RankParameters)


class Pairs(NamedTuple, Generic[P]):
    pairs: list[tuple[str, str]]
    parameters: P


@dataclass
class Rankings(Generic[P]):
    groups: list[Pairs[P]]  # Each query has a group. A request's plain pairs are one group.
    single: bool
    sorts: bool  # This is false for plain pairs.

    def answer(self, outputs: Iterable[Any], score: Callable[[Any, P], Any]) -> Any:
        """Takes an output for each pair, and the function that makes its score."""
        grouped = zip(self.groups, in_groups(outputs, (len(each.pairs) for each in self.groups)), strict=True)
        scores = [[score(output, group.parameters) for output in own] for group, own in grouped]
        if not self.sorts:
            return {"scores": unlisted(scores[0], self.single)}
        return unlisted(list(map(_ranked, self.groups, scores)), self.single)


def read_rankings(request: Request, kind: type[P]) -> Rankings[P]:
    inputs, given = spread(request, "sentences")
    parameters = kind.parse(given)
    single = not isinstance(inputs, list) or (is_pair(inputs) and not request.rows)
    values = {"inputs": inputs} if single else {f"inputs[{at}]": each for at, each in enumerate(inputs)}
    if any(isinstance(value, dict) for value in values.values()):
        return Rankings([_query_pairs(value, where, given, kind) for where, value in values.items()], single, True)
    if parameters.top_k is not None:
        raise BadInput("top_k needs inputs with a query and texts: the scores of pairs keep their order")
    return Rankings([Pairs([_pair(value, where) for where, value in values.items()], parameters)], single, False)


def _pair(value: Any, where: str) -> tuple[str, str]:
    if not is_pair(value):
        raise wrong_shape(where, value, "a pair of strings or an object with query and texts")
    return value[0], value[1]


def _query_pairs(value: Any, where: str, given: dict[str, Any], kind: type[P]) -> Pairs[P]:
    if not isinstance(value, dict) or not {"query", "texts"} <= value.keys():
        raise wrong_shape(where, value, "an object with query and texts")
    rest = dict(value)
    query, texts = string(rest.pop("query"), f"{where}.query"), strings(rest.pop("texts"), f"{where}.texts")
    return Pairs([(query, text) for text in texts], kind.parse({**given, **rest}))


def _ranked(group: Pairs[Any], scores: list[float]) -> list[dict[str, Any]]:
    parameters = group.parameters
    best_first = np.argsort(np.negative(scores), kind="stable")[: parameters.top_k].tolist()
    return [
        {"index": at, "score": scores[at]} | ({"text": group.pairs[at][1]} if parameters.return_documents else {})
        for at in best_first
    ]
