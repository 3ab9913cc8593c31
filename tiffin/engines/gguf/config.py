"""Turns a GGUF file's metadata into transformers' configuration."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from tiffin.errors import StartupError, quoted

# The key is llama.cpp's name of a family. Mistral and SmolLM2 are "llama" there.
_FAMILIES = {
    "llama": ("llama", "LlamaForCausalLM"),
    "qwen2": ("qwen2", "Qwen2ForCausalLM"),
    "qwen3": ("qwen3", "Qwen3ForCausalLM"),
    "gemma3": ("gemma3_text", "Gemma3ForCausalLM"),
}
_SIZES = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "repetition_penalty": "penalty_repeat"}
# llama.cpp ends a text at these too, since a file names only one end token.
_END_TOKENS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>", "<eos>"}
_GEMMA3_27B_LAYERS = 62
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3_POSITIONS = 8192

Metadata = dict[str, Any]


def model_config(metadata: Metadata, tensors: Collection[str], rope_factors: Any) -> dict[str, Any]:
    """Raises StartupError for a model that would be computed wrongly, and KeyError for a field that is missing."""
    family = metadata["general.architecture"]
    own = {key.removeprefix(f"{family}."): value for key, value in metadata.items()}
    if family not in _FAMILIES or own.get("expert_count"):
        kind = f"{quoted(family)}{' with experts' * bool(own.get('expert_count'))}"
        raise StartupError(f"its family is {kind}, and Tiffin reads {', '.join(_FAMILIES)} from GGUF")
    if own.get("pooling_type") or metadata.get("general.type", "model") != "model":
        raise StartupError("it is not a language model, and Tiffin reads only those from GGUF")
    config = {name: own[key] for name, key in _SIZES.items()}
    heads, hidden, (model_type, class_name) = own["attention.head_count"], own["embedding_length"], _FAMILIES[family]
    head_size, base = own.get("attention.key_length", hidden // heads), own.get("rope.freq_base", 10_000.0)
    if own.get("rope.dimension_count", head_size) != head_size:
        raise StartupError("it rotates only a part of each head")
    config |= {
        "model_type": model_type,
        "architectures": [class_name],
        "dtype": "bfloat16",  # A GPU gets the weights unpacked, and float16 overflows in Gemma.
        "vocab_size": len(metadata["tokenizer.ggml.tokens"]),
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "head_dim": head_size,
        "rope_theta": base,
        "rope_scaling": _rope_scaling(own) if rope_factors is None else _llama3_scaling(rope_factors, base),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        **{f"{kind}_token_id": metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("bos", "eos")},
        "pad_token_id": None,
    }
    if family == "gemma3":
        config["query_pre_attn_scalar"] = hidden // heads if own["block_count"] == _GEMMA3_27B_LAYERS else head_size
        config["sliding_window"] = own["attention.sliding_window"]
        config["rope_local_base_freq"] = own.get("rope.freq_base_swa", 10_000.0)
        config["final_logit_softcapping"] = own.get("final_logit_softcapping") or None
    return config


def generation_config(metadata: Metadata) -> dict[str, Any]:
    named = (metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom"))
    spelled = (at for at, token in enumerate(metadata["tokenizer.ggml.tokens"]) if token in _END_TOKENS)
    ends = list(dict.fromkeys(each for each in (*named, *spelled) if each is not None))
    stated = {name: metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    sampling = {name: value for name, value in stated.items() if value is not None}
    return {"eos_token_id": ends or None, **sampling, "do_sample": bool(sampling)}


def _rope_scaling(own: Metadata) -> dict[str, Any] | None:
    kind, factor = own.get("rope.scaling.type", "linear"), own.get("rope.scaling.factor", own.get("rope.scale_linear"))
    if kind == "none" or not factor:
        return None
    if kind == "linear":
        return {"rope_type": kind, "factor": factor}
    if kind != "yarn" or any(key.startswith("rope.scaling.yarn_") for key in own):
        raise StartupError(f"Tiffin cannot read its scaling of positions ({quoted(kind)})")
    positions = own["rope.scaling.original_context_length"]
    return {"rope_type": kind, "factor": factor, "original_max_position_embeddings": positions}


def _llama3_scaling(factors: Any, base: float) -> dict[str, Any]:
    """A file has only the factor of each frequency, so this checks that Llama 3's rule gives the same ones."""
    largest, turns = (
        float(factors.max()),
        _LLAMA3_POSITIONS / (2 * math.pi) / base ** np.linspace(0, 1, len(factors), False),
    )
    kept = np.clip((turns - 1) / 3, 0, 1)
    if not np.allclose(factors, 1 / ((1 - kept) / largest + kept), rtol=1e-4):
        raise StartupError("its factors of the rotary frequencies are not Llama 3's")
    return {**_LLAMA3, "factor": largest, "original_max_position_embeddings": _LLAMA3_POSITIONS}
