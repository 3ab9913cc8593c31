"""Decides how many tokens the KV cache may hold, and how many a step may prefill or draft."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tiffin.engines.architectures.spec import Spec
from tiffin.engines.generation.blocks import BLOCK_TOKENS
from tiffin.engines.generation.drafts import Drafter, NgramDrafter, StepCosts
from tiffin.engines.generation.holdings import SLOTS_PER_SEQUENCE
from tiffin.engines.generation.layout import CacheLayout, group_layers
from tiffin.engines.generation.path import stated_positions
from tiffin.engines.model import ModelSource
from tiffin.errors import StartupError
from tiffin.system.memory import usable_bytes

logger = logging.getLogger(__name__)

# A CPU is no faster on a larger prefill, and each prefilled token delays every stream's next token.
_CPU_PREFILL_TOKENS = 64
_GPU_PREFILL_TOKENS = 2048

_CPU_COSTS = StepCosts(fixed_tokens=7, least_probability=0.2, max_tokens=24)
# A step with a draft does not overlap the next one, so a GPU takes only likely tokens, though it has room for more.
_GPU_COSTS = StepCosts(fixed_tokens=64, least_probability=0.5, max_tokens=64)

_MAX_DEFAULT_CPU_BYTES = 4 << 30
_GPU_SHARE = 0.85  # The rest is for CUDA graphs, beam searches and fragments.
_GPU_SHARE_AMONG_MODELS = 0.7  # A model that loads later needs room for its weights.
_BYTES_PER_LOGIT = 16  # A logit is held in half precision, in float32, and twice more for logprobs.
_BYTES_PER_PREFILL_FEATURE = 64  # This covers the widest activations, which are those of the MLP.


def prefill_budget(source: ModelSource) -> int:
    return _CPU_PREFILL_TOKENS if source.device == "cpu" else _GPU_PREFILL_TOKENS


def drafter(source: ModelSource) -> Drafter | None:
    if not source.settings.tiffin_speculate:
        return None
    if source.device == "cpu":
        return NgramDrafter(_CPU_COSTS)
    return NgramDrafter(_GPU_COSTS._replace(max_tokens=min(_GPU_COSTS.max_tokens, source.max_batch_size)))


def kv_width(config: Any) -> int:
    """Counts the features of one token's keys in the widest layer."""
    if getattr(config, "is_heterogeneous", False):
        return max(map(kv_width, config.per_layer_config))
    hidden, heads = getattr(config, "hidden_size", 1024), getattr(config, "num_attention_heads", 1) or 1
    kv_heads, size = getattr(config, "num_key_value_heads", None) or heads, getattr(config, "head_dim", None)
    return kv_heads * (size or hidden // heads) if isinstance(kv_heads, int) else hidden


def windows_of(spec: Spec) -> dict[int, int | None]:
    return {at: layer.mixer.back for at, layer in enumerate(spec.layers)}


def plan_cache(source: ModelSource, model: Any, backs: Mapping[int, int | None], state_bytes: int = 0) -> CacheLayout:
    """Divides the budget. `backs` has the window of each attention layer, and `state_bytes` is one slot's size."""
    from tiffin.engines.generation.images import two_way_tokens

    config, item = model.config.get_text_config(decoder=True), 4 if source.device == "cpu" else model.dtype.itemsize
    sizes = stated_positions(model), kv_width(config) * item, two_way_tokens(model.config), state_bytes
    return _divided(source, _budget(source, config), backs, *sizes)


def plan_native_cache(source: ModelSource, spec: Spec, positions: int) -> CacheLayout:
    """Does the same on a CPU, for a text model that only a description tells of."""
    attention = spec.layers[0].mixer
    key_bytes = 4 * attention.kv_heads * attention.head_size
    return _divided(source, _budget(source, None), windows_of(spec), positions, key_bytes, 0, 0)


def _divided(
    source: ModelSource,
    budget: float,
    backs: Mapping[int, int | None],
    positions: int,
    key_bytes: int,
    unsplit_tokens: int,
    state_bytes: int,
) -> CacheLayout:
    settings = source.settings
    groups = group_layers({at: None if back is None or back + 1 >= positions else back for at, back in backs.items()})
    layout = CacheLayout(0, groups, max(prefill_budget(source), unsplit_tokens))
    block_bytes = 2 * layout.depth * key_bytes * BLOCK_TOKENS
    if budget < (least := 2 * len(groups) * block_bytes + (SLOTS_PER_SEQUENCE + 1) * state_bytes):
        raise StartupError(f"{settings.model_name} needs TIFFIN_KV_CACHE_MB of at least {least / 2**20:.3g}")
    # Twice what the running sequences can fill leaves as much again for prefixes.
    sequences, states = 2 * max(16, source.max_batch_size), 0
    if state_bytes:  # States take up to half of the budget, and one more slot holds the state of no tokens.
        states = min(SLOTS_PER_SEQUENCE + int((budget - least) / 2 // state_bytes), 2 * sequences)
        budget -= (states + 1) * state_bytes
    blocks = min(int(budget // block_bytes), sequences * layout.blocks_needed(positions))
    layout = replace(layout, blocks=blocks, states=states)
    if (context := layout.longest(positions)) < positions:
        logger.warning("The cache holds %d of the model's %d positions; raise TIFFIN_KV_CACHE_MB", context, positions)
    return layout


def _budget(source: ModelSource, config: Any) -> float:
    settings = source.settings
    if settings.tiffin_kv_cache_mb:
        return settings.tiffin_kv_cache_mb * 2**20
    if not source.device.startswith("cuda"):
        return min(usable_bytes() / 4 / settings.workers, _MAX_DEFAULT_CPU_BYTES)

    import torch

    torch.cuda.empty_cache()  # What torch keeps for reuse does not count as free.
    sharers = -(-settings.workers // (1 if ":" in settings.hf_device else torch.cuda.device_count()))
    share = _GPU_SHARE_AMONG_MODELS if settings.tiffin_models else _GPU_SHARE
    usable = share * torch.cuda.mem_get_info(source.device)[0] / sharers
    step = source.max_batch_size * config.vocab_size * _BYTES_PER_LOGIT
    step += _GPU_PREFILL_TOKENS * getattr(config, "hidden_size", 1024) * _BYTES_PER_PREFILL_FEATURE
    return max(usable - step, usable / 2)  # On a full card, steps shrink to fit what is left.
