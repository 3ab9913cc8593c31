"""Puts a language model's packed step on the device."""

import numpy as np
import torch

from tiffin.engines.cuda.kernels.attention import BatchLayout, Heads, make_spans
from tiffin.engines.cuda.ops import DeviceBatch
from tiffin.engines.cuda.transfers import Section, upload_sections
from tiffin.engines.generation.paged import PackedStep

WORDS_PER_ROW = 32  # A fixed buffer needs this much for a row in each group of layers, besides its block table.


def decodes(step: PackedStep) -> bool:
    return len(step.ids) == len(step.counts) == len(step.wanted) and not step.images


def as_decode(step: PackedStep) -> PackedStep:
    """Gives each token of a draft a row of its own, which shares its sequence's block table.

    A layer writes all rows to the KV cache before any attends, so a row sees the tokens that were drafted before it.
    """
    starts = step.table_starts.repeat(step.counts)
    return step._replace(counts=np.ones_like(starts), lengths=step.positions + 1, table_starts=starts)


def upload_step(
    step: PackedStep, heads: Heads, like: torch.Tensor, rows: int = 0, fixed: torch.Tensor | None = None
) -> list[DeviceBatch]:
    """Uploads a step for `like`'s device and precision, and returns a batch for each group of layers.

    A decode step is padded to `rows` with rows that do nothing.
    """
    padding = np.zeros(max(0, rows - len(step.counts)), np.int32)
    starts, lengths = (np.concatenate([each, padding]) for each in (step.table_starts, step.lengths))
    counts, tile = np.concatenate([step.counts, padding + 1]), heads.tile_queries(like.dtype, decodes(step))
    # A chunk in the middle of a prompt wants no logits, but no kernel takes an empty batch.
    sections = [Section(step.ids, rows), Section(step.positions, rows), Section(step.wanted, max(1, rows))]
    sections.append(Section(step.images.horizons if step.images else ()))
    for group, slots in enumerate(step.slots):
        keys = (starts + group * step.tables.shape[1], 0 * lengths, lengths)
        sections += [Section(slots, rows, -1), Section(make_spans(counts, keys, heads.group, tile))]
    sections.append(Section(step.tables.ravel(), 1))  # Only the last section may change its size under a graph.
    ids, positions, wanted, horizons, *by_group, tables = upload_sections(sections, like.device, fixed)
    layout = BatchLayout(by_group[1], positions, tables, decodes(step), horizons if step.images else None)
    return [
        DeviceBatch(ids, positions, layout._replace(spans=spans), wanted, slots)
        for slots, spans in zip(by_group[::2], by_group[1::2], strict=True)
    ]


def fill_in_flight(ids: torch.Tensor, drawn: torch.Tensor) -> torch.Tensor:
    """Fills in the tokens that only the device knows yet. A failed draw gives token 0, whose output is never read."""
    return torch.where(ids < 0, drawn.index_select(0, (-1 - ids).clamp(min=0)).clamp(min=0), ids)
