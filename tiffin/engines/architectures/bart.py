"""Describes BART, and the translators and summarizers that differ from it only in their norms and positions."""

from typing import NamedTuple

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


class _Variant(NamedTuple):
    pre_norm: bool
    norms_embeddings: bool
    first_position: int = 0
    skips_padding: bool = False
    positions: str = "embed_positions.weight"
    logits_bias: str | None = "final_logits_bias"


_VARIANTS = {
    "bart": _Variant(pre_norm=False, norms_embeddings=True, first_position=2),
    "mbart": _Variant(pre_norm=True, norms_embeddings=True, first_position=2),
    "marian": _Variant(pre_norm=False, norms_embeddings=False),
    "pegasus": _Variant(pre_norm=True, norms_embeddings=False),
    "m2m_100": _Variant(True, False, skips_padding=True, positions="embed_positions.weights", logits_bias=None),
}
MODEL_TYPES = tuple(_VARIANTS)


def seq2seq(config: Config) -> tuple[Spec, Spec]:
    variant = _VARIANTS[config["model_type"]]

    def embeddings(side: str) -> Embeddings:
        return Embeddings(
            words=f"{side}.embed_tokens",
            positions=f"{side}.{variant.positions}",
            norm=_norm(f"{side}.layernorm_embedding") if variant.norms_embeddings else None,
            scale=config["d_model"] ** 0.5 if config.get("scale_embedding") else 1,
            first_position=variant.first_position,
            padding_id=config["pad_token_id"] if variant.skips_padding else None,
        )

    head = Head(steps=(Dense("lm_head", variant.logits_bias),))
    encoder = stack(config, "encoder", embeddings("encoder"), variant.pre_norm, Head())
    return encoder, stack(config, "decoder", embeddings("decoder"), variant.pre_norm, head)


def stack(config: Config, side: str, embeddings: Embeddings, pre_norm: bool, head: Head) -> Spec:
    """Describes one side of the model, which is "encoder" or "decoder"."""
    hidden, heads, decodes = config["d_model"], config[f"{side}_attention_heads"], side == "decoder"
    head_size = hidden // heads

    def attention(at: str, ahead: int | None) -> Attention:
        qkv = tuple(f"{at}.{name}_proj" for name in "qkv")
        return Attention(qkv, f"{at}.out_proj", heads, heads, head_size, head_size**-0.5, ahead=ahead)

    def layer(at: str) -> Layer:
        return Layer(
            attention(f"{at}.self_attn", 0 if decodes else None),
            _norm(f"{at}.self_attn_layer_norm"),
            MLP(f"{at}.fc1", f"{at}.fc2", activation(config["activation_function"])),
            _norm(f"{at}.final_layer_norm"),
            pre_norm,
            cross=attention(f"{at}.encoder_attn", None) if decodes else None,
            cross_norm=_norm(f"{at}.encoder_attn_layer_norm") if decodes else None,
        )

    layers = tuple(layer(f"{side}.layers.{at}") for at in range(config[f"{side}_layers"]))
    return Spec(hidden, embeddings, layers, _norm(f"{side}.layer_norm") if pre_norm else None, head)


def _norm(name: str) -> Norm:
    return Norm(name, "layer", 1e-5)
