"""Runs a described language model on the device: decode steps as graphs, and steps with prefill a launch at a time."""

from functools import partial

import numpy as np
import torch

from tiffin.engines.architectures.forward import forward
from tiffin.engines.architectures.spec import Dense, Spec
from tiffin.engines.cuda.graphs import Graphs
from tiffin.engines.cuda.ops import CudaOps, DeviceBatch, heads_of
from tiffin.engines.cuda.steps import WORDS_PER_ROW, as_decode, decodes, fill_in_flight, upload_step
from tiffin.engines.cuda.transfers import Section, upload_sections
from tiffin.engines.cuda.weights import DeviceWeights
from tiffin.engines.generation.blocks import BLOCK_TOKENS, blocks_for
from tiffin.engines.generation.layout import CacheLayout
from tiffin.engines.generation.paged import PackedImages, PackedStep

_MAX_GRAPH_ROWS = 512
_MAX_INTERPRETED_GRAPH_ROWS = 4  # The start checks each size, and the interpreter is slow.


def decode_sizes(max_running: int, device: torch.device) -> list[int]:
    most = min(max_running, _MAX_GRAPH_ROWS if device.type == "cuda" else _MAX_INTERPRETED_GRAPH_ROWS)
    return [*(size for size in (1, 2, 4, 8, *range(16, most, 16)) if size < most), most]


class CudaDecoder:
    def __init__(
        self, spec: Spec, weights: DeviceWeights, drawn: torch.Tensor, layout: CacheLayout, context: int
    ) -> None:
        """`drawn` is where the sampler leaves its tokens, with a place for each sequence that may run."""
        (head,), device = spec.head.steps, weights.device
        assert isinstance(head, Dense)
        self._spec, self._weights, self._drawn = spec, weights, drawn
        self._heads = heads = heads_of(spec.layers[0].mixer)
        shape = (2, layout.blocks * BLOCK_TOKENS, heads.kv * heads.size)
        by_place = [torch.empty(shape, device=device, dtype=weights.dtype) for _ in range(layout.depth)]
        places = [place for _, place in sorted(layout.places.items())]
        self._groups, self._cache = [group for group, _ in places], [by_place[place] for _, place in places]
        self._sizes = sizes = decode_sizes(len(drawn), device)
        self._inputs = drawn.new_zeros(sizes[-1] * len(layout.groups) * (WORDS_PER_ROW + blocks_for(context)))
        self._logits = torch.empty(sizes[-1], len(weights.of_part(head)[0]), device=device)
        self._graphs = Graphs(device)
        none, by_group = np.zeros(0, np.int32), np.zeros((len(layout.groups), 0), np.int32)
        nothing = PackedStep(none, none, by_group, none, none, none, by_group, none, none)
        for rows in reversed(sizes):
            self._graphs.capture(rows, partial(self._decode, self._upload(nothing, rows)))

    def forward(self, step: PackedStep) -> torch.Tensor:
        count = len(step.wanted)
        wants_all = count == len(step.ids) and not step.images
        if wants_all and (rows := next((size for size in self._sizes if size >= count), 0)):
            self._upload(step if decodes(step) else as_decode(step), rows)
            return self._graphs.replay(rows)[:count]
        return self._run(upload_step(step, self._heads, self._cache[0]), step.images)[:count]

    def _upload(self, step: PackedStep, rows: int) -> list[DeviceBatch]:
        return upload_step(step, self._heads, self._cache[0], rows, self._inputs)

    def _decode(self, batches: list[DeviceBatch]) -> torch.Tensor:
        """Runs a decode step. All graphs share one buffer of logits, which would otherwise be most of their memory."""
        return self._logits[: len(batches[0].ids)].copy_(self._run(batches))

    def _run(self, batches: list[DeviceBatch], images: PackedImages | None = None) -> torch.Tensor:
        batch = batches[0]._replace(ids=fill_in_flight(batches[0].ids, self._drawn))
        if images:
            embedded = CudaOps(self._weights, batch).embed(self._spec.embeddings).values
            (places,) = upload_sections([Section(images.places)], embedded.device, None)
            rows = torch.cat(images.rows).to(embedded.dtype)
            batch = batch._replace(embedded=embedded.index_copy_(0, places.long(), rows))
        ops = CudaOps(self._weights, batch, self._cache, [batches[group] for group in self._groups])
        return forward(self._spec, ops, wanted_only=not batch.layout.decodes).values
