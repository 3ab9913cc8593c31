"""Each row is a family of models that the tests build a tiny model of."""

NO_GROUPS = {"num_key_value_heads": "unset", "head_dim": "unset"}
WINDOW = {"sliding_window": 19}
HALF_WINDOWED = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 32, "rope_theta": 10000.0}
TWO_BASES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
GEMMA_3 = {**HALF_WINDOWED, "rope_parameters": TWO_BASES, "query_pre_attn_scalar": 24}
NATIVE = {
    "llama": ("LlamaForCausalLM", {"rope_scaling": LLAMA_3, "attention_bias": True, "mlp_bias": True}),
    "qwen2": ("Qwen2ForCausalLM", {**HALF_WINDOWED, "use_sliding_window": True, "tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", {"hidden_size": 40, "head_dim": 48, "num_key_value_heads": 1}),
    "mistral": ("MistralForCausalLM", WINDOW),
    "gpt2": ("GPT2LMHeadModel", NO_GROUPS),
    "gemma3_text": ("Gemma3ForCausalLM", {**GEMMA_3, "hidden_size": 40, "num_key_value_heads": 1}),
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
HYBRID = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 6}
HYBRID_EXPERTS = {**HYBRID, **EXPERTS, "shared_expert_intermediate_size": 16}
PAGED = {
    **NATIVE,
    "gemma": ("GemmaForCausalLM", {}),
    "gemma2": ("Gemma2ForCausalLM", {**HALF_WINDOWED, "attn_logit_softcapping": 0.05}),
    "gpt_neox": ("GPTNeoXForCausalLM", NO_GROUPS),
    "gpt_oss": ("GptOssForCausalLM", {**HALF_WINDOWED, "num_local_experts": 3, "num_experts_per_tok": 2}),
    "granite": ("GraniteForCausalLM", {"attention_multiplier": 0.1}),
    "mixtral": ("MixtralForCausalLM", {**WINDOW, "num_local_experts": 3}),
    "olmo2": ("Olmo2ForCausalLM", {}),
    "opt": ("OPTForCausalLM", {**NO_GROUPS, "ffn_dim": 32, "init_std": 0.3}),
    "phi": ("PhiForCausalLM", {}),
    "phi3": ("Phi3ForCausalLM", WINDOW),
    "qwen3_moe": ("Qwen3MoeForCausalLM", EXPERTS),
    "qwen3_5": ("Qwen3_5ForCausalLM", HYBRID),
    "qwen3_5_moe": ("Qwen3_5MoeForCausalLM", {**HYBRID_EXPERTS, "intermediate_size": "unset"}),
    "qwen3_next": ("Qwen3NextForCausalLM", HYBRID_EXPERTS),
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
FAMILIES += ["EuroBert", "Gte", "JinaEmbeddingsV3", "ModernBert", "NomicBert"]
DECODER_FAMILIES = ["GPT2", "Gemma3Text", "Llama", "Qwen3"]  # These serve as encoders too.
_GROUPED = {"num_key_value_heads": 1, "head_dim": 16}
# A tiny encoder gets the options of each family that its class's name starts with.
ENCODER_OPTIONS = {
    "EuroBert": _GROUPED,
    "Gemma3": {**_GROUPED, **GEMMA_3},
    "Llama": _GROUPED,
    "ModernBert": {"local_attention": 38, "num_hidden_layers": 3, "global_attn_every_n_layers": 2},
    "Qwen3": {**_GROUPED, **HALF_WINDOWED, "use_sliding_window": True, "head_dim": 32},
}

TOWERS = {
    "vit": ("ViTModel", {}),
    "vit classifier": ("ViTForImageClassification", {"num_labels": 5}),
    "dinov2": ("Dinov2ForImageClassification", {"mlp_ratio": 1}),
    "dinov2 with registers": ("Dinov2WithRegistersModel", {"use_swiglu_ffn": True}),
    "clip": ("CLIPVisionModelWithProjection", {}),
    "clip text": ("CLIPTextModel", {}),
    "siglip": ("SiglipVisionModel", {}),
    "siglip text": ("SiglipTextModel", {}),
    "idefics3": ("Idefics3VisionTransformer", {}),
    "smolvlm": ("SmolVLMVisionTransformer", {}),
}
