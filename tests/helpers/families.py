"""Each row is a family of models that the tests build a tiny model of."""

NO_GROUPS = {"num_key_value_heads": "unset", "head_dim": "unset"}
WINDOW = {"sliding_window": 19}
HALF_WINDOWED = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 32, "rope_theta": 10000.0}
NATIVE = {
    "llama": ("LlamaForCausalLM", {"rope_scaling": LLAMA_3, "attention_bias": True, "mlp_bias": True}),
    "qwen2": ("Qwen2ForCausalLM", {**HALF_WINDOWED, "use_sliding_window": True, "tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", {"hidden_size": 40, "head_dim": 48, "num_key_value_heads": 1}),
    "mistral": ("MistralForCausalLM", WINDOW),
    "gpt2": ("GPT2LMHeadModel", NO_GROUPS),
}
PAGED = {
    **NATIVE,
    "gemma": ("GemmaForCausalLM", {}),
    "gemma3_text": ("Gemma3ForCausalLM", HALF_WINDOWED),
    "gpt_neox": ("GPTNeoXForCausalLM", NO_GROUPS),
    "granite": ("GraniteForCausalLM", {"attention_multiplier": 0.1}),
    "mixtral": ("MixtralForCausalLM", {**WINDOW, "num_local_experts": 3}),
    "olmo2": ("Olmo2ForCausalLM", {}),
    "opt": ("OPTForCausalLM", {**NO_GROUPS, "ffn_dim": 32, "init_std": 0.3}),
    "phi": ("PhiForCausalLM", {}),
    "phi3": ("Phi3ForCausalLM", WINDOW),
    "qwen3_moe": ("Qwen3MoeForCausalLM", {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    "smollm3": ("SmolLM3ForCausalLM", {"no_rope_layer_interval": 2}),
}
GENERAL = {
    "bloom": ("BloomForCausalLM", NO_GROUPS),
    "xglm": ("XGLMForCausalLM", {**NO_GROUPS, "ffn_dim": 32, "init_std": 0.3}),
    "phimoe": ("PhimoeForCausalLM", {**WINDOW, "num_local_experts": 3}),  # Only its mask has the window.
    "mamba": ("MambaForCausalLM", {**NO_GROUPS, "intermediate_size": "unset"}),
    "dynamic rope": ("LlamaForCausalLM", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
}

FAMILIES = ["Bert", "Camembert", "DistilBert", "Electra", "MPNet", "Roberta", "XLMRoberta"]
