"""Reads the options of transformers' `generate`. This imports no torch."""

from collections.abc import Callable
from typing import Any

from tiffin.errors import BadInput

# If any of these settings is on, the library's own search runs.
OTHER_SETTINGS = (
    "do_sample", "encoder_no_repeat_ngram_size", "encoder_repetition_penalty", "guidance_scale", "num_beam_groups",
    "penalty_alpha", "stop_strings", "cache_implementation", "max_time",
)  # fmt: skip


def is_off(name: str, value: Any) -> bool:
    """Says whether a setting of `generate` has no effect."""
    if value is None or name.endswith("threshold"):
        return value is None
    return bool(value == (1 if name.endswith(("repetition_penalty", "groups", "scale")) else 0))


def listed(ids: int | list[int] | None) -> list[int]:
    """Returns a setting such as `eos_token_id` as a list, whether it is None, one id or several."""
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


def require_consistent(setting: Callable[[str], Any]) -> None:
    """Refuses options that are each in range, and that `generate` cannot combine."""
    beams, sequences = setting("num_beams") or 1, setting("num_return_sequences") or 1
    if sequences > beams and (beams > 1 or not setting("do_sample")):
        raise BadInput(f"num_return_sequences={sequences} needs as many num_beams, or do_sample with one beam")
    for name in ("forced_bos_token_id", "forced_eos_token_id"):
        if (forced := set(listed(setting(name)))) and forced <= set(setting("suppress_tokens") or ()):
            raise BadInput(f"{name} forces a token that suppress_tokens forbids")
