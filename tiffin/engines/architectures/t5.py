"""T5 has RMS norms and a bias by distance. Its layers share the first one's bias, and UMT5's each have their own."""

from tiffin.engines.architectures.spec import (
    MLP,
    Attention,
    Config,
    Dense,
    DistanceBias,
    Embeddings,
    Head,
    Layer,
    Norm,
    Spec,
    activation,
)

MODEL_TYPES = ("t5", "mt5", "umt5")


def seq2seq(config: Config) -> tuple[Spec, Spec]:
    return _stack(config, "encoder", config["num_layers"]), _stack(config, "decoder", config["num_decoder_layers"])


def _stack(config: Config, side: str, count: int) -> Spec:
    hidden, heads, kind, decodes = config["d_model"], config["num_heads"], config["model_type"], side == "decoder"
    buckets, farthest = config["relative_attention_num_buckets"], config["relative_attention_max_distance"]

    def norm(name: str, scale: float = 1) -> Norm:
        return Norm(name, "rms", config["layer_norm_epsilon"], scale)

    def attention(at: str, ahead: int | None = None, bias: DistanceBias | None = None) -> Attention:
        qkv = tuple(f"{at}.{name}" for name in "qkv")
        return Attention(qkv, f"{at}.o", heads, heads, config["d_kv"], scale=1, ahead=ahead, distance_bias=bias)

    def layer(index: int) -> Layer:
        at, biased = (f"{side}.block.{each}.layer" for each in (index, index if kind == "umt5" else 0))
        bias = DistanceBias(f"{biased}.0.SelfAttention.relative_attention_bias", buckets, farthest, not decodes)
        dense, function = f"{at}.{1 + decodes}.DenseReluDense", activation(config["dense_act_fn"])
        gate, up = (f"{dense}.wi_0", f"{dense}.wi_1") if config["is_gated_act"] else (None, f"{dense}.wi")
        return Layer(
            attention(f"{at}.0.SelfAttention", 0 if decodes else None, bias),
            norm(f"{at}.0.layer_norm"),
            MLP(up, f"{dense}.wo", function, gate),
            norm(f"{at}.{1 + decodes}.layer_norm"),
            cross=attention(f"{at}.1.EncDecAttention") if decodes else None,
            cross_norm=norm(f"{at}.1.layer_norm") if decodes else None,
        )

    # A head that shares the embeddings' weights takes smaller inputs.
    scaled = decodes and kind != "mt5" and config.get("scale_decoder_outputs", config.get("tie_word_embeddings"))
    final_norm = norm(f"{side}.final_layer_norm", hidden**-0.5 if scaled else 1)
    head = Head(steps=(Dense("lm_head"),) if decodes else ())
    return Spec(hidden, Embeddings(f"{side}.embed_tokens"), tuple(map(layer, range(count))), final_norm, head)
