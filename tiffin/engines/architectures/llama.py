"""Describes Llama, and the models that are saved as it, such as SmolLM2 and TinyLlama."""

from collections.abc import Sequence

from tiffin.engines.architectures.positions import rotary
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
    activation,
)

MODEL_TYPES = ("llama",)


def decoder(config: Config, windows: Sequence[int | None] = (), head_norms: bool = False) -> Spec:
    """Families that differ only in each layer's window, or in norms of queries and keys, build on this."""
    hidden, heads, count = config["hidden_size"], config["num_attention_heads"], config["num_hidden_layers"]
    head_size = config.get("head_dim") or hidden // heads
    positions = rotary(config, head_size)
    causal = config.get("is_causal", True)  # Some embedding models are decoders that were trained to see both ways.

    def norm(name: str) -> Norm:
        return Norm(name, "rms", config.get("rms_norm_eps", 1e-6))

    def layer(at: str, window: int | None) -> Layer:
        attention = Attention(
            qkv=(f"{at}.self_attn.q_proj", f"{at}.self_attn.k_proj", f"{at}.self_attn.v_proj"),
            out=f"{at}.self_attn.o_proj",
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_size=head_size,
            scale=head_size**-0.5,
            back=window - causal if window else None,
            ahead=0 if causal else window or None,
            rotary=positions,
            query_norm=norm(f"{at}.self_attn.q_norm") if head_norms else None,
            key_norm=norm(f"{at}.self_attn.k_norm") if head_norms else None,
        )
        function = activation(config.get("hidden_act", "silu"))
        mlp = MLP(f"{at}.mlp.up_proj", f"{at}.mlp.down_proj", function, gate=f"{at}.mlp.gate_proj")
        return Layer(attention, norm(f"{at}.input_layernorm"), mlp, norm(f"{at}.post_attention_layernorm"))

    layers = tuple(layer(f"layers.{at}", window) for at, window in enumerate(windows or [None] * count))
    return Spec(hidden, Embeddings("embed_tokens"), layers, norm("norm"), Head(steps=(Dense("lm_head"),)))
