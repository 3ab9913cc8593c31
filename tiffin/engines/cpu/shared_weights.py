"""Lets a torch model compute from the packed weights, so that the library's own code still runs, with no copy."""

from typing import Any

import torch

from tiffin.engines.cpu.matrices import Matrix
from tiffin.engines.cpu.program import Linear


def share(module: Any, matrix: Matrix, threads: int, scale: float = 1) -> None:
    """Makes a linear layer or an embedding drop its own weight and compute from the packed matrix.

    An embedding's rows are multiplied by `scale`, as its own `forward` would have done.
    """
    module.weight = torch.nn.Parameter(torch.empty(0))
    if isinstance(module, torch.nn.Embedding):
        module.forward = lambda ids: torch.from_numpy(matrix.look_up(ids.numpy())) * scale  # type: ignore[method-assign,assignment]
    else:
        linear = Linear(matrix, threads)
        module.forward = lambda x: torch.from_numpy(linear(x.detach().numpy()))


def copy_other_parameters(model: Any) -> None:
    """Copies the unpacked parameters as float32, so that they do not keep the checkpoint's file in memory."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.float32, copy=True)
