"""Serves text-classification, in the shapes of transformers' pipeline."""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field

from tiffin.engines.encoder import Floats
from tiffin.engines.model import Recipe
from tiffin.engines.tokenization.tokens import Text
from tiffin.messages import Request
from tiffin.runner.handler import Item

from ._inputs import is_pair, spread, string, wrong_shape
from ._parameters import TokenizerParameters
from ._text import EncoderHandler, class_scores


class ClassificationParameters(TokenizerParameters):
    nullable = frozenset({"top_k"})

    top_k: int | None = Field(None, ge=0)
    function_to_apply: Literal["default", "sigmoid", "softmax", "none"] = "default"
    return_all_scores: bool = False
    text_pair: str | None = None


class ClassificationState(NamedTuple):
    parameters: ClassificationParameters
    given_as: type
    compat: bool


class TextClassification(EncoderHandler[ClassificationState]):
    tasks: ClassVar = {"text-classification": "I love this product"}
    aliases: ClassVar = {"sentiment-analysis": "text-classification"}
    parameters = ClassificationParameters
    recipe = Recipe("transformers", "AutoModelForSequenceClassification")

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "labels": self.facts.labels}

    def prepare(self, request: Request) -> tuple[Iterable[Item], ClassificationState]:
        inputs, given = spread(request, "inputs")
        if request.compat and not isinstance(inputs, list):
            given = {"top_k": self.source.settings.default_top_k, **given}
        parameters = ClassificationParameters.parse(given)
        if isinstance(inputs, list):
            texts = [_text(each, f"inputs[{index}]", parameters) for index, each in enumerate(inputs)]
        else:
            texts = [_text(inputs, "inputs", parameters)]
        # Padding that a caller asks for cannot change a score, so it is not computed.
        options = parameters.cutting_only_if(self.source.settings.tiffin_auto_truncate).token_options()
        return self.items(texts, options), ClassificationState(parameters, type(inputs), request.compat)

    def finish(self, state: ClassificationState, outputs: list[Floats]) -> Any:
        parameters = state.parameters
        ranked = "top_k" in parameters.model_fields_set
        results: list[Any] = []
        for logits in outputs:
            scores = class_scores(logits, parameters.function_to_apply, self.facts.problem_type)
            best_first = np.argsort(-scores, kind="stable")
            if ranked:
                results.append([self._labelled(scores, index) for index in best_first[: parameters.top_k]])
            elif parameters.return_all_scores:
                results.append([self._labelled(scores, index) for index in range(len(scores))])
            else:
                results.append(self._labelled(scores, best_first[0]))
        if state.compat:
            return results if ranked or parameters.return_all_scores else [results]
        return results if state.given_as is list or (state.given_as is str and not ranked) else results[0]

    def _labelled(self, scores: Floats, index: int) -> dict[str, Any]:
        return {"label": self.facts.labels[index], "score": float(scores[index])}


def _text(value: Any, where: str, parameters: ClassificationParameters) -> Text:
    second = parameters.text_pair
    if isinstance(value, list) and len(value) == 1 and is_pair(value[0]):  # This is the pipeline's old form of a pair.
        first, second = value[0]
    elif isinstance(value, dict) and "text" in value and value.keys() <= {"text", "text_pair"}:
        first = string(value["text"], f"{where}.text")
        if value.get("text_pair") is not None:
            second = string(value["text_pair"], f"{where}.text_pair")
    elif isinstance(value, str):
        first = value
    else:
        raise wrong_shape(where, value, "a string or an object with text and text_pair")
    return (first, second) if second else first  # As in the tokenizer, an empty second text makes no pair.
