"""SigLIP's towers have CLIP's layers, and both attend both ways. SmolVLM and Idefics3 see with a copy of one."""

from tiffin.engines.architectures import clip

MODEL_TYPES = ("siglip_vision_model", "siglip_text_model", "idefics3_vision", "smolvlm_vision")
tower = clip.tower
