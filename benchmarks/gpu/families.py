"""Checks the answers of each further family of models, with a few layers of a real model's shape."""

import traceback
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch

from benchmarks.gpu.answers import COLUMNS, check_decoder, check_encoder, report
from benchmarks.gpu.models import BERT, QWEN, ModelFactory, Shape, sizes
from benchmarks.gpu.vectors import check_vectors
from benchmarks.gpu.vision_language import check_vision_language
from benchmarks.tables import row
from tiffin.config.settings import offline_settings
from tiffin.engines.model import ModelSource
from tiffin.engines.towers import take_over_towers

_BASE = BERT.but("", num_hidden_layers=3)
_GEMMA = Shape(
    "Gemma 3",
    "Gemma3ForCausalLM",
    sizes(640, 2048, 3, 4, 32768, 8192)
    | {"num_key_value_heads": 1, "head_dim": 256, "sliding_window": 256, "sliding_window_pattern": 3},
)
_ENCODERS = (
    _BASE.but("ModernBERT", "ModernBertModel", local_attention=128, global_attn_every_n_layers=2),
    _BASE.but("nomic-embed", "NomicBertModel"),
    _BASE.but("GTE", "GteModel"),
    _BASE.but("jina v3", "JinaEmbeddingsV3Model"),
    _BASE.but("EuroBERT", "EuroBertModel", num_key_value_heads=12),
    QWEN.but("Qwen3-Embedding", num_hidden_layers=3),
    _GEMMA.but("EmbeddingGemma", "Gemma3TextModel", use_bidirectional_attention=True),
)
_OTHER_VECTORS = (
    _BASE.but("SPLADE", "BertForMaskedLM"),
    _BASE.but("ColBERT"),
    QWEN.but("Qwen3-Reranker", num_hidden_layers=3),
)
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_HYBRID = QWEN.but("Qwen3.5", "Qwen3_5ForCausalLM", num_hidden_layers=2, full_attention_interval=2, head_dim=256)
_DECODERS = (
    _GEMMA,
    _HYBRID,
    _HYBRID.but("Qwen3.5, with experts", "Qwen3_5MoeForCausalLM", **_EXPERTS),
    QWEN.but("gpt-oss", "GptOssForCausalLM", num_hidden_layers=2, head_dim=64, sliding_window=128, num_local_experts=8),
)
_WITH_IMAGES = (
    _GEMMA.but("Gemma 3, with images"),
    _HYBRID.but("Qwen3.5, with images"),
    QWEN.but("SmolVLM", num_hidden_layers=2),
)
_SEEING = _BASE.but("", image_size=224, patch_size=16)
_TOWERS = (
    _SEEING.but("ViT", "ViTModel"),
    _SEEING.but("DINOv2", "Dinov2Model"),
    _SEEING.but("CLIP", "CLIPVisionModel"),
    _SEEING.but("SigLIP", "SiglipVisionModel"),
)


def check_families(factory: ModelFactory, settings: dict[str, Any]) -> bool:
    """Runs each family in the precision that it usually gets. One that fails does not keep the others from running."""
    row(*COLUMNS, header=True)
    decoding = "float16" if factory.device == "cpu" else "bfloat16"
    kinds: list[tuple[Callable[..., bool], tuple[Shape, ...], str]] = [
        (check_encoder, _ENCODERS, "float16"),
        (check_vectors, _OTHER_VECTORS, "float16"),
        (_check_tower, _TOWERS, "float16"),
        (check_decoder, _DECODERS, decoding),
        (check_vision_language, _WITH_IMAGES, decoding),
    ]
    agree = True
    for check, shapes, precision in kinds:
        own = settings | {"tiffin_precision": precision, "tiffin_kv_cache_mb": 64 if factory.tiny else 512}
        for shape in shapes:
            try:
                agree &= check(factory, shape, own)
            except Exception:
                traceback.print_exc()
                agree = False
    return agree


def _check_tower(factory: ModelFactory, shape: Shape, settings: dict[str, Any]) -> bool:
    model, folder = factory.build(shape.but(shape.name, image_size=64) if factory.tiny else shape, torch.float32)
    pixels = torch.randn(5, 3, model.config.image_size, model.config.image_size, device=factory.device)
    halved = deepcopy(model).to(getattr(torch, settings["tiffin_precision"]))
    exact, theirs = model(pixels)[0], halved(pixels.to(halved.dtype))[0]
    source = ModelSource(folder, factory.device, 1, offline_settings(hf_model_id=str(folder), **settings))
    info = take_over_towers(halved, source).describe()
    outputs = (each.float().cpu().numpy() for each in (halved(pixels.to(halved.dtype))[0], theirs, exact))
    return report(shape, settings, info, *outputs)
