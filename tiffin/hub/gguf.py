"""Picks the GGUF file that a model's name asks for, as llama.cpp does."""

import re
from collections.abc import Collection
from pathlib import Path

from tiffin.errors import StartupError
from tiffin.hub.files import has_weights

GGUF_INDEX = "gguf-tensors.json"  # This file marks a folder that has been made from a GGUF file.

_DEFAULT_QUANTIZATION = "Q4_K_M"
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"mmproj|imatrix", re.IGNORECASE)  # These are a vision tower, and a quantizer's statistics.


def split_quantization(model_id: str) -> tuple[str, str]:
    """Splits `repo:Q4_K_M`. A path that exists keeps its colon."""
    name, _, quantization = model_id.rpartition(":")
    is_tagged = name and re.fullmatch(r"[\w-]+", quantization) and not Path(model_id).exists()
    return (name, quantization) if is_tagged else (model_id, "")


def pick_gguf(names: Collection[str], quantization: str, model_name: str) -> str | None:
    """Returns the file to serve, or the first of its shards. None means that the model has ordinary weights."""
    files = sorted(name for name in names if name.lower().endswith(".gguf") and not _NOT_A_MODEL.search(name))
    firsts = sorted({shards_of(name)[0] for name in files})
    if GGUF_INDEX in names or (not quantization and (has_weights(names) or not firsts)):
        return None
    if not quantization and len(firsts) == 1:
        return firsts[0]
    ending = re.compile(rf"(^|[-._/]){re.escape(quantization or _DEFAULT_QUANTIZATION)}\.gguf$", re.IGNORECASE)
    found = [name for name in firsts if ending.search(_SHARD.sub("", name))]
    if len(found) == 1:
        return found[0]
    if not firsts:
        raise StartupError(f"{model_name} names a quantization, and has no GGUF file")
    lack = "several GGUF files" if found or not quantization else f"no GGUF file for {quantization}"
    raise StartupError(f"{model_name} has {lack}; put a colon and the end of one's name after it: {', '.join(firsts)}")


def shards_of(name: str) -> list[str]:
    """Returns the names of all the parts of a file that llama.cpp has split."""
    if not (found := _SHARD.search(name)):
        return [name]
    return [_SHARD.sub(f"-{number:05}-of-{found[2]}", name) for number in range(1, max(1, int(found[2])) + 1)]
