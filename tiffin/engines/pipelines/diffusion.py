"""Loads a diffusers pipeline."""

from typing import Any

import diffusers
import torch
from transformers import CLIPTextModel

from tiffin.engines.model import ModelSource
from tiffin.engines.torch.pretrained import loading


def load_diffusion(source: ModelSource) -> Any:
    settings = source.settings
    if settings.log_level != "DEBUG":
        diffusers.logging.set_verbosity_error()
        diffusers.logging.disable_progress_bar()
    weights = [path.name for pattern in ("*/*.safetensors", "*/*.bin") for path in source.folder.glob(pattern)]
    options: dict[str, Any] = {
        "torch_dtype": _dtype(source.device),
        "variant": "fp16" if weights and all(".fp16" in name for name in weights) else None,
        "local_files_only": True,
    }
    if settings.hf_trust_remote_code:
        options["trust_remote_code"] = True
    if settings.hf_device_map and source.device != "cpu":
        options["device_map"] = "balanced"  # This is the only map that diffusers' pipelines take.
    from_text = source.task == "text-to-image"
    auto = diffusers.AutoPipelineForText2Image if from_text else diffusers.AutoPipelineForImage2Image
    with loading(source):
        try:
            pipeline = auto.from_pretrained(source.folder, **options)
        except ValueError as error:
            if "AutoPipeline" not in str(error):
                raise
            # Upscalers and editors have no auto class.
            pipeline = diffusers.DiffusionPipeline.from_pretrained(source.folder, **options)
    if type(pipeline).__name__ == "StableDiffusionPipeline":  # The toolkit sets this scheduler too.
        pipeline.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(pipeline.scheduler.config)
    encoder = getattr(pipeline, "text_encoder", None)
    if isinstance(encoder, CLIPTextModel) and not hasattr(encoder, "text_model"):
        # For clip_skip, diffusers looks where transformers 4 kept the layers. Plain setattr would add a submodule.
        object.__setattr__(encoder, "text_model", encoder)
    pipeline.set_progress_bar_config(disable=True)
    if hasattr(getattr(pipeline, "vae", None), "enable_slicing"):
        pipeline.vae.enable_slicing()  # Decoding a batch at once would be the peak of memory.
    return pipeline if "device_map" in options else pipeline.to(source.device)


def _dtype(device: str) -> torch.dtype:
    if device.startswith("cuda"):
        return torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16
    return torch.float32
