"""Describes Gemma 3's text models and EmbeddingGemma: four norms in a layer, and a window in most layers."""

from tiffin.engines.architectures.positions import rotary_by_layer
from tiffin.engines.architectures.spec import (
    MLP,
    Attention,
    Config,
    Dense,
    Embeddings,
    Head,
    Layer,
    Norm,
    Spec,
    Unsupported,
    activation,
)

MODEL_TYPES = ("gemma3_text",)


def decoder(config: Config) -> Spec:
    if config.get("final_logit_softcapping") or config.get("attn_logit_softcapping"):
        raise Unsupported("there is no description of this model's soft cap")
    hidden, head_size, every = config["hidden_size"], config["head_dim"], config.get("sliding_window_pattern", 6)
    kinds = config.get("layer_types") or [
        "sliding_attention" if (at + 1) % every else "full_attention" for at in range(config["num_hidden_layers"])
    ]
    older: dict[str, Config] = {
        "full_attention": {"rope_theta": config.get("rope_theta", 1_000_000.0)},
        "sliding_attention": {"rope_theta": config.get("rope_local_base_freq", 10_000.0), "rope_scaling": None},
    }
    rotaries, both_ways = rotary_by_layer(config, head_size, older), config.get("use_bidirectional_attention")
    reach = config["sliding_window"] // 2 if both_ways else config["sliding_window"] - 1

    def norm(name: str) -> Norm:
        return Norm(name, "rms", config.get("rms_norm_eps", 1e-6), offset=1)

    def layer(at: str, kind: str) -> Layer:
        back = reach if kind == "sliding_attention" else None
        attention = Attention(
            qkv=tuple(f"{at}.self_attn.{name}_proj" for name in "qkv"),
            out=f"{at}.self_attn.o_proj",
            heads=config["num_attention_heads"],
            kv_heads=config["num_key_value_heads"],
            head_size=head_size,
            scale=config["query_pre_attn_scalar"] ** -0.5,
            back=back,
            ahead=back if both_ways else 0,
            rotary=rotaries[kind],
            query_norm=norm(f"{at}.self_attn.q_norm"),
            key_norm=norm(f"{at}.self_attn.k_norm"),
        )
        function = activation(config.get("hidden_activation", "gelu_pytorch_tanh"))
        return Layer(
            attention,
            norm(f"{at}.input_layernorm"),
            MLP(f"{at}.mlp.up_proj", f"{at}.mlp.down_proj", function, gate=f"{at}.mlp.gate_proj"),
            norm(f"{at}.pre_feedforward_layernorm"),
            mixer_out_norm=norm(f"{at}.post_attention_layernorm"),
            mlp_out_norm=norm(f"{at}.post_feedforward_layernorm"),
        )

    layers = tuple(layer(f"layers.{at}", kind) for at, kind in enumerate(kinds))
    embeddings = Embeddings("embed_tokens", scale=hidden**0.5)
    return Spec(hidden, embeddings, layers, norm("norm"), Head(steps=(Dense("lm_head"),)))
