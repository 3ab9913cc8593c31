"""DistilBERT has BERT's layers under other names, and no token types."""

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

MODEL_TYPES = ("distilbert",)


def encoder(config: Config) -> Spec:
    hidden, heads = config["dim"], config["n_heads"]
    head_size = hidden // heads

    def norm(name: str) -> Norm:
        return Norm(name, "layer", 1e-12)

    def layer(at: str) -> Layer:
        qkv = tuple(f"{at}.attention.{name}_lin" for name in "qkv")
        attention = Attention(qkv, f"{at}.attention.out_lin", heads, heads, head_size, head_size**-0.5)
        mlp = MLP(f"{at}.ffn.lin1", f"{at}.ffn.lin2", activation(config.get("activation", "gelu")))
        return Layer(attention, norm(f"{at}.sa_layer_norm"), mlp, norm(f"{at}.output_layer_norm"), pre_norm=False)

    tables = ("embeddings.word_embeddings", "embeddings.position_embeddings.weight")
    layers = tuple(layer(f"transformer.layer.{at}") for at in range(config["n_layers"]))
    return Spec(hidden, Embeddings(*tables, norm=norm("embeddings.LayerNorm")), layers)


def heads(config: Config) -> TaskHeads:
    classifier = Head("first", (Dense("pre_classifier"), "relu", Dense("classifier")))
    function, norm = head_function(config.get("activation", "gelu")), Norm("vocab_layer_norm", "layer", 1e-12)
    return TaskHeads(classifier, (Dense("vocab_transform"), function, norm, Dense("vocab_projector")))
