"""Shares the NeuronCores among the workers. A core belongs to one process."""

from pathlib import Path

from tiffin.config.settings import Settings

_CORES_PER_CHIP = 2


def visible_cores(settings: Settings) -> list[int]:
    if not settings.neuron_rt_visible_cores:
        return list(range(_CORES_PER_CHIP * len(list(Path("/dev").glob("neuron[0-9]*")))))
    spans = (list(map(int, span.split("-"))) for span in settings.neuron_rt_visible_cores.split(","))
    return sorted({core for span in spans for core in range(span[0], span[-1] + 1)})


def worker_cores(settings: Settings, worker: int) -> list[int]:
    """Returns a worker's cores, or none if there are too few. Shares are equal, so one compiled model suits all."""
    cores = visible_cores(settings)
    share = len(cores) // settings.workers
    return cores[worker * share : (worker + 1) * share]


def own_cores(settings: Settings, worker: int) -> str:
    """Returns a worker's cores as a value for NEURON_RT_VISIBLE_CORES."""
    cores = worker_cores(settings, worker)
    if len(cores) > 1 and cores[-1] - cores[0] == len(cores) - 1:
        return f"{cores[0]}-{cores[-1]}"
    return ",".join(map(str, cores))
