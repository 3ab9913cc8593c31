"""Captures passes over fixed buffers as CUDA graphs, so that a whole pass costs the host one launch."""

from collections.abc import Callable

import torch

from tiffin.engines.lost_device import abandon_device

Pass = Callable[[], torch.Tensor]


class Graphs:
    """A set of graphs that share memory, so an output must be used, or its copy queued, before the next replay.

    Under Triton's interpreter nothing is captured, and a replay runs the same function over the same buffers.
    """

    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._passes: dict[int, Pass] = {}

    def capture(self, size: int, run: Pass) -> None:
        """Captures a pass. Call it for the largest size first, so that the others fit into that one's memory."""
        self._passes[size] = run if self._pool is None else self._captured(run)

    def replay(self, size: int) -> torch.Tensor:
        return self._passes[size]()

    def _captured(self, run: Pass) -> Pass:
        run()  # This warm-up is needed because Triton's compiler and cuBLAS's first call cannot be captured.
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
                output = run()
        except Exception as error:  # A failure may leave torch's stream and allocator in the middle of the capture.
            abandon_device(error)

        def replay() -> torch.Tensor:
            graph.replay()
            return output

        return replay
