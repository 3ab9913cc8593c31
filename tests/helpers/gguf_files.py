"""Writes a transformers model as a GGUF file, under the names and conventions of llama.cpp's converter."""

import json

import gguf
import transformers

FAMILIES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gemma3_text": "gemma3"}


def write_gguf(folder, path, kind=lambda name: "F32", family=None, extra_tensors=(), splits=0, **fields):
    """`kind` gives the type of each matrix. In the names of `fields`, two underscores stand for a dot."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config, own = model.config, FAMILIES[model.config.model_type]
    writer = gguf.GGUFWriter(path, family or own, split_max_tensors=splits)
    _add_config(writer, config, own)
    _add_tokenizer(writer, transformers.AutoTokenizer.from_pretrained(folder))
    for name, value in fields.items():
        writer.add_key_value(name.replace("__", "."), value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[own.upper()], config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        values = tensor.detach().float().numpy() + (own == "gemma3" and name.endswith("norm.weight"))
        if own == "llama" and ("q_proj" in name or "k_proj" in name):
            values = values.reshape(-1, 2, config.head_dim // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        stored = gguf.GGMLQuantizationType[kind(name) if values.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), gguf.quantize(values, stored), raw_dtype=stored)
    for name, values in dict(extra_tensors).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_config(writer, config, family):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    if family == "gemma3":
        writer.add_sliding_window(config.sliding_window)


def _add_tokenizer(writer, tokenizer):
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds = [
        gguf.TokenType.CONTROL if each in tokenizer.added_tokens_encoder else gguf.TokenType.NORMAL for each in tokens
    ]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(x) for x in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)
