"""Plans which items form a batch. It knows sizes and keys, not tensors."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise


@dataclass(frozen=True)
class Costs:
    """What a forward pass costs on a device, in tokens."""

    token_budget: int  # A batch holds this many, padding included. A longer item runs alone.
    pass_overhead: int  # Starting a forward pass takes as long as computing this many tokens.
    # The runner waits for callers to come back if a batch takes far longer than that, and a row adds little.
    lingers: bool = False
    # A round needs enough items for sorting to pay, and few enough that a newcomer soon has its turn.
    passes_per_round: int = 4
    pads: bool = True
    fixed_rows: int | None = None  # A compiled model always computes this many rows.


# A CPU is saturated by a few hundred tokens, so padding is its main loss, and more would leave its caches.
# A GPU is the other way round.
CPU_COSTS = Costs(token_budget=512, pass_overhead=24, passes_per_round=8)
PACKED_COSTS = replace(CPU_COSTS, pads=False)
GPU_COSTS = Costs(token_budget=16384, pass_overhead=1024)
PACKED_GPU_COSTS = replace(GPU_COSTS, pads=False, passes_per_round=1)


def slow_costs(device: str) -> Costs:
    """Returns the costs of batches that take a good part of a second or more: images, sound and generation."""
    budget = 8192 if device == "cpu" else 65536
    return Costs(budget, pass_overhead=budget // 8, lingers=True, passes_per_round=1)


def fixed_costs(rows: int, own: Costs, length: int) -> Costs:
    """Returns the costs of a compiled model. Every batch costs the same there, so the fewest are best."""
    budget = rows * (length or own.token_budget)
    return Costs(budget, budget, own.lingers, own.passes_per_round, fixed_rows=rows)


def plan_batches(sizes: Sequence[int], keys: Sequence[Hashable], costs: Costs, max_items: int) -> list[list[int]]:
    """Groups item indices into batches, shortest first, at the least total of padded tokens and overhead."""
    max_items = min(max_items, costs.fixed_rows or max_items)
    cuts = _cheapest_cuts if costs.pads else _fullest_cuts
    compatible = defaultdict(list)
    for index in sorted(range(len(sizes)), key=sizes.__getitem__):
        compatible[keys[index]].append(index)
    batches = [
        group[cut] for group in compatible.values() for cut in cuts([sizes[index] for index in group], costs, max_items)
    ]
    return sorted(batches, key=lambda batch: sizes[batch[-1]])


def _fullest_cuts(sizes: list[int], costs: Costs, max_items: int) -> list[slice]:
    starts, tokens = [0], 0
    for at, size in enumerate(sizes):
        if at > starts[-1] and (tokens + size > costs.token_budget or at - starts[-1] == max_items):
            starts.append(at)
            tokens = 0
        tokens += size
    return [slice(*ends) for ends in pairwise([*starts, len(sizes)])]


def _cheapest_cuts(ascending: list[int], costs: Costs, max_items: int) -> list[slice]:
    # least[n] is the cost of the first n items, and starts[n] is where their last batch starts.
    least, starts = [0], [0]
    for end, longest in enumerate(ascending, 1):
        room = max(1, min(max_items, costs.token_budget // max(1, longest)))
        cost, start = min((least[at] + (end - at) * longest, -at) for at in range(max(0, end - room), end))
        least.append(cost + costs.pass_overhead)
        starts.append(-start)

    cuts = []
    end = len(ascending)
    while end:
        cuts.append(slice(starts[end], end))
        end = starts[end]
    return cuts[::-1]
