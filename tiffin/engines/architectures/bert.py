"""Describes BERT, and the models that are saved as it, such as MiniLM, BGE and E5."""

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

MODEL_TYPES = ("bert",)
POOLER = Head("first", (Dense("pooler.dense"), "tanh", Dense("classifier")))


def encoder(config: Config) -> Spec:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head_size = hidden // heads

    def norm(parent: str) -> Norm:
        return Norm(f"{parent}.LayerNorm", "layer", config.get("layer_norm_eps", 1e-12))

    def layer(at: str) -> Layer:
        qkv = tuple(f"{at}.attention.self.{name}" for name in ("query", "key", "value"))
        attention = Attention(qkv, f"{at}.attention.output.dense", heads, heads, head_size, head_size**-0.5)
        mlp = MLP(f"{at}.intermediate.dense", f"{at}.output.dense", activation(config.get("hidden_act", "gelu")))
        return Layer(attention, norm(f"{at}.attention.output"), mlp, norm(f"{at}.output"), pre_norm=False)

    embeddings = Embeddings(
        words="embeddings.word_embeddings",
        positions="embeddings.position_embeddings.weight",
        types="embeddings.token_type_embeddings",
        norm=norm("embeddings"),
    )
    return Spec(hidden, embeddings, tuple(layer(f"encoder.layer.{at}") for at in range(config["num_hidden_layers"])))


def heads(config: Config) -> TaskHeads:
    at = "cls.predictions"
    norm = Norm(f"{at}.transform.LayerNorm", "layer", config.get("layer_norm_eps", 1e-12))
    function = head_function(config.get("hidden_act", "gelu"))
    return TaskHeads(POOLER, (Dense(f"{at}.transform.dense"), function, norm, Dense(f"{at}.decoder")))
