"""Serves fill-mask. Each mask is an item, for which the model scores the vocabulary at that position alone."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from tiffin.engines.encoder import Floats
from tiffin.engines.model import ModelSource, Recipe
from tiffin.errors import BadInput, StartupError
from tiffin.messages import Request
from tiffin.runner.handler import Item

from ._inputs import Given, each_input, in_groups, string, unlisted
from ._parameters import TokenizerParameters
from ._text import Reduced, softmax
from ._windows import WindowHandler

_MARKED = 2  # This value in the attention mask marks the position to score.


class MaskParameters(TokenizerParameters):
    groups = ("tokenizer_kwargs",)

    top_k: int = Field(5, ge=1, le=1000)
    targets: str | list[str] | None = Field(None, max_length=10_000)


class MaskState(NamedTuple):
    mask_counts: list[int]
    rows: bool


class FillMask(WindowHandler[MaskState]):
    tasks: ClassVar = {"fill-mask": "She poured a cup of [MASK]."}
    parameters = MaskParameters
    recipe = Recipe("transformers", "AutoModelForMaskedLM")

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        if self.tokenizer.mask_token_id is None:
            raise StartupError(f"{source.settings.model_name} has no mask token; check HF_TASK")
        self._vocabulary = self.tokenizer.get_vocab()

    def example(self, task: str) -> Any:
        return self.tasks[task].replace("[MASK]", self.tokenizer.mask_token)

    def prepare(self, request: Request) -> tuple[Iterable[Item], MaskState]:
        given, _ = each_input(request, ["text"], MaskParameters)
        state = MaskState([], request.rows)
        return self._items(given, state), state

    def _items(self, given: list[Given[MaskParameters]], state: MaskState) -> Iterator[Item]:
        mask = self.tokenizer.mask_token
        for value, where, parameters in given:
            options = parameters.cutting_only_if(self.source.settings.tiffin_auto_truncate).token_options()
            (item,) = self.items([string(value, where)], options, len(state.mask_counts))
            tokens = item.data
            places = [at for at, token in enumerate(tokens.ids) if token == self.tokenizer.mask_token_id]
            if not places:
                within = f" in its first {len(tokens.ids)} tokens" if item.truncated else ""
                raise BadInput(f"{where} has no {mask}{within}")
            state.mask_counts.append(len(places))
            targets = self._target_ids(parameters.targets)
            for place in places:
                marked = replace(tokens, mask=[_MARKED if at == place else 1 for at in range(len(tokens.ids))])
                fill = partial(self._fillings, tokens.ids, place, len(places) == 1, targets, parameters.top_k)
                yield self.item(Reduced(marked, fill), item.truncated and place == places[0])

    def _target_ids(self, targets: str | list[str] | None) -> list[int] | None:
        if targets is None:
            return None
        ids: set[int] = set()
        for target in [targets] if isinstance(targets, str) else targets:
            # A target of several tokens counts as its first token.
            known = self._vocabulary.get(target)
            ids.update(self.tokenizer.encode(target[:1000], add_special_tokens=False)[:1] if known is None else [known])
        if not ids:
            raise BadInput("targets must hold at least one word")
        return sorted(ids)

    def _fillings(
        self, ids: list[int], place: int, lone: bool, targets: list[int] | None, top_k: int, logits: Floats
    ) -> list[dict[str, Any]]:
        candidates = np.arange(len(logits)) if targets is None else np.array(targets)
        scores = softmax(logits)[candidates]
        best = np.argpartition(-scores, min(top_k, len(scores)) - 1)[:top_k]
        fillings = []
        for at in best[np.argsort(-scores[best], kind="stable")]:
            token = int(candidates[at])
            filled = [each for each in (*ids[:place], token, *ids[place + 1 :]) if each != self.tokenizer.pad_token_id]
            word, sequence = self.tokenizer.decode([token]), self.tokenizer.decode(filled, skip_special_tokens=lone)
            fillings.append({"score": float(scores[at]), "token": token, "token_str": word, "sequence": sequence})
        return fillings

    def finish(self, state: MaskState, outputs: list[Any]) -> Any:
        results = [unlisted(group, len(group) == 1) for group in in_groups(outputs, state.mask_counts)]
        return results[0] if len(results) == 1 and not state.rows else results
