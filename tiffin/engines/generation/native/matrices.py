"""Weights in the layout that the kernels read: panels of a few columns, in the checkpoint's own precision."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tiffin.engines.generation.batcher import Floats
from tiffin.engines.generation.native.crew import Crew
from tiffin.engines.generation.native.intrinsics import PANEL_COLUMNS
from tiffin.engines.generation.native.step import run_linear

_STORED_AS = {torch.float32: np.float32, torch.bfloat16: np.uint16, torch.float16: np.int16}
_CACHE_LINE = 64


def aligned(shape: tuple[int, ...], dtype: Any) -> Any:
    """Its pages take memory only once they are written."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def padded(columns: int) -> int:
    return -(-columns // PANEL_COLUMNS) * PANEL_COLUMNS


@dataclass
class Matrix:
    panels: Any
    bias: Floats
    columns: int

    def times(self, x: torch.Tensor, crew: Crew) -> torch.Tensor:
        rows = np.ascontiguousarray(x.detach().reshape(-1, x.shape[-1]).numpy(), np.float32)
        out = np.empty((len(rows), len(self.bias)), np.float32)
        crew.run(run_linear, 1, out, rows, self.panels, self.bias)
        return torch.from_numpy(out[:, : self.columns]).reshape(*x.shape[:-1], self.columns)

    def look_up(self, ids: Any) -> Floats:
        """As an embedding table."""
        panel, column = np.divmod(ids, PANEL_COLUMNS)
        if self.panels.dtype == np.uint16:
            half, within = np.divmod(column, PANEL_COLUMNS // 2)
            return (self.panels[panel, :, 2 * within + half].astype(np.uint32) << 16).view(np.float32)
        found = self.panels[panel, :, column]
        return found.view(np.float16).astype(np.float32) if found.dtype == np.int16 else found


def pack(layers: list[list[Any]], dtype: torch.dtype, crew: Crew) -> tuple[Any, Floats]:
    """Each layer's modules side by side, as panels and biases.

    The modules give up their weights and compute from the panels, so that the library's `generate` needs no copy.
    """
    shapes = [_weight(module).shape for module in layers[0]]
    total = sum(padded(columns) for columns, _ in shapes)
    panels = aligned((len(layers), total // PANEL_COLUMNS, shapes[0][1], PANEL_COLUMNS), _STORED_AS[dtype])
    biases = np.zeros((len(layers), total), np.float32)
    for layer, modules in enumerate(layers):
        start = 0
        for module, (columns, _) in zip(modules, shapes, strict=True):
            end = start + padded(columns)
            own = panels[layer, start // PANEL_COLUMNS : end // PANEL_COLUMNS]
            _fill(own, _weight(module).to(dtype))
            if getattr(module, "bias", None) is not None:
                biases[layer, start : start + columns] = module.bias.detach().float().numpy()
            redirect(module, Matrix(own, biases[layer, start:end], columns), crew)
            start = end
    return panels, biases


def redirect(module: Any, matrix: Matrix, crew: Crew) -> None:
    module.matrix = matrix
    module.weight = torch.nn.Parameter(torch.empty(0))
    if isinstance(module, torch.nn.Embedding):
        module.forward = lambda ids: torch.from_numpy(matrix.look_up(ids.numpy()))  # type: ignore[method-assign,assignment]
    else:
        module.forward = lambda x: matrix.times(x, crew)


def _weight(module: Any) -> torch.Tensor:
    """With a row for each output. GPT-2's layers store it the other way round."""
    return module.weight.detach().T if type(module).__name__ == "Conv1D" else module.weight.detach()


def _fill(panels: Any, weight: torch.Tensor) -> None:
    count, depth, _ = panels.shape
    if missing := count * PANEL_COLUMNS - len(weight):
        weight = torch.cat([weight, weight.new_zeros(missing, depth)])
    halves = 2 if weight.dtype == torch.bfloat16 else 1
    target = torch.from_numpy(panels.view(np.uint8)).view(weight.dtype).view(count, depth, -1, halves)
    target.copy_(weight.reshape(count, halves, -1, depth).permute(0, 3, 2, 1))
