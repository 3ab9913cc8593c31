"""Describes ModernBERT, and the models that are saved as it, such as mmBERT, Ettin and Granite Embedding R2."""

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
    TaskHeads,
    activation,
    head_function,
)

MODEL_TYPES = ("modernbert",)


def encoder(config: Config) -> Spec:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head_size, every = hidden // heads, config.get("global_attn_every_n_layers", 3)
    kinds = config.get("layer_types") or [
        "sliding_attention" if at % every else "full_attention" for at in range(config["num_hidden_layers"])
    ]
    older: dict[str, Config] = {
        "full_attention": {"rope_theta": config.get("global_rope_theta", 160_000.0)},
        "sliding_attention": {"rope_theta": config.get("local_rope_theta", 10_000.0)},
    }
    rotaries = rotary_by_layer(config, head_size, older)

    def layer(index: int, kind: str) -> Layer:
        at, reach = f"layers.{index}", config.get("local_attention", 128) // 2 if kind == "sliding_attention" else None
        sizes = (heads, heads, head_size, head_size**-0.5)
        attention = Attention((f"{at}.attn.Wqkv",), f"{at}.attn.Wo", *sizes, reach, reach, rotaries[kind])
        mlp = MLP(f"{at}.mlp.Wi", f"{at}.mlp.Wo", activation(config.get("hidden_activation", "gelu")), f"{at}.mlp.Wi")
        # The first layer reads the embeddings, which have had their norm.
        return Layer(
            attention, _norm(config, f"{at}.attn_norm") if index else None, mlp, _norm(config, f"{at}.mlp_norm")
        )

    embeddings = Embeddings("embeddings.tok_embeddings", norm=_norm(config, "embeddings.norm"))
    return Spec(hidden, embeddings, tuple(layer(*each) for each in enumerate(kinds)), _norm(config, "final_norm"))


def heads(config: Config) -> TaskHeads:
    function = head_function(config.get("classifier_activation", "gelu"))
    shared = (Dense("head.dense"), function, _norm(config, "head.norm"))
    labels = (*shared, Dense("classifier"))
    classifier = Head("mean" if config.get("classifier_pooling") == "mean" else "first", labels)
    return TaskHeads(classifier, (*shared, Dense("decoder")), tagger=labels, answerer=labels)


def _norm(config: Config, name: str) -> Norm:
    return Norm(name, "layer", config.get("norm_eps", 1e-5))
