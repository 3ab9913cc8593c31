"""Serves zero-shot-classification. Each label makes a pair with the text, and each pair is an item."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tiffin.engines.encoder import Floats
from tiffin.engines.model import ModelSource, Recipe
from tiffin.engines.tokenization.tokens import TokenOptions
from tiffin.errors import TooLarge
from tiffin.messages import MAX_INPUTS, Request
from tiffin.runner.handler import Item

from ._inputs import Given, each_input, in_groups, string, unlisted
from ._parameters import HypothesisParameters
from ._text import EncoderHandler, softmax


class ZeroShotParameters(HypothesisParameters):
    synonyms: ClassVar = {**HypothesisParameters.synonyms, "multi_class": "multi_label"}

    multi_label: bool = False
    truncation: bool = True


class ZeroShotState(NamedTuple):
    given: list[Given[ZeroShotParameters]]
    single: bool
    compat: bool


class ZeroShotClassification(EncoderHandler[ZeroShotState]):
    tasks: ClassVar = {"zero-shot-classification": "My card was charged twice."}
    example_parameters: ClassVar = {"candidate_labels": ["billing", "shipping"]}
    parameters = ZeroShotParameters
    recipe = Recipe("transformers", "AutoModelForSequenceClassification")

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        labels = enumerate(self.facts.labels)
        self._entailment = next((at for at, label in labels if label.lower().startswith("entail")), -1)

    def prepare(self, request: Request) -> tuple[Iterable[Item], ZeroShotState]:
        given, single = each_input(request, ["text", "sequences"], ZeroShotParameters)
        if (pairs := sum(len(each.parameters.candidate_labels) for each in given)) > MAX_INPUTS:
            raise TooLarge(f"a request may make {MAX_INPUTS} pairs of a text and a label, and this makes {pairs}")
        for value, where, _ in given:
            string(value, where)
        return self._items(given), ZeroShotState(given, single, request.compat)

    def _items(self, given: list[Given[ZeroShotParameters]]) -> Iterator[Item]:
        for at, (text, _, parameters) in enumerate(given):
            template = parameters.hypothesis_template or "This example is {}."
            options = TokenOptions("only_first" if parameters.truncation else "do_not_truncate")
            for position, label in enumerate(parameters.candidate_labels):
                (item,) = self.items([(text, template.format(label))], options, at)
                item.truncated &= position == 0  # A truncated text counts once, not once for each label.
                yield item

    def finish(self, state: ZeroShotState, outputs: list[Floats]) -> Any:
        groups = in_groups(outputs, (len(each.parameters.candidate_labels) for each in state.given))
        results: list[Any] = []
        for (text, _, parameters), logits in zip(state.given, groups, strict=True):
            labels = parameters.candidate_labels
            scores = self._scores(np.stack(logits), parameters.multi_label)
            ranked = [(labels[at], float(scores[at])) for at in scores.argsort()[::-1]]
            if state.compat and state.single:
                return [{"label": label, "score": score} for label, score in ranked]
            results.append({"sequence": text, "labels": [x for x, _ in ranked], "scores": [x for _, x in ranked]})
        return unlisted(results, state.single)

    def _scores(self, logits: Floats, independent: bool) -> Floats:
        if independent or len(logits) == 1:
            contradiction = -1 if self._entailment == 0 else 0
            return softmax(logits[:, [contradiction, self._entailment]])[:, 1]
        return softmax(logits[:, self._entailment])
