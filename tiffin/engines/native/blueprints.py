"""Finds the parts of a stack in transformers' models, and gives them the names that stack.py reads."""

from dataclasses import dataclass, field
from typing import Any

import torch

from tiffin.engines.native.cpu import LANES
from tiffin.engines.native.design import Design

# For each layer.
_GPT2 = {
    "attention_norm": "ln_1", "qkv": "attn.c_attn", "out": "attn.c_proj",
    "mlp_norm": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj",
}  # fmt: skip
_LLAMA = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj", "key": "self_attn.k_proj", "value": "self_attn.v_proj", "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm", "gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj",
}  # fmt: skip
_QWEN3 = _LLAMA | {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
_BERT = {
    "query": "attention.self.query", "key": "attention.self.key", "value": "attention.self.value",
    "out": "attention.output.dense", "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense", "down": "output.dense", "mlp_norm": "output.LayerNorm",
}  # fmt: skip
_MPNET = _BERT | {
    "query": "attention.attn.q", "key": "attention.attn.k", "value": "attention.attn.v",
    "out": "attention.attn.o", "attention_norm": "attention.LayerNorm",
}  # fmt: skip
_DISTILBERT = {
    "query": "attention.q_lin", "key": "attention.k_lin", "value": "attention.v_lin", "out": "attention.out_lin",
    "attention_norm": "sa_layer_norm", "up": "ffn.lin1", "down": "ffn.lin2", "mlp_norm": "output_layer_norm",
}  # fmt: skip
_BART = {
    "attention_norm": "self_attn_layer_norm",
    "query": "self_attn.q_proj", "key": "self_attn.k_proj", "value": "self_attn.v_proj", "out": "self_attn.out_proj",
    "mlp_norm": "final_layer_norm", "up": "fc1", "down": "fc2",
}  # fmt: skip
_BART_DECODER = _BART | {
    "cross_norm": "encoder_attn_layer_norm", "cross_query": "encoder_attn.q_proj", "cross_key": "encoder_attn.k_proj",
    "cross_value": "encoder_attn.v_proj", "cross_out": "encoder_attn.out_proj",
}  # fmt: skip
_T5_ATTENTION = {"query": "q", "key": "k", "value": "v", "out": "o"}


@dataclass
class Blueprint:
    design: Design
    modules: dict[str, Any]
    others: dict[str, Any] = field(default_factory=dict)  # tensors of no module, or in the place of one's

    @property
    def tensors(self) -> dict[str, Any]:
        own = ((name, _tensors_of(module)) for name, module in self.modules.items())
        return {f"{name}.{part}": tensor for name, parts in own for part, tensor in parts.items()} | self.others


def _tensors_of(module: Any) -> dict[str, Any]:
    """A linear layer's weight has a row for each output. GPT-2's layers store it the other way round."""
    found = {"weight": module.weight.T if type(module).__name__ == "Conv1D" else module.weight}
    return found if getattr(module, "bias", None) is None else found | {"bias": module.bias}


def of_language_model(model: Any) -> Blueprint:
    config, body, head = model.config, model.base_model, {"head": model.get_output_embeddings()}
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    sizes = (config.num_hidden_layers, config.hidden_size, heads, key_heads, size, size**-0.5)
    if config.model_type == "gpt2":
        design = Design(*sizes, config.layer_norm_epsilon, config.activation_function, causal=True)
        return Blueprint(design, _layer_modules(body.h, _GPT2) | {"last_norm": body.ln_f} | head)
    windowed = [config if config.model_type == "mistral" else layer.self_attn for layer in body.layers]
    windows = [getattr(each, "sliding_window", None) or 0 for each in windowed]
    epsilon, activation = config.rms_norm_eps, config.hidden_act
    design = Design(*sizes, epsilon, activation, centred=False, causal=True, rotates=True, windows=windows)
    names = _QWEN3 if config.model_type == "qwen3" else _LLAMA
    return Blueprint(design, _layer_modules(body.layers, names) | {"last_norm": body.norm} | head)


def of_encoder(body: Any) -> Blueprint:
    """BERT and its kin."""
    config, norm = body.config, body.embeddings.LayerNorm
    if config.model_type == "distilbert":
        layers, names, activation = body.transformer.layer, _DISTILBERT, config.activation
    else:
        layers, activation = body.encoder.layer, config.hidden_act
        names = _MPNET if config.model_type == "mpnet" else _BERT
    heads, size = config.num_attention_heads, config.hidden_size // config.num_attention_heads
    sizes = (len(layers), config.hidden_size, heads, heads, size, size**-0.5)
    design = Design(*sizes, norm.eps, activation, norms_first=False)
    blueprint = Blueprint(design, _layer_modules(layers, names) | {"first_norm": norm})
    if config.model_type == "mpnet":
        buckets = body.encoder.relative_position_bucket(_distances(128))
        blueprint.others["distance_bias"] = body.encoder.relative_attention_bias(buckets).T
    return blueprint


def of_seq2seq(model: Any, side: Any) -> Blueprint:
    """Its encoder or its decoder."""
    decodes = side is model.get_decoder()
    blueprint = (_of_t5 if hasattr(side, "block") else _of_bart)(model.config, side, decodes)
    if decodes:
        blueprint.modules["head"] = model.get_output_embeddings()
        if hasattr(model, "final_logits_bias"):
            blueprint.others["head.bias"] = model.final_logits_bias[0]
    return blueprint


def _of_bart(config: Any, side: Any, decodes: bool) -> Blueprint:
    """And Whisper."""
    heads = config.decoder_attention_heads if decodes else config.encoder_attention_heads
    size, norms_first = config.d_model // heads, hasattr(side, "layer_norm")
    sizes = (len(side.layers), config.d_model, heads, heads, size, size**-0.5, side.layers[0].final_layer_norm.eps)
    design = Design(*sizes, config.activation_function, norms_first=norms_first, causal=decodes)
    norms = {"first_norm": "layernorm_embedding", "last_norm": "layer_norm"}
    modules = {name: getattr(side, own) for name, own in norms.items() if hasattr(side, own)}
    return Blueprint(design, modules | _layer_modules(side.layers, _BART_DECODER if decodes else _BART))


def _of_t5(config: Any, side: Any, decodes: bool) -> Blueprint:
    sizes = (len(side.block), config.d_model, config.num_heads, config.num_heads, config.d_kv)
    design = Design(*sizes, 1, config.layer_norm_epsilon, config.dense_act_fn, centred=False, causal=decodes)
    inner = {"down": "wo"} | ({"gate": "wi_0", "up": "wi_1"} if config.is_gated_act else {"up": "wi"})
    names = {"attention_norm": "layer.0.layer_norm", "mlp_norm": f"layer.{1 + decodes}.layer_norm"}
    names |= {name: f"layer.0.SelfAttention.{own}" for name, own in _T5_ATTENTION.items()}
    names |= {name: f"layer.{1 + decodes}.DenseReluDense.{own}" for name, own in inner.items()}
    if decodes:
        names |= {f"cross_{name}": f"layer.1.EncDecAttention.{own}" for name, own in _T5_ATTENTION.items()}
        names["cross_norm"] = "layer.1.layer_norm"
    first, farthest = side.block[0].layer[0].SelfAttention, config.relative_attention_max_distance
    count = config.relative_attention_num_buckets
    buckets = first._relative_position_bucket(_distances(farthest), not decodes, count, farthest)
    others = {"distance_bias": first.relative_attention_bias(buckets).T}
    if decodes and config.model_type == "t5" and getattr(config, "scale_decoder_outputs", config.tie_word_embeddings):
        others["last_norm.weight"] = side.final_layer_norm.weight * config.d_model**-0.5
    return Blueprint(design, _layer_modules(side.block, names) | {"last_norm": side.final_layer_norm}, others)


def _distances(farthest: int) -> torch.Tensor:
    """From a query to a key, for the table that attention.py reads. Beyond the farthest, the bias stays the same."""
    return torch.arange(-farthest - LANES, farthest + LANES + 1)


def _layer_modules(layers: Any, names: dict[str, str]) -> dict[str, Any]:
    return {
        f"{at}.{name}": layer.get_submodule(path) for at, layer in enumerate(layers) for name, path in names.items()
    }
