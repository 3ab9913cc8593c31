"""How many tokens the key-value cache may hold."""

from typing import Any

import torch

from tiffin.engines.generation.blocks import BLOCK_TOKENS, blocks_for
from tiffin.engines.model import ModelSource
from tiffin.errors import StartupError
from tiffin.memory import usable_bytes

_MAX_DEFAULT_CPU_BYTES = 4 << 30


def cache_blocks(source: ModelSource, model: Any, positions: int) -> int:
    settings, config = source.settings, model.config.get_text_config(decoder=True)
    hidden, heads = getattr(config, "hidden_size", 1024), getattr(config, "num_attention_heads", 1) or 1
    key_heads, size = getattr(config, "num_key_value_heads", None) or heads, getattr(config, "head_dim", None)
    width = key_heads * (size or hidden // heads) if isinstance(key_heads, int) else hidden
    item = 4 if source.device == "cpu" else model.dtype.itemsize
    block_bytes = 2 * getattr(config, "num_hidden_layers", 1) * width * item * BLOCK_TOKENS
    budget = settings.tiffin_kv_cache_mb * 2**20 if settings.tiffin_kv_cache_mb else _default_bytes(source)
    if budget < 2 * block_bytes:
        raise StartupError(f"{settings.model_name} needs TIFFIN_KV_CACHE_MB of at least {2 * block_bytes / 2**20:.2g}")
    # Twice what the running sequences can fill leaves as much again for prefixes.
    return min(int(budget // block_bytes), 2 * max(16, settings.tiffin_max_batch_size) * blocks_for(positions))


def _default_bytes(source: ModelSource) -> float:
    if source.device.startswith("cuda"):
        sharers = -(-source.settings.workers // (1 if ":" in source.settings.hf_device else torch.cuda.device_count()))
        return 0.7 * torch.cuda.mem_get_info(source.device)[0] / sharers
    return min(usable_bytes() / 4 / source.settings.workers, _MAX_DEFAULT_CPU_BYTES)
