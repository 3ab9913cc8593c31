"""Serves sentence-ranking, which gives a cross-encoder's scores for pairs, or for a query's texts."""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field

from tiffin.engines.encoder import Floats, sigmoid
from tiffin.engines.model import Recipe
from tiffin.errors import BadInput
from tiffin.messages import Request
from tiffin.runner.handler import Item

from ._inputs import in_groups, is_pair, spread, string, strings, unlisted, wrong_shape
from ._parameters import PromptParameters
from ._text import EncoderHandler, softmax


class RankingParameters(PromptParameters):
    synonyms: ClassVar = {**PromptParameters.synonyms, "top_n": "top_k", "return_text": "return_documents"}

    top_k: int | None = Field(None, ge=0)
    return_documents: bool = False
    activation_fn: Literal["default", "sigmoid", "identity"] = "default"
    raw_scores: bool = False
    apply_softmax: bool = False


class Ranking(NamedTuple):
    query: str
    texts: list[str]
    parameters: RankingParameters


class RankingState(NamedTuple):
    parameters: RankingParameters
    single: bool
    rankings: list[Ranking]  # This is empty when the inputs are pairs.


class SentenceRanking(EncoderHandler[RankingState]):
    tasks: ClassVar = {
        "sentence-ranking": {"query": "What do pandas eat?", "texts": ["The zoo opened in 1932.", "Pandas eat bamboo."]}
    }
    aliases: ClassVar = {"text-ranking": "sentence-ranking"}
    parameters = RankingParameters
    recipe = Recipe("sentence_transformers", "CrossEncoder")

    def prepare(self, request: Request) -> tuple[Iterable[Item], RankingState]:
        inputs, given = spread(request, "sentences")
        cuts = request.cuts_long_input or self.source.settings.tiffin_auto_truncate
        parameters = RankingParameters.parse(given).cutting_only_if(cuts)
        single = not isinstance(inputs, list) or (is_pair(inputs) and not request.rows)
        values = {"inputs": inputs} if single else {f"inputs[{at}]": each for at, each in enumerate(inputs)}
        if not any(isinstance(value, dict) for value in values.values()):
            if parameters.top_k is not None:
                raise BadInput("top_k needs inputs with a query and texts: the scores of pairs keep their order")
            pairs = (_pair(value, where) for where, value in values.items())
            items = self.items(list(pairs), parameters.prompted_options(self.facts))
            return items, RankingState(parameters, single, [])

        if len(self.facts.labels) != 1:
            raise BadInput(
                f"this model gives {len(self.facts.labels)} scores for a pair, so it cannot rank; send pairs"
            )
        rankings = [_ranking(value, where, given) for where, value in values.items()]
        items = (
            item
            for query, texts, own in rankings
            for item in self.items(((query, text) for text in texts), own.prompted_options(self.facts))
        )
        return items, RankingState(parameters, single, rankings)

    def finish(self, state: RankingState, outputs: list[Floats]) -> Any:
        if not state.rankings:
            scores = [_score(output, state.parameters) for output in outputs]
            return {"scores": scores[0] if state.single else scores}
        groups = in_groups(outputs, (len(ranking.texts) for ranking in state.rankings))
        return unlisted(list(map(_ranked, state.rankings, groups)), state.single)


def _pair(value: Any, where: str) -> tuple[str, str]:
    if not is_pair(value):
        raise wrong_shape(where, value, "a pair of strings or an object with query and texts")
    return value[0], value[1]


def _ranking(value: Any, where: str, given: dict[str, Any]) -> Ranking:
    if not isinstance(value, dict) or not {"query", "texts"} <= value.keys():
        raise wrong_shape(where, value, "an object with query and texts")
    rest = dict(value)
    query, texts = string(rest.pop("query"), f"{where}.query"), strings(rest.pop("texts"), f"{where}.texts")
    return Ranking(query, texts, RankingParameters.parse({**given, **rest}))


def _score(output: Floats, parameters: RankingParameters) -> Any:
    scores, logits = output
    if parameters.raw_scores or parameters.activation_fn == "identity":
        scores = logits
    elif parameters.activation_fn == "sigmoid":
        scores = sigmoid(logits)
    if len(scores) == 1:
        return float(scores[0])
    return (softmax(scores) if parameters.apply_softmax else scores).tolist()


def _ranked(ranking: Ranking, outputs: Iterable[Floats]) -> list[dict[str, Any]]:
    parameters = ranking.parameters
    scores = [_score(output, parameters) for output in outputs]
    best_first = np.argsort(np.negative(scores), kind="stable")[: parameters.top_k].tolist()
    return [
        {"index": at, "score": scores[at]} | ({"text": ranking.texts[at]} if parameters.return_documents else {})
        for at in best_first
    ]
