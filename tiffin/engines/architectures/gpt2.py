"""GPT-2 has learned positions, layer norms, and one projection for queries, keys and values."""

from dataclasses import replace

from tiffin.engines.architectures.families import decoder_heads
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
    TaskHeads,
    activation,
)

MODEL_TYPES = ("gpt2",)


def decoder(config: Config) -> Spec:
    hidden, heads = config["n_embd"], config["n_head"]
    head_size = hidden // heads

    def norm(name: str) -> Norm:
        return Norm(name, "layer", config.get("layer_norm_epsilon", 1e-5))

    def layer(index: int) -> Layer:
        at, scale = f"h.{index}", head_size**-0.5 if config.get("scale_attn_weights", True) else 1
        scale /= index + 1 if config.get("scale_attn_by_inverse_layer_idx") else 1
        attention = Attention((f"{at}.attn.c_attn",), f"{at}.attn.c_proj", heads, heads, head_size, scale, ahead=0)
        mlp = MLP(f"{at}.mlp.c_fc", f"{at}.mlp.c_proj", activation(config.get("activation_function", "gelu_new")))
        return Layer(attention, norm(f"{at}.ln_1"), mlp, norm(f"{at}.ln_2"))

    layers = tuple(map(layer, range(config["n_layer"])))
    return Spec(hidden, Embeddings("wte", "wpe.weight"), layers, norm("ln_f"), Head(steps=(Dense("lm_head"),)))


def heads(config: Config) -> TaskHeads:
    return replace(decoder_heads(config), tagger=(Dense("classifier"),))
