"""Names what a language model has that a faster path lacks, from its configuration."""

from typing import Any

from tiffin.engines.architectures.families import describe_decoder, families
from tiffin.engines.architectures.spec import Spec, Unsupported
from tiffin.engines.generation.images import IMAGE_MODEL_TYPES
from tiffin.engines.model import ModelSource

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def paging_obstacle(source: ModelSource, config: Any, reads_images: bool) -> str | None:
    """Returns why only the general path can run the model, if that is known before it is loaded."""
    if source.settings.hf_trust_remote_code and getattr(config, "auto_map", None):
        return "the model has its own code"
    if source.settings.hf_device_map:
        return "HF_DEVICE_MAP is set"
    # MXFP4 packs only the experts, which the paged path leaves to the library.
    if (quantization := getattr(config, "quantization_config", None)) and quantization.get("quant_method") != "mxfp4":
        return f"the model is quantized with {quantization.get('quant_method', 'bitsandbytes')}"
    scaling = repr(getattr(config.get_text_config(decoder=True), "rope_scaling", None))
    if kind := next((kind for kind in ("dynamic", "longrope") if kind in scaling), None):
        return f"the model's rotary positions ({kind}) change with the length"
    if reads_images and config.model_type not in IMAGE_MODEL_TYPES:
        return f"the paged decoder cannot take the images of {config.model_type} models"
    return None


def describe_text_model(config: Any) -> Spec:
    """Describes a language model, or the one inside a vision-language model. If it cannot, it says what is lacking."""
    stated = (config.text_config if config.model_type in IMAGE_MODEL_TYPES else config).to_dict()
    if stated["model_type"] in families("decoder"):
        return describe_decoder(stated)
    features = {
        "Gated DeltaNet layers": "linear_conv_kernel_dim" in stated,
        "a mixture of experts": any(stated.get(name) for name in _EXPERT_COUNTS),
        "attention sinks": stated["model_type"] == "gpt_oss",
        "soft-capped attention": stated.get("attn_logit_softcapping"),
        "rotary positions on three axes (M-RoPE)": "mrope" in repr(stated),
    }
    if found := [name for name, has in features.items() if has]:
        raise Unsupported(f"the model has {' and '.join(found)}, which the native path lacks")
    raise Unsupported(f"the native path has no description of {stated['model_type']} models")
