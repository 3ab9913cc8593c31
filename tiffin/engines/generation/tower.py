"""Turns images into rows for the decoder, a little at a time, so that other sequences go on between the turns."""

import time
from collections import OrderedDict
from typing import Any, ClassVar

import torch

from tiffin.engines.generation.batcher import Announce, PromptImage, Sample, Sequence
from tiffin.engines.lost_device import exit_if_device_is_lost
from tiffin.engines.pausing import Pausable, pause
from tiffin.engines.torch.text_part import text_part

_TURN_SECONDS = 0.1
_MAX_KEPT_BYTES = 128 << 20

_Key = tuple[str, bytes]


class _TowerPass(Pausable):
    """One image's way through the tower, which pauses between two layers once its turn is over."""

    key: _Key
    deadline: ClassVar[float] = 0  # Only one pass runs at a time.


class ImageTower:
    def __init__(self, model: Any) -> None:
        self._model = model
        # A cached prefix ends with a whole block, so it often lacks the last few tokens of an image.
        self._kept: OrderedDict[_Key, torch.Tensor] = OrderedDict()
        self._pass: _TowerPass | None = None
        self._passes = 0
        text = set(text_part(model).modules())
        for stack in model.modules():
            for layer in stack if isinstance(stack, torch.nn.ModuleList) and stack not in text else ():
                layer.register_forward_pre_hook(_pause_if_late)

    def run(self, awaited: list[tuple[Sequence, PromptImage]], announce: Announce) -> list[Sample]:
        """Takes a turn, and gives the sequences the rows that are ready. Returns the errors of those that failed."""
        deadline, failed = time.monotonic() + _TURN_SECONDS, []
        while awaited := [each for each in awaited if not self._deliver(*each)]:
            sequence, image = self._next(awaited)
            key = _key(sequence, image)
            announce([sequence])
            try:
                self._advance(key, image, deadline)
            except Exception as error:
                exit_if_device_is_lost(error)
                failed.append(Sample(sequence, 0, error))
                awaited = [each for each in awaited if each[0] is not sequence]
            if time.monotonic() > deadline:
                for each in awaited:
                    self._deliver(*each)
                break
        return failed

    def _next(self, awaited: list[tuple[Sequence, PromptImage]]) -> tuple[Sequence, PromptImage]:
        """Goes on with the paused image. Otherwise the oldest sequence and the one with the fewest images alternate."""
        if paused := next((each for each in awaited if self._pass and _key(*each) == self._pass.key), None):
            return paused
        self._pass, self._passes = None, self._passes + 1
        return awaited[0] if self._passes % 2 else min(awaited, key=lambda each: len(each[0].placed.images))

    def _advance(self, key: _Key, image: PromptImage, deadline: float) -> None:
        _TowerPass.deadline = deadline
        if self._pass:
            rows = self._pass.advance()
        else:
            self._pass = _TowerPass(_encode)
            self._pass.key = key
            rows = self._pass.advance(self._model, image)
        if self._pass.dead:
            self._kept[key] = rows
            while len(self._kept) > 1 and sum(each.nbytes for each in self._kept.values()) > _MAX_KEPT_BYTES:
                self._kept.popitem(last=False)

    def _deliver(self, sequence: Sequence, image: PromptImage) -> bool:
        if (key := _key(sequence, image)) in self._kept:
            self._kept.move_to_end(key)
            sequence.encoded[image] = self._kept[key]
        return image in sequence.encoded


def _key(sequence: Sequence, image: PromptImage) -> _Key:
    return sequence.cache_salt, image.digest


def _pause_if_late(*_: Any) -> None:
    if _TowerPass.is_running() and time.monotonic() > _TowerPass.deadline:
        pause(None)


def _encode(model: Any, image: PromptImage) -> torch.Tensor:
    """Returns a row for each token: its embedding, and then what Qwen3-VL adds after each of its first layers."""
    inputs = {
        name: each.to(model.device, model.dtype if each.is_floating_point() else None)
        for name, each in image.inputs.items()
    }
    output = model.base_model.get_image_features(**inputs, return_dict=True)
    levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    rows = torch.cat([torch.cat([each.flatten(0, -2) for each in level]) for level in levels], dim=1)
    if len(rows) != len(image.places):
        raise ValueError(f"the tower made {len(rows)} rows for an image of {len(image.places)} tokens")
    return rows
