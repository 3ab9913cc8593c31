"""Copies between the host and the device that never wait for the device's work."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

_ALIGNED_WORDS = 4  # Triton would compile a kernel anew for a pointer that is not a multiple of 16 bytes.


class Section(NamedTuple):
    """An array of whole numbers, filled up to a size that a graph has fixed."""

    values: Any
    size: int = 0
    filler: int = 0


def upload(array: Any, target: torch.Tensor) -> torch.Tensor:
    """Queues a copy to the target. This is safe, because torch reuses pinned memory only once the copy is done."""
    host = torch.from_numpy(array)
    return target.copy_(host.pin_memory() if target.is_cuda else host, non_blocking=True)


def upload_sections(
    sections: Sequence[Section], device: torch.device, fixed: torch.Tensor | None
) -> list[torch.Tensor]:
    """Uploads the sections in one copy, to `fixed` if it is given. Sections of the same sizes get the same places."""
    sizes = [max(each.size, len(each.values)) for each in sections]
    rooms = [size + -size % _ALIGNED_WORDS for size in sizes]
    host, starts = np.empty(sum(rooms), np.int32), np.cumsum([0, *rooms]).tolist()
    for (values, _, filler), start, room in zip(sections, starts, rooms, strict=False):
        host[start : start + len(values)] = values
        host[start + len(values) : start + room] = filler
    whole = upload(
        host, torch.empty(len(host), dtype=torch.int32, device=device) if fixed is None else fixed[: len(host)]
    )
    return [whole[start : start + size] for start, size in zip(starts, sizes, strict=False)]


def download(*tensors: torch.Tensor) -> Callable[[], list[Any]]:
    """Returns a function that waits for these copies alone, and not for the work that is queued after them."""
    copies = [each.to("cpu", non_blocking=True, copy=True) for each in tensors]
    done = torch.cuda.current_stream(tensors[0].device).record_event() if tensors[0].is_cuda else None

    def wait() -> list[Any]:
        if done:
            done.synchronize()
        return [each.numpy() for each in copies]

    return wait
