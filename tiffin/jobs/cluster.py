"""Answers a job's rows on a Ray cluster. Only the driver reads and writes files, so no disk need be shared."""

import logging
import os
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tiffin.config.settings import Settings
from tiffin.errors import StartupError, one_line
from tiffin.jobs.fingerprint import Fingerprint
from tiffin.jobs.in_flight import Answers, InFlightRows, Numbered, Save, take
from tiffin.jobs.local import ModelThread

_BLOCK_ROWS = 256
_BLOCKS_AT_ONCE = 2  # With two blocks at once, an actor's batch stays full while one block's last rows finish.


class _Actor:
    def __init__(self, settings: Settings) -> None:
        try:
            self._thread = ModelThread(settings)
            self._loaded: Fingerprint | StartupError = self._thread.model.fingerprint()
        except StartupError as error:  # If this were raised, Ray would restart the actor for ever.
            self._loaded = error

    def __call__(self, table: Any) -> Any:
        return _table([self._answer(pickle.loads(block)) for block in table["block"].to_pylist()])

    def _answer(self, rows: list[Numbered]) -> tuple[Fingerprint | StartupError, Answers]:
        answers: Answers = []

        async def keep(some: Answers) -> None:
            answers.extend(some)

        try:
            if isinstance(self._loaded, Fingerprint):
                model = self._thread.model
                self._thread.run(InFlightRows(model.answer, keep, model.window).run(iter(rows)))
        except StartupError as error:
            return error, []
        return self._loaded, answers


def _table(blocks: list[Any]) -> Any:
    import pyarrow

    return pyarrow.table({"block": pyarrow.array(map(pickle.dumps, blocks), pyarrow.large_binary())})


@dataclass
class RayAnswerer:
    settings: Settings
    address: str
    actors: int | None

    def __call__(self, rows: Iterator[Numbered], loaded: Callable[[Fingerprint], None], save: Save) -> None:
        try:
            import ray
            import ray.data
        except ImportError:
            raise StartupError("--ray needs the extra: pip install 'tiffin[ray]', here and on every node") from None
        try:
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")  # This applies to a cluster that we start.
            ray.init(self.address, logging_level=logging.ERROR, include_dashboard=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise StartupError(f"cannot join the Ray cluster at {self.address}: {one_line(error)}") from None
        try:
            answered = self._answered(ray, rows)
            for table in answered.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                for model, answers in map(pickle.loads, table["block"].to_pylist()):
                    if isinstance(model, StartupError):
                        raise model
                    loaded(model)
                    save(answers)
        except ray.exceptions.RayError as error:
            raise StartupError(f"Ray gave up, and the same command resumes: {one_line(error)}") from None
        finally:
            ray.shutdown()

    def _answered(self, ray: Any, rows: Iterator[Numbered]) -> Any:
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        actors, cpus, gpus = self._actor_resources([node["Resources"] for node in ray.nodes() if node["Alive"]])
        settings = self.settings.model_copy(update={"omp_num_threads": max(1, int(cpus))})
        # The object store spills to disk what does not fit. With no rows left, an empty block gets the model checked.
        blocks = [ray.put(_table([block])) for block in iter(lambda: take(rows, _BLOCK_ROWS), [])]
        blocks = blocks or [ray.put(_table([[]]))]
        size = min(actors, len(blocks))
        # By default, Ray restarts a dead actor and retries its blocks without limit.
        pool = ray.data.ActorPoolStrategy(
            min_size=1,
            max_size=size,
            initial_size=size,
            max_concurrent_calls_per_actor=_BLOCKS_AT_ONCE,
            enable_true_multi_threading=True,  # Without it, Ray still calls the actor with one block at a time.
        )
        return ray.data.from_arrow_refs(blocks).map_batches(
            _Actor,
            fn_constructor_args=(settings,),
            batch_size=None,
            batch_format="pyarrow",
            compute=pool,
            num_cpus=cpus,
            num_gpus=gpus,
        )

    def _actor_resources(self, nodes: list[dict[str, float]]) -> tuple[int, float, int]:
        """Returns the actor count (by default one for each GPU, or else each node), and each one's CPUs and GPUs."""
        gpus = self.settings.hf_device != "cpu" and any(node.get("GPU") for node in nodes)
        nodes = [node for node in nodes if node.get("CPU") and (node.get("GPU") or not gpus)]
        if not nodes:
            raise StartupError("the Ray cluster has no node with CPUs to work on")
        actors = self.actors or int(sum(node["GPU"] if gpus else 1 for node in nodes))
        for cpus in range(int(min(node["CPU"] for node in nodes)), 0, -1):
            if sum(min(node["CPU"] // cpus, node["GPU"] if gpus else actors) for node in nodes) >= actors:
                return actors, cpus, int(gpus)
        raise StartupError(f"the Ray cluster has no room for {actors} actors")
