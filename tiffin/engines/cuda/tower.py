"""Runs a tower's layers with the Triton engine. An image has so many tokens that its pass needs no graph."""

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

    def run(self, states: torch.Tensor, lengths: list[int]) -> torch.Tensor:
        weights, heads, (count, tokens, width) = self._weights, self._heads, states.shape
        starts, tile = np.arange(count, dtype=np.int32) * tokens, heads.tile_queries(weights.dtype, decodes=False)
        spans = make_spans(np.full(count, tokens), (starts, 0 * starts, np.array(lengths)), heads.group, tile)
        sections = [Section(spans), Section(np.tile(np.arange(tokens), count)), Section(starts)]
        tiles, positions, firsts = upload_sections(sections, weights.device, None)
        rows = states.detach().reshape(-1, width).to(weights.dtype, copy=True).contiguous()
        batch = DeviceBatch(positions, positions, BatchLayout(tiles, positions, None, False), firsts, embedded=rows)
        out = forward(self._spec, CudaOps(weights, batch), self._first_only).summed()
        if weights.dtype != states.dtype and not out.isfinite().all():
            raise ArithmeticError(f"the model overflowed in {self.precision}; TIFFIN_PRECISION=float32 may help")
        return out.view(count, -1, width).to(states.dtype)

    def take_weights(self) -> None:
        """Does nothing, because in the same precision the two share their memory already."""
