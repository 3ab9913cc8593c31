"""Builds transformers' model from a GGUF file, with the `gguf` package's own unpacking."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from tiffin.engines.gguf.tensors import GgufTensors

_ROWS_AT_ONCE = 4096


def empty_model(folder: Path) -> Any:
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    model.tie_weights()
    model.generation_config = GenerationConfig.from_pretrained(folder)
    return model.eval()


def unpacked_model(folder: Path, dtype: torch.dtype) -> Any:
    model, tensors = empty_model(folder), GgufTensors(folder)
    tensors.log_unpacked(by_native_engine=False)
    for name, _ in list(model.named_parameters()):
        _assign(model, name, _tensor(tensors[name.removeprefix("model.")]).to(dtype))
    model.tie_weights()
    return model


def unpacking_model(folder: Path) -> Any:
    """Returns a float32 model that unpacks each matrix only while it multiplies by it, so it needs little memory."""
    model, tensors = empty_model(folder), GgufTensors(folder)
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        own, module = name.removeprefix("model."), model.get_submodule(name.rpartition(".")[0])
        _assign(model, name, _tensor(tensors[own]) if parameter.ndim == 1 else torch.empty(0))
        if parameter.ndim == 2:
            run = _embed if isinstance(module, torch.nn.Embedding) else _multiply
            module.forward = partial(run, module, tensors, own)
    return model


def _embed(module: Any, tensors: GgufTensors, name: str, ids: torch.Tensor) -> torch.Tensor:
    rows = _tensor(tensors[name][ids.flatten().numpy()])
    return rows.view(*ids.shape, -1) * getattr(module, "embed_scale", 1)


def _multiply(module: Any, tensors: GgufTensors, name: str, x: torch.Tensor) -> torch.Tensor:
    weight = tensors[name]
    parts = [x @ _tensor(weight[at : at + _ROWS_AT_ONCE]).T for at in range(0, len(weight), _ROWS_AT_ONCE)]
    return torch.cat(parts, dim=-1) + (0 if module.bias is None else module.bias)


def _tensor(values: Any) -> torch.Tensor:
    return torch.from_numpy(np.asarray(values))


def _assign(model: Any, name: str, value: torch.Tensor) -> None:
    module, _, part = name.rpartition(".")
    setattr(model.get_submodule(module), part, torch.nn.Parameter(value, requires_grad=False))
