"""Finds the images of a prompt among a processor's tensors, and the tokens whose place each one takes."""

import hashlib
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from tiffin.engines.generation.batcher import PlacedImages, PromptImage
from tiffin.engines.generation.cohort import PER_TOKEN
from tiffin.errors import BadInput

_TILED = ("idefics3", "smolvlm")
_QWEN = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
# In these models, images reach the text model only as embeddings, and its last states go straight to the head.
IMAGE_MODEL_TYPES = (*_TILED, *_QWEN, "gemma3", "llava", "llava_next")

Tensors = dict[str, torch.Tensor]


def two_way_tokens(config: Any) -> int:
    """Counts the tokens of an image if they all attend to each other, as in Gemma 3, and else returns 0."""
    return config.mm_tokens_per_image if config.model_type == "gemma3" else 0


def place_images(model: Any, ids: list[int], media: Tensors) -> PlacedImages:
    config = model.config
    places = [at for at, token in enumerate(ids) if token == config.image_token_id] if "pixel_values" in media else []
    # On a GPU, looking up an unknown token would end the process.
    if max(np.delete(ids, places), default=0) >= config.get_text_config(decoder=True).vocab_size:
        raise BadInput("the prompt spells a special token that this model has no embedding for")
    if "pixel_values" not in media:
        return PlacedImages()
    parts = _split(config, {name: each for name, each in media.items() if name not in PER_TOKEN}, len(places))
    # Gemma's processor lets a text spell the token that stands for a part of an image.
    if not places or sum(two_way_tokens(config) or count for _, count in parts) != len(places):
        raise BadInput("the prompt does not have exactly one place for each image")
    two_way = bool(two_way_tokens(config)) and "token_type_ids" in media
    ranges = pairwise(accumulate((count for _, count in parts), initial=0))
    images = tuple(
        PromptImage(places[start:end], _digest(inputs), inputs, two_way)
        for (inputs, _), (start, end) in zip(parts, ranges, strict=True)
    )
    if config.model_type not in _QWEN:
        return PlacedImages(images)
    tokens, grids = torch.tensor([ids]), media["image_grid_thw"]
    types = (tokens == config.image_token_id).int()
    positions, _ = model.base_model.get_rope_index(tokens, mm_token_type_ids=types, image_grid_thw=grids)
    return PlacedImages(images, positions[:, 0].int().numpy())


def _split(config: Any, media: Tensors, tokens: int) -> list[tuple[Tensors, int]]:
    """Returns the smallest inputs that the tower can run apart, each with its count of tokens."""
    pixels = media["pixel_values"]
    if config.model_type in _QWEN:
        grids = media["image_grid_thw"]
        patches, merged = grids.prod(1).tolist(), config.vision_config.spatial_merge_size**2
        return [
            ({"pixel_values": own, "image_grid_thw": grid[None]}, len(own) // merged)
            for own, grid in zip(pixels.split(patches), grids, strict=True)
        ]
    if "image_sizes" in media:  # Only the model knows how many tokens each of these images takes.
        return [(media, tokens)]
    axis = int(config.model_type in _TILED)
    count = pixels.shape[axis]
    return [({name: each.narrow(axis, at, 1) for name, each in media.items()}, tokens // count) for at in range(count)]


def _digest(inputs: Tensors) -> bytes:
    """Hashes all that the tower reads. The hash is cryptographic, so that no image can stand for another."""
    digest = hashlib.sha256()
    for name, each in sorted(inputs.items()):
        digest.update(f"{name} {each.dtype} {tuple(each.shape)}".encode())
        digest.update(each.contiguous().view(torch.uint8).numpy().data)
    return digest.digest()
