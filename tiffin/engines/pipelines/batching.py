"""Runs several calls to a model as one, and gives each the output that it would have had alone."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tiffin.engines.pipelines.intercept import ModelCall, intercept
from tiffin.engines.torch.network import is_half_precision
from tiffin.errors import BadInput
from tiffin.system.memory import is_out_of_memory

logger = logging.getLogger(__name__)

_MAX_IMAGE_SIZE = 2048  # An image counts as at most this many tokens, so that a few of the largest fit a batch.
_MAX_AREA = 2048 * 2048


@dataclass(frozen=True)
class Padding:
    """Says which of a model's inputs may differ in length within a batch, and how they are padded."""

    fillers: Mapping[str, int] = field(default_factory=dict)
    left: bool = False
    cropped: tuple[str, ...] = ()  # The second axis of these outputs grows with the padding.
    output_length: Callable[[int], int] = int


def text_padding(tokenizer: Any, cropped: tuple[str, ...] = (), left: bool = False) -> Padding:
    fillers = dict.fromkeys(("attention_mask", "token_type_ids", "mm_token_type_ids", "bbox"), 0)
    return Padding({"input_ids": tokenizer.pad_token_id or 0, **fillers}, left, cropped)


class _BatchKind(NamedTuple):
    """A kind of batch, which is checked once: the method that it calls, and whether it has padding."""

    method: str
    padded: bool


class Batching:
    """Batches a model's calls. The first batch of a kind is checked against lone calls; a failure limits batching."""

    def __init__(self, model: Any, padding: Padding | None = None) -> None:
        self.model = model
        self.methods = intercept(model)
        self.padding = padding or Padding()
        self.level = "any" if padding else "equal"
        self.positions = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
        self._input_positions = getattr(model.config, "max_encoder_position_embeddings", self.positions)
        self._proven: set[_BatchKind] = set()
        self._tolerance = 5e-2 if is_half_precision(model) else 1e-3

    def key(self, call: ModelCall) -> Hashable:
        """Returns a key that is equal for calls that may be batched together."""
        if self.level == "none":
            return object()
        pads = self.level == "any" and "attention_mask" in call.arguments and self._may_pad(call)
        forms = []
        for name, value in sorted(call.arguments.items()):
            if isinstance(value, torch.Tensor) and value.ndim:
                form: Hashable = (value.dtype, value.shape[2 if pads and name in self.padding.fillers else 1 :])
            else:
                form = repr(value) if _is_constant(value) else object()
            forms.append((name, form))
        return call.method, pads, tuple(forms)

    def size(self, call: ModelCall) -> int:
        """Estimates the call's cost in tokens."""
        pixels = sum(each.numel() for name, each in _tensors(call).items() if name.startswith("pixel_values")) // 3
        ids, sound, frames = (call.arguments.get(name) for name in ("input_ids", "input_values", "input_features"))
        counts = [each.numel() // unit for each, unit in ((ids, 1), (sound, 80), (frames, 256)) if each is not None]
        return max(16, max(min(pixels // 256, _MAX_IMAGE_SIZE), _area(call) // 512) + sum(counts))

    def fit(self, call: ModelCall) -> None:
        """Refuses a text that the model has no positions for, or an image that it has no memory for."""
        ids = call.arguments.get("input_ids")
        if ids is not None and not ids.shape[-1]:
            raise BadInput("the text is empty, and this model needs at least one token")
        if ids is not None and self._input_positions and ids.shape[-1] > self._input_positions:
            raise BadInput(f"the text has {ids.shape[-1]} tokens, and the model's limit is {self._input_positions}")
        if _area(call) > _MAX_AREA:
            raise BadInput(f"this model scales the image to more than {_MAX_AREA} pixels; send a less narrow one")

    def was_stopped(self, call: ModelCall, output: Any) -> bool:
        """Says whether a token limit ended an output of the call."""
        return False

    def run(self, calls: Sequence[ModelCall]) -> list[Any]:
        """Runs calls whose keys were equal, and returns each one's output."""
        with torch.no_grad():
            if len(calls) == 1:
                return self._run_batch(calls)
            groups = defaultdict(list)
            for call in calls:
                groups[self.key(call)].append(call)
            if len(groups) > 1:  # The batching level has fallen since the keys were made.
                outputs = {c: out for group in groups.values() for c, out in zip(group, self.run(group), strict=True)}
                return [outputs[call] for call in calls]
            kind = _BatchKind(calls[0].method, padded=len({self._length(call) for call in calls}) > 1)
            return self._run_batch(calls) if kind in self._proven else self._checked(calls, kind)

    def _checked(self, calls: Sequence[ModelCall], kind: _BatchKind) -> list[Any]:
        try:
            outputs = self._run_batch(calls)
        except Exception as error:
            if is_out_of_memory(error):  # The scheduler will halve the batch.
                raise
            logger.debug("A batch failed", exc_info=True)
            # This raises if a call is at fault, and not the batching.
            outputs = [self._run_batch([call])[0] for call in calls]
            self._limit_batching(kind)
            return outputs
        if self._is_random(calls[0]):
            return outputs
        most_padded = min(range(len(calls)), key=lambda at: self._length(calls[at]))
        if all(self._agree(outputs[at], self._run_batch([calls[at]])[0]) for at in {most_padded, len(calls) - 1}):
            self._proven.add(kind)
            return outputs
        self._limit_batching(kind)
        return self.run(calls)

    def _limit_batching(self, kind: _BatchKind) -> None:
        self.level = "equal" if kind.padded else "none"
        who = "only inputs of equal shape" if kind.padded else "no two inputs"
        logger.warning("This model's answers depend on its batch, so %s will be batched together", who)

    def _agree(self, one: Any, other: Any) -> bool:
        # Token ids must be equal, because a nearby id is another word.
        if isinstance(one, torch.Tensor) and not one.is_floating_point():
            return torch.equal(one, other)
        if isinstance(one, torch.Tensor):
            tolerance = self._tolerance
            return one.shape == other.shape and torch.allclose(one, other, tolerance, tolerance, equal_nan=True)
        if isinstance(one, Mapping):  # The outputs of a model's parts are not read, and keep their padding.
            return all(isinstance(each, Mapping) or self._agree(each, other[name]) for name, each in one.items())
        return all(map(self._agree, one, other)) if isinstance(one, list | tuple) else True

    def _run_batch(self, calls: Sequence[ModelCall]) -> list[Any]:
        if len(calls) == 1:
            return [self._unpadded(calls[0], self._invoke(calls[0]), 0)]
        width = max(map(self._length, calls))
        tensors = {name: torch.cat([self._padded(call, name, width) for call in calls]) for name in _tensors(calls[0])}
        output = self._invoke(ModelCall(calls[0].method, {**calls[0].arguments, **tensors}))
        parts = self._split(output, calls)
        return [self._unpadded(call, part, width - self._length(call)) for call, part in zip(calls, parts, strict=True)]

    def _length(self, call: ModelCall) -> int:
        return next((each.shape[1] for name, each in _tensors(call).items() if name in self.padding.fillers), 0)

    def _padded(self, call: ModelCall, name: str, width: int) -> torch.Tensor:
        tensor = call.arguments[name]
        if name not in self.padding.fillers or (missing := width - self._length(call)) == 0:
            return tensor
        filler = tensor.new_full((len(tensor), missing, *tensor.shape[2:]), self.padding.fillers[name])
        return torch.cat([filler, tensor] if self.padding.left else [tensor, filler], dim=1)

    # Subclasses override the methods below.

    def _may_pad(self, call: ModelCall) -> bool:
        return True

    def _is_random(self, call: ModelCall) -> bool:
        return False

    def _invoke(self, call: ModelCall) -> Any:
        return self.methods[call.method](**call.arguments)

    def _split(self, output: Any, calls: Sequence[ModelCall]) -> list[Any]:
        return _split_rows(output, [_rows(call) for call in calls])

    def _unpadded(self, call: ModelCall, output: Any, padded_by: int) -> Any:
        """Takes the padding out of a call's rows."""
        if padded_by:
            for name in self.padding.cropped:
                output[name] = output[name][:, : int(self.padding.output_length(self._length(call)))]
        return output


class DualBatching(Batching):
    """Batches CLIP and similar models, which score every image or sound of a batch against every text of it."""

    def _split(self, output: Any, calls: Sequence[ModelCall]) -> list[Any]:
        name = "logits_per_image" if "logits_per_image" in output else "logits_per_audio"
        blocks = output[name].split([_rows(call) for call in calls], dim=1)
        return [type(output)(**{name: block[row : row + 1]}) for row, block in enumerate(blocks)]


def _split_rows(output: Any, rows: list[int]) -> list[Any]:
    if isinstance(output, torch.Tensor) and output.ndim and len(output) % sum(rows) == 0:
        return list(output.split([count * len(output) // sum(rows) for count in rows]))
    if isinstance(output, Mapping) and output:
        members = zip(*(_split_rows(member, rows) for member in output.values()), strict=True)
        rebuild: Any = type(output)
        return [rebuild(**dict(zip(output, own, strict=True))) for own in members]
    if isinstance(output, list | tuple) and output:
        return [type(output)(own) for own in zip(*(_split_rows(member, rows) for member in output), strict=True)]
    return [output] * len(rows)


def _tensors(call: ModelCall) -> dict[str, torch.Tensor]:
    return {name: each for name, each in call.arguments.items() if isinstance(each, torch.Tensor) and each.ndim}


def _area(call: ModelCall) -> int:
    """Returns the pixels of one image or tile, as the processor has scaled it."""
    pixels = call.arguments.get("pixel_values")
    return pixels.shape[-2] * pixels.shape[-1] if isinstance(pixels, torch.Tensor) and pixels.ndim == 4 else 0


def _rows(call: ModelCall) -> int:
    tensors = _tensors(call)
    return len(tensors["input_ids"] if "input_ids" in tensors else next(iter(tensors.values())))


def _is_constant(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_constant, value))
    # transformers 4's pipelines pass the model's settings along.
    return isinstance(value, str | int | float | None) or type(value).__name__ == "GenerationConfig"
