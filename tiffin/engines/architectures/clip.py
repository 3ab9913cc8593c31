"""Both towers of CLIP are ViT's layers under other names. In the text's tower, a token sees none after itself."""

from tiffin.engines.architectures import vit
from tiffin.engines.architectures.spec import (
    Config,
    Spec,
)

MODEL_TYPES = ("clip_vision_model", "clip_text_model")


def tower(config: Config) -> Spec:
    causal = config["model_type"] == "clip_text_model"
    return vit.tower(config, "encoder.layers", "self_attn", "out_proj", ("layer_norm1", "layer_norm2"), causal)
