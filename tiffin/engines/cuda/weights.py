"""A described model's tensors on the device, with the projections that read the same input joined."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tiffin.engines.architectures.positions import angles, distance_buckets
from tiffin.engines.architectures.spec import Dense, DistanceBias, Norm, Rotary, Spec
from tiffin.engines.tensors import dense_tensors


class DeviceWeights:
    """The tensors of one model. If the library's model is on the device in this precision, the two share memory."""

    def __init__(
        self, spec: Spec, tensors: Mapping[str, Any], device: torch.device, dtype: torch.dtype, positions: int
    ) -> None:
        self.device, self.dtype = device, dtype
        self._found: dict[str, torch.Tensor] = {}
        self._joined: dict[tuple[str, ...], tuple[torch.Tensor, torch.Tensor | None]] = {}
        mixers = [layer.mixer for layer in spec.layers]
        for names in [*(each.qkv for each in mixers), *(layer.mlp.inputs for layer in spec.layers)]:
            if len(names) > 1:
                self._joined[names] = self._join(tensors, names)
        joined = {name for names in self._joined for name in names}
        self._parts: dict[Norm | Dense, tuple[torch.Tensor, torch.Tensor | None]] = {}
        for part in spec.modules():
            if isinstance(part, Norm | Dense):
                # A head after pooling is small, and decides labels, so it stays in float32.
                self._parts[part] = self._place(tensors, part, bool(spec.head.pooling) and part in spec.head.steps)
                joined.add(part.name)
        for name in filter(tensors.__contains__, spec.tensor_names()):
            if name.rpartition(".")[0] not in joined:
                self._found[name] = tensors[name].detach().to(device, dtype)
        self.angles: dict[Rotary, torch.Tensor] = {
            each: torch.from_numpy(angles(each, np.arange(positions))).to(device)
            for each in {mixer.rotary for mixer in mixers if mixer.rotary}
        }
        self.distance_biases: dict[DistanceBias, torch.Tensor] = {
            each: self[f"{each.name}.weight"][distance_buckets(each, each.farthest).tolist()].T.float().contiguous()
            for each in {mixer.distance_bias for mixer in mixers if mixer.distance_bias}
        }

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._found[name]

    def of(self, names: Sequence[str]) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns the weight and the bias of one module, or of several that are joined."""
        if len(names) > 1:
            return self._joined[tuple(names)]
        return self[f"{names[0]}.weight"], self._found.get(f"{names[0]}.bias")

    def of_part(self, part: Norm | Dense) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns the weight and the bias of a norm, or of a head's linear layer."""
        return self._parts[part]

    def _place(self, tensors: Mapping[str, Any], part: Norm | Dense, exact: bool) -> tuple[Any, Any]:
        if isinstance(part, Dense):
            pair = dense_tensors(part, tensors)
        else:
            pair = tensors[part.weight_name].float() + part.offset, tensors.get(f"{part.name}.bias")
        dtype = torch.float32 if exact or isinstance(part, Norm) else self.dtype
        weight, bias = (None if each is None else each.detach().to(self.device, dtype) for each in pair)
        return weight, bias

    @torch.no_grad()
    def _join(self, tensors: Mapping[str, Any], names: Sequence[str]) -> tuple[torch.Tensor, torch.Tensor | None]:
        parts, biases = ([tensors.get(f"{name}.{kind}") for name in names] for kind in ("weight", "bias"))
        weights: list[Any] = parts
        whole = torch.cat(weights).to(self.device, self.dtype)
        for part, view in zip(weights, whole.split(list(map(len, weights))), strict=True):
            if (part.device, part.dtype) == (view.device, view.dtype):
                part.data = view
        if all(bias is None for bias in biases):
            return whole, None
        filled = [
            part.new_zeros(len(part)) if bias is None else bias for part, bias in zip(weights, biases, strict=True)
        ]
        return whole, torch.cat(filled).to(self.device, self.dtype)
