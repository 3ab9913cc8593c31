"""Serves token-classification. A long text is read whole, in overlapping windows."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, ClassVar, NamedTuple

from pydantic import Field

from tiffin.config.variables import Aggregation
from tiffin.engines.encoder import Floats
from tiffin.engines.model import ModelSource, Recipe
from tiffin.errors import BadInput
from tiffin.messages import Request
from tiffin.runner.handler import Item

from ._inputs import Given, each_input, in_groups, string, strings, unlisted
from ._parameters import Parameters
from ._tagging import Entity, Tagger, without_overlaps
from ._text import Reduced, softmax
from ._windows import TokenWindow, WindowHandler, read_tokens, windows

_DEFAULT_STRIDE = 128


class EntityParameters(Parameters):
    aggregation_strategy: Aggregation | None = None
    ignore_labels: list[str] = Field(default_factory=lambda: ["O"])
    stride: int | None = Field(None, ge=0)
    is_split_into_words: bool = False
    # These two are the names that transformers 4 also took.
    grouped_entities: bool | None = None
    ignore_subwords: bool = False

    def strategy(self, default: Aggregation) -> Aggregation:
        if self.aggregation_strategy or self.grouped_entities is None:
            return self.aggregation_strategy or default
        return ("first" if self.ignore_subwords else "simple") if self.grouped_entities else "none"


class EntityState(NamedTuple):
    single: bool
    window_counts: list[int]  # Each text's count grows as its windows are made.


class TokenClassification(WindowHandler[EntityState]):
    tasks: ClassVar = {"token-classification": "Maria Jensen joined Siemens in Munich."}
    aliases: ClassVar = {"ner": "token-classification"}
    example_parameters: ClassVar = {"aggregation_strategy": "simple"}
    parameters = EntityParameters
    recipe = Recipe("transformers", "AutoModelForTokenClassification")

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        self._tagger = Tagger(self.tokenizer, self.facts.labels)
        self._room = self.layout.default_limit - len(self.layout.single) + 1

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "labels": self.facts.labels}

    def prepare(self, request: Request) -> tuple[Iterable[Item], EntityState]:
        if request.parameters.get("is_split_into_words") is True and isinstance(request.inputs, list):
            nested = bool(request.inputs) and isinstance(request.inputs[0], list)
            texts = [" ".join(strings(words, "inputs")) for words in (request.inputs if nested else [request.inputs])]
            request.inputs = texts
        given, single = each_input(request, ["text"], EntityParameters)
        default = self.source.settings.default_aggregation_strategy if request.compat else "none"
        for value, where, parameters in given:
            string(value, where)
            if (parameters.stride or 0) > self._room * 7 // 8:
                raise BadInput(f"stride may be at most {self._room * 7 // 8}, since a window has {self._room} tokens")
            if not self.tokenizer.is_fast and parameters.strategy(default) not in ("none", "simple"):
                raise BadInput("this model's tokenizer knows no words: aggregation_strategy may be none or simple")
        state = EntityState(single, [0] * len(given))
        return self._items(given, default, state), state

    def _items(self, given: list[Given[EntityParameters]], default: Aggregation, state: EntityState) -> Iterator[Item]:
        for at, (text, _, parameters) in enumerate(given):
            stride = min(_DEFAULT_STRIDE, self._room // 4) if parameters.stride is None else parameters.stride
            for window in windows(read_tokens(self.tokenizer, text), self._room, stride):
                tokens, (start,) = self.framed([token.id for token in window.tokens])
                state.window_counts[at] += 1
                read = partial(
                    self._entities, text, window, start, parameters.strategy(default), parameters.ignore_labels
                )
                yield self.item(Reduced(tokens, read))

    def _entities(
        self, text: str, window: TokenWindow, start: int, strategy: Aggregation, ignored: list[str], logits: Floats
    ) -> list[Entity]:
        scores = softmax(logits[start : start + len(window.tokens)])
        found = self._tagger.entities(text, window.tokens, scores, strategy, start + window.first)
        return [entity for entity in found if entity.get("entity", entity.get("entity_group")) not in ignored]

    def finish(self, state: EntityState, outputs: list[list[Entity]]) -> Any:
        return unlisted(list(map(self._joined, in_groups(outputs, state.window_counts))), state.single)

    def _joined(self, found: list[list[Entity]]) -> list[Entity]:
        entities = [entity for window in found for entity in window]
        if len(found) < 2 or not entities:
            return entities
        if "index" not in entities[0]:
            return without_overlaps(entities)
        surest = {entity["index"]: entity for entity in sorted(entities, key=lambda entity: entity["score"])}
        return [surest[index] for index in sorted(surest)]
