"""What the handlers of text encoders share."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from tiffin.engines.choice import open_encoder
from tiffin.engines.encoder import Floats
from tiffin.engines.model import ModelSource, Recipe
from tiffin.engines.tokens import Text, TokenOptions
from tiffin.errors import BadInput, quoted
from tiffin.messages import Request
from tiffin.runner.handler import Handler, Item, State
from tiffin.runner.plan import CPU_COSTS, GPU_COSTS


class EncoderHandler(Handler[State]):
    recipe: ClassVar[Recipe]

    def __init__(self, source: ModelSource) -> None:
        self.encoder, self._engine_reason = open_encoder(source, self.recipe)
        self.facts = self.encoder.facts
        self.costs = CPU_COSTS if source.device == "cpu" else GPU_COSTS

    def describe(self) -> dict[str, Any]:
        return {
            "engine": self.encoder.engine,
            "engine_reason": self._engine_reason,
            "max_input_length": self.facts.max_tokens,
            "batch_sharing": self.facts.sharing,
        }

    def compute(self, items: Sequence[Item]) -> list[Floats]:
        return self.encoder.run([item.data for item in items])

    def items(self, texts: Iterable[Text], options: TokenOptions) -> Iterator[Item]:
        for index, text in enumerate(texts):
            try:
                yield Item(*self.encoder.encode(text, options))
            except BadInput as error:
                raise BadInput(f"input {index}: {error}") from None


def spread(request: Request, key: str) -> tuple[Any, dict[str, Any]]:
    """The inputs and parameters. The toolkit spreads an object as keyword arguments, of which `key` is the input."""
    if isinstance(request.inputs, dict) and key in request.inputs:
        rest = dict(request.inputs)
        return rest.pop(key), {**request.parameters, **rest}
    return request.inputs, request.parameters


def wrong_shape(where: str, value: Any, expected: str) -> BadInput:
    """Describes the value without echoing it."""
    if isinstance(value, dict):
        found = f"an object with the keys {', '.join(map(quoted, list(value)[:4]))}" if value else "an empty object"
    elif isinstance(value, list):
        found = f"a list of {len(value)}"
    else:
        found = {str: "a string", bool: "a boolean", type(None): "null"}.get(type(value), "a number")
    return BadInput(f"{where} must be {expected}, but is {found}")


def string(value: Any, where: str) -> str:
    if not isinstance(value, str):
        raise wrong_shape(where, value, "a string")
    return value


def strings(values: Any, where: str, expected: str = "a list of strings") -> list[str]:
    if not isinstance(values, list):
        raise wrong_shape(where, values, expected)
    return [string(value, f"{where}[{index}]") for index, value in enumerate(values)]


def is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(part, str) for part in value)


def softmax(logits: Floats) -> Floats:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def sigmoid(logits: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -logits))  # does not overflow
