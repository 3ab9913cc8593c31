"""The base of handlers that run a text encoder."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, cast

import numpy as np

from tiffin.engines.choice import open_encoder
from tiffin.engines.encoder import Encoder, Floats, TokenEncoder, sigmoid
from tiffin.engines.model import ModelSource, Recipe
from tiffin.engines.routes import RoutedEncoder
from tiffin.engines.tokenization.parts import load_part
from tiffin.engines.tokenization.tokens import Text, TokenOptions
from tiffin.errors import BadInput
from tiffin.runner.handler import Handler, Item, State
from tiffin.runner.plan import CPU_COSTS, GPU_COSTS, PACKED_COSTS, PACKED_GPU_COSTS

from ._parameters import RoleParameters
from ._tokens import listed_tokens

if TYPE_CHECKING:
    from tiffin.engines.cuda.text_model import TritonEncoder


class _TokenizeParameters(RoleParameters):
    add_special_tokens: bool = True


class Reduced(NamedTuple):
    """An item's data, with a function that reduces its output at once, so that a long request holds little memory."""

    data: Any
    reduce: Callable[[Floats], Any]


class EncoderHandler(Handler[State]):
    recipe: ClassVar[Recipe]

    def __init__(self, source: ModelSource) -> None:
        self.encoder, self._engine_reason = self.open(source)
        self.facts = self.encoder.facts
        self.source = source
        self.costs = CPU_COSTS if source.device == "cpu" else GPU_COSTS
        if self.encoder.engine == "numba":
            self.costs = PACKED_COSTS
        if self.encoder.engine == "triton":
            self.costs = PACKED_GPU_COSTS
        self._on_device = cast("TritonEncoder", self.encoder) if hasattr(self.encoder, "launch") else None
        # Launching would bypass a subclass's own `compute`.
        if self._on_device and type(self).compute is EncoderHandler.compute:
            self.launch = self._launch

    def open(self, source: ModelSource) -> tuple[Encoder, str | None]:
        """Returns the encoder, and the reason if a faster engine does not serve."""
        return open_encoder(source, self.recipe)

    def describe(self) -> dict[str, Any]:
        return {
            "engine": self.encoder.engine,
            "engine_reason": self._engine_reason,
            "max_input_length": self.facts.max_tokens,
            "batch_sharing": self.facts.batching,
            **({"precision": self._on_device.network.precision} if self._on_device else {}),
        }

    @cached_property
    def library_tokenizer(self) -> Any:
        """Loads the library's tokenizer on first use, because that imports transformers."""
        return load_part(self.source, "tokenizer", self.facts.tokenizer_class)

    def compute(self, items: Sequence[Item]) -> list[Any]:
        return _reduced(items, self.encoder.run(_unwrapped(items)))

    def _launch(self, items: Sequence[Item]) -> Callable[[], list[Any]]:
        assert self._on_device
        wait = self._on_device.launch(_unwrapped(items))
        return lambda: _reduced(items, wait())

    def tokenize(self, text: str, parameters: dict[str, Any]) -> list[dict[str, Any]]:
        parsed = _TokenizeParameters.parse(parameters)
        options = parsed.role_options(self.facts)
        text = options.prompt + text
        encoder = self.encoder.of(options.role) if isinstance(self.encoder, RoutedEncoder) else self.encoder
        # The Rust tokenizer comes first, because it needs no torch.
        if isinstance(encoder, TokenEncoder) and (rust := encoder.tokenizer.rust):
            encoded = rust.encoding(text, parsed.add_special_tokens)
        elif self.library_tokenizer.is_fast:
            batch = self.library_tokenizer(text, add_special_tokens=parsed.add_special_tokens, verbose=False)
            encoded = batch.encodings[0]
        else:
            return super().tokenize(text, parameters)
        return listed_tokens(text, encoded)

    def items(
        self, texts: Iterable[Text], options: TokenOptions, first: int = 0, name: str = "input"
    ) -> Iterator[Item]:
        one_by_one = (self.encoder.encode(text, options) for text in texts)
        index = first
        try:
            for encoded in self._on_device.encode_all(texts, options) if self._on_device else one_by_one:
                yield Item(*encoded)
                index += 1
        except BadInput as error:
            raise BadInput(f"{name} {index}: {error}") from None


def reducing(items: Iterable[Item], reduce: Callable[[Floats], Any]) -> Iterator[Item]:
    return (Item(Reduced(each.data, reduce), each.size, each.key, each.truncated) for each in items)


def _unwrapped(items: Sequence[Item]) -> list[Any]:
    return [item.data.data if isinstance(item.data, Reduced) else item.data for item in items]


def _reduced(items: Sequence[Item], outputs: list[Floats]) -> list[Any]:
    pairs = zip(items, outputs, strict=True)
    return [item.data.reduce(output) if isinstance(item.data, Reduced) else output for item, output in pairs]


def softmax(logits: Floats) -> Floats:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def class_scores(logits: Floats, function: str, problem_type: str | None) -> Floats:
    """Turns a classifier's logits into scores, as transformers' pipelines do for `function_to_apply`."""
    if function == "none" or (function == "default" and problem_type == "regression"):
        return logits
    independent = problem_type == "multi_label_classification" or len(logits) == 1
    return sigmoid(logits) if function == "sigmoid" or (function == "default" and independent) else softmax(logits)
