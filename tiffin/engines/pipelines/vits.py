"""Batches VITS. Its vocoder takes no mask, so padding must be zeroed or it leaks into the ends of shorter sounds."""

from typing import Any

import torch

from tiffin.engines.pipelines.batching import Batching, text_padding
from tiffin.engines.pipelines.intercept import ModelCall


class VitsBatching(Batching):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__(model, text_padding(tokenizer))
        self._frames = torch.ones(1, 1, 1)  # This mask is 1 where a row has sound.
        model.flow.register_forward_pre_hook(self._note_frames)
        for layer in model.decoder.modules():
            if isinstance(layer, torch.nn.Conv1d | torch.nn.ConvTranspose1d) and layer.kernel_size != (1,):
                layer.register_forward_pre_hook(self._silence_padding)

    def size(self, call: ModelCall) -> int:
        return 8 * super().size(call)  # A token becomes hundreds of samples.

    def _note_frames(self, _: Any, arguments: tuple[torch.Tensor, ...]) -> None:
        self._frames = arguments[1]

    def _silence_padding(self, _: Any, arguments: tuple[torch.Tensor, ...]) -> torch.Tensor | None:
        (signal,) = arguments
        if len(signal) == 1:
            return None
        return signal * self._frames.repeat_interleave(signal.shape[-1] // self._frames.shape[-1], dim=-1)

    def _is_random(self, call: ModelCall) -> bool:
        return bool(self.model.noise_scale or self.model.noise_scale_duration)

    def _unpadded(self, call: ModelCall, output: Any, padded_by: int) -> Any:
        return type(output)(waveform=output.waveform[:, : int(output.sequence_lengths[0])])
