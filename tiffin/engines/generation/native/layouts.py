"""Takes the weights out of a transformers model."""

from typing import Any

import numpy as np
import torch

from tiffin.engines.generation.native.crew import Crew
from tiffin.engines.generation.native.matrices import pack, padded, redirect
from tiffin.engines.generation.native.step import Shape, Weights

_NO_WINDOW = 1 << 40


def take_weights(model: Any, crew: Crew) -> tuple[Shape, Weights]:
    """Afterwards the model computes in float32, from the same memory."""
    config, body, dtype = model.config, model.base_model, model.dtype
    like_gpt2 = config.model_type == "gpt2"
    if like_gpt2:
        layers, last_norm, epsilon = body.h, body.ln_f, config.layer_norm_epsilon
        names = ["ln_1 ln_2", "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    else:
        layers, last_norm, epsilon = body.layers, body.norm, config.rms_norm_eps
        names = [
            "input_layernorm post_attention_layernorm",
            "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
            "self_attn.o_proj",
            "mlp.gate_proj mlp.up_proj",
            "mlp.down_proj",
        ]

    def modules(listed: str) -> list[list[Any]]:
        return [[layer.get_submodule(name) for name in listed.split()] for layer in layers]

    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    width = int if like_gpt2 else padded  # GPT-2's three parts are one module already
    keys_at, norms_heads = width(heads * size), config.model_type == "qwen3"
    up_at = 0 if like_gpt2 else padded(config.intermediate_size)
    values_at = keys_at + width(key_heads * size)
    shape = Shape(heads, key_heads, size, size**-0.5, epsilon, like_gpt2, norms_heads, keys_at, values_at, up_at)

    norms = [*(norm for pair in modules(names[0]) for norm in pair), last_norm]
    head_norms = modules("self_attn.q_norm self_attn.k_norm") if norms_heads else []
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = embeddings.weight is head.weight
    arrays = [
        _floats([norm.weight for norm in norms]),
        _floats([norm.bias if like_gpt2 else torch.zeros(0) for norm in norms]),
        np.array([_floats([norm.weight for norm in pair]) for pair in head_norms] or [[[]]], np.float32),
        np.array([_window(config, layer) or _NO_WINDOW for layer in layers]),
        *(array for listed in names[1:] for array in pack(modules(listed), dtype, crew)),
        *pack([[head]], dtype, crew),
    ]
    if tied:
        redirect(embeddings, head.matrix, crew)
    else:
        pack([[embeddings]], dtype, crew)
    for parameter in model.parameters():  # copies, or they would keep the checkpoint's file in memory
        parameter.data = parameter.data.to(torch.float32, copy=True)
    return shape, Weights(*arrays)


def _window(config: Any, layer: Any) -> int | None:
    if config.model_type == "mistral":
        return config.sliding_window
    return getattr(getattr(layer, "self_attn", None), "sliding_window", None)


def _floats(tensors: list[torch.Tensor]) -> Any:
    return torch.stack(tensors).detach().float().numpy()
