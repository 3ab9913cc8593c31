"""Runs a tower's layers with the Triton engine. An image has so many tokens that its pass needs no graph."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tiffin.engines.architectures.forward import forward
from tiffin.engines.architectures.spec import Spec
from tiffin.engines.cuda.kernels.attention import BatchLayout, make_spans
from tiffin.engines.cuda.ops import CudaOps, DeviceBatch, heads_of
from tiffin.engines.cuda.transfers import Section, upload_sections
from tiffin.engines.cuda.weights import DeviceWeights
from tiffin.engines.tensors import ModelTensors


class CudaTower:
    def __init__(
        self, spec: Spec, tensors: ModelTensors, device: torch.device, dtype: torch.dtype, first_only: bool
    ) -> None:
        self.precision = str(dtype).removeprefix("torch.")
        self._spec, self._first_only, self._heads = spec, first_only, heads_of(spec.layers[0].mixer)
        self._weights = DeviceWeights(spec, tensors, device, dtype, positions=0)
        self._uploaded: tuple[object, Any] = None, None  # All the layers of a pass have the same layout.

    def run(self, layer: int, states: torch.Tensor, lengths: list[int]) -> torch.Tensor:
        weights, (count, tokens, width), is_last = self._weights, states.shape, layer == len(self._spec.layers) - 1
        if self._uploaded[0] != (tokens, lengths):
            self._uploaded = (tokens, lengths), self._upload(tokens, lengths)
        rows = states.detach().reshape(-1, width).to(weights.dtype, copy=True).contiguous()
        ops = CudaOps(weights, self._uploaded[1]._replace(embedded=rows))
        out = forward(
            replace(self._spec, layers=self._spec.layers[layer : layer + 1]), ops, self._first_only and is_last
        ).summed()
        if is_last and weights.dtype != states.dtype and not out.isfinite().all():
            raise ArithmeticError(f"the model overflowed in {self.precision}; TIFFIN_PRECISION=float32 may help")
        return out.view(count, -1, width).to(states.dtype)

    def _upload(self, tokens: int, lengths: list[int]) -> DeviceBatch:
        weights, heads, count = self._weights, self._heads, len(lengths)
        starts, tile = np.arange(count, dtype=np.int32) * tokens, heads.tile_queries(weights.dtype, decodes=False)
        spans = make_spans(np.full(count, tokens), (starts, 0 * starts, np.array(lengths)), heads.group, tile)
        sections = [Section(spans), Section(np.tile(np.arange(tokens), count)), Section(starts)]
        tiles, positions, firsts = upload_sections(sections, weights.device, None)
        return DeviceBatch(positions, positions, BatchLayout(tiles, positions, None, False), firsts)

    def take_weights(self) -> None:
        """Does nothing, because in the same precision the two share their memory already."""
