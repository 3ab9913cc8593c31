"""Puts a language model's packed step on the device."""

import numpy as np
import torch

from tiffin.engines.cuda.kernels.attention import BatchLayout, Heads, make_spans
from tiffin.engines.cuda.ops import DeviceBatch
from tiffin.engines.cuda.transfers import Section, upload_sections
from tiffin.engines.generation.paged import PackedStep

WORDS_PER_ROW = 32  # A fixed buffer needs this much for a row, with its alignment and without its block table.


def decodes(step: PackedStep) -> bool:
    return len(step.ids) == len(step.counts) == len(step.wanted)


def upload_step(
    step: PackedStep, heads: Heads, like: torch.Tensor, rows: int = 0, fixed: torch.Tensor | None = None
) -> DeviceBatch:
    """Uploads a step for `like`'s device and precision. A decode step is padded to `rows` with rows that do nothing."""
    padding = np.zeros(max(0, rows - len(step.counts)), np.int32)
    starts, lengths = (np.concatenate([each, padding]) for each in (step.table_starts, step.lengths))
    tile = heads.tile_queries(like.dtype, decodes(step))
    spans = make_spans(np.concatenate([step.counts, padding + 1]), (starts, 0 * lengths, lengths), heads.group, tile)
    sections = [Section(step.ids, rows), Section(step.positions, rows), Section(step.slots, rows, -1), Section(spans)]
    # A chunk in the middle of a prompt wants no logits, but no kernel takes an empty batch.
    sections += [Section(step.wanted, max(1, rows)), Section(step.tables, 1)]
    ids, positions, slots, on_device, wanted, tables = upload_sections(sections, like.device, fixed)
    return DeviceBatch(ids, positions, BatchLayout(on_device, positions, tables, decodes(step)), wanted, slots)


def fill_in_flight(ids: torch.Tensor, drawn: torch.Tensor) -> torch.Tensor:
    """Fills in the tokens that only the device knows yet. A failed draw gives token 0, whose output is never read."""
    return torch.where(ids < 0, drawn.index_select(0, (-1 - ids).clamp(min=0)).clamp(min=0), ids)
