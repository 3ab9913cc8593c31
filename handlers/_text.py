"""What the handlers of text encoders share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tiffin.engines.choice import open_encoder
from tiffin.engines.encoder import Floats
from tiffin.engines.model import ModelSource, Recipe
from tiffin.engines.parts import load_part
from tiffin.engines.tokens import Text, TokenOptions
from tiffin.errors import BadInput
from tiffin.runner.handler import Handler, Item, State
from tiffin.runner.plan import CPU_COSTS, GPU_COSTS, PACKED_COSTS

from ._parameters import PromptParameters


class _TokenizeParameters(PromptParameters):
    add_special_tokens: bool = True


class Reduced(NamedTuple):
    """An item whose output is cut down to its answer at once, so that a long request holds little."""

    data: Any
    reduce: Callable[[Floats], Any]


class EncoderHandler(Handler[State]):
    recipe: ClassVar[Recipe]

    def __init__(self, source: ModelSource) -> None:
        self.encoder, self._engine_reason = open_encoder(source, self.recipe)
        self.facts = self.encoder.facts
        self.source = source
        self.costs = CPU_COSTS if source.device == "cpu" else GPU_COSTS
        if self.encoder.engine == "numba":
            self.costs = PACKED_COSTS

    def describe(self) -> dict[str, Any]:
        return {
            "engine": self.encoder.engine,
            "engine_reason": self._engine_reason,
            "max_input_length": self.facts.max_tokens,
            "batch_sharing": self.facts.sharing,
        }

    @cached_property
    def library_tokenizer(self) -> Any:
        """Loaded on first use, because it brings transformers with it."""
        return load_part(self.source, "tokenizer")

    def compute(self, items: Sequence[Item]) -> list[Any]:
        given = [item.data for item in items]
        outputs = self.encoder.run([data.data if isinstance(data, Reduced) else data for data in given])
        return [
            data.reduce(output) if isinstance(data, Reduced) else output
            for data, output in zip(given, outputs, strict=True)
        ]

    def tokenize(self, text: str, parameters: dict[str, Any]) -> list[dict[str, Any]]:
        asked = _TokenizeParameters.parse(parameters)
        tokenizer = self.library_tokenizer
        if not tokenizer.is_fast:
            return super().tokenize(text, parameters)
        text = asked.prompted_options(self.facts).prompt + text
        encoded = tokenizer(text, add_special_tokens=asked.add_special_tokens, verbose=False).encodings[0]
        # TEI counts bytes.
        places = np.cumsum([0, *(len(character.encode()) for character in text)]).tolist()
        return [
            {"id": token_id, "text": token, "special": True, "start": None, "stop": None}
            if special
            else {
                "id": token_id,
                "text": text[start:end],
                "special": False,
                "start": places[start],
                "stop": places[end],
            }
            for token_id, token, special, (start, end) in zip(
                encoded.ids, encoded.tokens, encoded.special_tokens_mask, encoded.offsets, strict=True
            )
        ]

    def items(self, texts: Iterable[Text], options: TokenOptions, first: int = 0) -> Iterator[Item]:
        for index, text in enumerate(texts, first):
            try:
                yield Item(*self.encoder.encode(text, options))
            except BadInput as error:
                raise BadInput(f"input {index}: {error}") from None


def softmax(logits: Floats) -> Floats:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)
