"""DINOv2 is ViT with a learned scale on each block's output. Its largest model has a gated MLP."""

from dataclasses import replace

from tiffin.engines.architectures import vit
from tiffin.engines.architectures.spec import (
    MLP,
    Config,
    Layer,
    Norm,
    Spec,
)

MODEL_TYPES = ("dinov2", "dinov2_with_registers")


def tower(config: Config) -> Spec:
    def scaled(at: str, layer: Layer) -> Layer:
        first, second = (Norm(f"{at}.layer_scale{number}", "scale", 0, weight="lambda1") for number in (1, 2))
        gated = MLP(f"{at}.mlp.up_proj", f"{at}.mlp.down_proj", "silu", gate=f"{at}.mlp.gate_proj")
        mlp = gated if config.get("use_swiglu_ffn") else layer.mlp
        return replace(layer, mlp=mlp, mixer_out_norm=first, mlp_out_norm=second)

    spec = vit.tower(config, "encoder.layer", norms=("norm1", "norm2"))
    return replace(spec, layers=tuple(scaled(f"encoder.layer.{at}", each) for at, each in enumerate(spec.layers)))
