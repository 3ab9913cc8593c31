"""Describes the layers of ViT. As in every tower, the library embeds the patches and applies the last norm."""

from tiffin.engines.architectures.spec import MLP, Attention, Config, Embeddings, Layer, Norm, Spec, activation

MODEL_TYPES = ("vit",)


def tower(
    config: Config,
    layers: str = "layers",
    attention: str = "attention",
    out: str = "o_proj",
    norms: tuple[str, str] = ("layernorm_before", "layernorm_after"),
    causal: bool = False,
) -> Spec:
    """Towers that differ only in their modules' names build on this."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head_size = hidden // heads

    def layer(at: str) -> Layer:
        qkv, sizes = tuple(f"{at}.{attention}.{name}_proj" for name in "qkv"), (heads, heads, head_size)
        mixer = Attention(qkv, f"{at}.{attention}.{out}", *sizes, head_size**-0.5, ahead=0 if causal else None)
        first, second = (Norm(f"{at}.{name}", "layer", config["layer_norm_eps"]) for name in norms)
        return Layer(mixer, first, MLP(f"{at}.mlp.fc1", f"{at}.mlp.fc2", activation(config["hidden_act"])), second)

    return Spec(hidden, Embeddings(None), tuple(layer(f"{layers}.{at}") for at in range(config["num_hidden_layers"])))
