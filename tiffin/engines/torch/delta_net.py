"""Runs the Gated DeltaNet layers of Qwen3.5 and Qwen3-Next over a packed step, with each sequence's state in a slot."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.activations import ACT2FN

from tiffin.engines.cuda.transfers import Section, upload_sections
from tiffin.engines.generation.paged import PackedStep

_CLASSES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet", "Qwen3NextGatedDeltaNet")
_MAX_GATHERED_STATES = 64


class _EqualChunks(NamedTuple):
    rows: torch.Tensor  # The axes are chunk and token.
    sources: torch.Tensor
    targets: torch.Tensor


def delta_nets(model: Any) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__ in _CLASSES]


def state_bytes(model: Any) -> int:
    """Returns the size of one slot, with all layers."""
    return sum(each.nbytes for layer in delta_nets(model) for each in _new_slots(layer, 1, "meta"))


class DeltaNetStates:
    def __init__(self, model: Any, slots: int) -> None:
        self._device = model.device
        # A sequence that has no state yet reads slot -1, which stays zero.
        self._slots = {layer: _new_slots(layer, slots + 1, model.device) for layer in delta_nets(model)}
        for pair in self._slots.values():
            for each in pair:
                each[-1] = 0

    @contextmanager
    def running(self, step: PackedStep) -> Iterator[None]:
        """Makes the layers compute this step. Outside the block, they are the library's own."""
        groups = list(self._grouped(step)) if self._slots else []
        with ExitStack() as undo:
            for layer, (tails, states) in self._slots.items():
                layer.forward = partial(_mix, layer, tails, states, groups)
                undo.callback(delattr, layer, "forward")
            yield

    def _grouped(self, step: PackedStep) -> Iterator[_EqualChunks]:
        ends = step.counts.cumsum()
        for count in np.unique(step.counts).tolist():
            alike = np.flatnonzero(step.counts == count)
            for chunks in np.split(alike, range(_MAX_GATHERED_STATES, len(alike), _MAX_GATHERED_STATES)):
                columns = [(ends[chunks, None] + np.arange(-count, 0)).ravel(), *step.states[chunks].T]
                rows, sources, targets = upload_sections(list(map(Section, columns)), self._device, None)
                yield _EqualChunks(rows.long().view(-1, count), sources.long(), targets.long())


def _new_slots(layer: Any, count: int, device: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns room for the convolution's last inputs, and for each head's matrix."""
    dtype = layer.conv1d.weight.dtype
    return (
        torch.empty(count, layer.conv_kernel_size - 1, layer.conv_dim, device=device, dtype=dtype),
        torch.empty(count, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim, device=device, dtype=torch.float32),
    )


def _mix(
    layer: Any,
    tails: torch.Tensor,
    states: torch.Tensor,
    groups: list[_EqualChunks],
    hidden_states: torch.Tensor,
    **_: Any,
) -> torch.Tensor:
    library, heads = sys.modules[type(layer).__module__], layer.num_v_heads
    mixed, gates, strengths, rates = (each[0].flatten(1) for each in _project(layer, hidden_states))
    decays = -layer.A_log.float().exp() * torch.nn.functional.softplus(rates.float() + layer.dt_bias)
    taps, out = layer.conv1d.weight[:, 0].T.float(), torch.empty_like(gates, memory_format=torch.contiguous_format)
    for rows, sources, targets in groups:
        count, inputs = rows.shape[1], torch.cat([tails[sources], mixed[rows]], dim=1)
        tails[targets] = inputs[:, count:]
        convolved = sum(inputs[:, at : at + count] * tap for at, tap in enumerate(taps))
        parts = ACT2FN[layer.activation](convolved).to(mixed.dtype)
        queries, keys, values = parts.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=2)
        queries, keys = (
            each.unflatten(2, (layer.num_k_heads, -1)).repeat_interleave(heads // layer.num_k_heads, dim=2)
            for each in (queries, keys)
        )
        rule = library.torch_recurrent_gated_delta_rule if count == 1 else library.torch_chunk_gated_delta_rule
        read, states[targets] = rule(
            queries,
            keys,
            values.unflatten(2, (heads, -1)),
            g=decays[rows],
            beta=strengths[rows].sigmoid(),
            initial_state=states[sources],
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        out[rows] = read.flatten(2)
    normed = layer.norm(out.view(-1, layer.head_v_dim), gates.reshape(-1, layer.head_v_dim))
    return layer.out_proj(normed.view(1, len(out), -1))


def _project(layer: Any, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Returns the convolution's input, the output's gate, the strength of each write and the rate of decay."""
    if hasattr(layer, "in_proj_qkv"):
        return layer.in_proj_qkv(x), layer.in_proj_z(x), layer.in_proj_b(x), layer.in_proj_a(x)
    *qkv, gates, strengths, rates = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    return torch.cat([each.flatten(2) for each in qkv], dim=2), gates, strengths, rates
