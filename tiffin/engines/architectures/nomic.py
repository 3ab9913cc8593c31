"""Describes nomic-embed: BERT's order of norms, with rotary positions and a gated MLP."""

from tiffin.engines.architectures import bert
from tiffin.engines.architectures.positions import rotary
from tiffin.engines.architectures.spec import (
    MLP,
    Attention,
    Config,
    Dense,
    Embeddings,
    Layer,
    Norm,
    Spec,
    TaskHeads,
    activation,
    head_function,
)

MODEL_TYPES = ("nomic_bert",)


def encoder(config: Config, gated: bool = True) -> Spec:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head_size = config.get("head_dim") or hidden // heads
    positions, function = rotary(config, head_size), activation(config["hidden_act"])

    def norm(name: str) -> Norm:
        return Norm(name, "layer", config["layer_norm_eps"])

    def layer(at: str) -> Layer:
        qkv, sizes = tuple(f"{at}.self_attn.{name}_proj" for name in "qkv"), (heads, heads, head_size)
        attention = Attention(qkv, f"{at}.self_attn.o_proj", *sizes, head_size**-0.5, rotary=positions)
        mlp = MLP(f"{at}.mlp.fc1", f"{at}.mlp.fc2", function)
        if gated:
            mlp = MLP(f"{at}.mlp.up_proj", f"{at}.mlp.down_proj", function, gate=f"{at}.mlp.gate_proj")
        norms = norm(f"{at}.post_attention_layernorm"), norm(f"{at}.post_mlp_layernorm")
        return Layer(attention, norms[0], mlp, norms[1], pre_norm=False)

    types = "embeddings.token_type_embeddings" if config["type_vocab_size"] else None
    embeddings = Embeddings("embeddings.word_embeddings", types=types, norm=norm("embeddings.LayerNorm"))
    return Spec(hidden, embeddings, tuple(layer(f"layers.{at}") for at in range(config["num_hidden_layers"])))


def heads(config: Config) -> TaskHeads:
    at, function = "cls.predictions", head_function(config["hidden_act"])
    norm = Norm(f"{at}.transform.layer_norm", "layer", config["layer_norm_eps"])
    return TaskHeads(bert.POOLER, (Dense(f"{at}.transform.dense"), function, norm, Dense(f"{at}.decoder")))
