"""Lays a model's linear layers out for oneDNN, which is twice as fast on the few rows of a decoding step."""

import functools
import platform
from typing import Any

import torch


def pack_linears(model: Any) -> None:
    """For models that only call these layers: their weights cannot be read afterwards."""
    if not _works():
        return
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and layer.weight.device.type == "cpu" and layer.weight.dtype == torch.float32:
            layer.forward = _packed(layer)  # type: ignore[method-assign]
            layer.weight = torch.nn.Parameter(layer.weight.new_empty(0))


def _packed(layer: torch.nn.Linear) -> Any:
    weights = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 16)
    bias = None if layer.bias is None else layer.bias.detach()
    return lambda rows: torch.ops.mkldnn._linear_pointwise(rows, weights, bias, "none", [], "")


@functools.cache
def _works() -> bool:
    """The operators are private to torch, and we have measured them only on x86."""
    if platform.machine() not in ("x86_64", "AMD64"):
        return False
    layer, rows = torch.nn.Linear(24, 40), torch.rand(2, 3, 24)
    try:
        return torch.allclose(_packed(layer)(rows), layer(rows), atol=1e-5)
    except (AttributeError, RuntimeError):
        return False
