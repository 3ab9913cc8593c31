"""Serves sentence-ranking, which gives a cross-encoder's scores for pairs, or for a query's texts."""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from tiffin.engines.encoder import Floats, sigmoid
from tiffin.engines.model import Recipe
from tiffin.errors import BadInput
from tiffin.messages import Request
from tiffin.runner.handler import Item

from ._parameters import PromptParameters
from ._rankings import EXAMPLE, Rankings, RankParameters, read_rankings
from ._shortening import shortened_items
from ._text import EncoderHandler, softmax


class RankingParameters(RankParameters, PromptParameters):
    synonyms: ClassVar = {**RankParameters.synonyms, "instruction": "prompt"}

    activation_fn: Literal["default", "sigmoid", "identity"] = "default"
    apply_softmax: bool = False


class SentenceRanking(EncoderHandler[Rankings[RankingParameters]]):
    tasks: ClassVar = {"sentence-ranking": EXAMPLE}
    aliases: ClassVar = {"text-ranking": "sentence-ranking"}
    parameters = RankingParameters
    recipe = Recipe("sentence_transformers", "CrossEncoder")

    def prepare(self, request: Request) -> tuple[Iterable[Item], Rankings[RankingParameters]]:
        rankings = read_rankings(request, RankingParameters)
        if rankings.sorts and len(self.facts.labels) != 1:
            raise BadInput(
                f"this model gives {len(self.facts.labels)} scores for a pair, so it cannot rank; send pairs"
            )
        cuts = request.cuts_long_input or self.source.settings.tiffin_auto_truncate
        items = (
            item
            for pairs, own in rankings.groups
            for item in shortened_items(
                self,
                pairs,
                (own.max_tokens_per_query, own.max_tokens_per_doc),
                own.cutting_only_if(cuts).prompted_options(self.facts),
            )
        )
        return items, rankings

    def finish(self, state: Rankings[RankingParameters], outputs: list[Floats]) -> Any:
        return state.answer(outputs, _score)


def _score(output: Floats, parameters: RankingParameters) -> Any:
    scores, logits = output
    if parameters.raw_scores or parameters.activation_fn == "identity":
        scores = logits
    elif parameters.activation_fn == "sigmoid":
        scores = sigmoid(logits)
    if len(scores) == 1:
        return float(scores[0])
    return (softmax(scores) if parameters.apply_softmax else scores).tolist()
