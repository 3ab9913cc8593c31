"""Opens the native path of a model that an earlier start has checked. This imports no torch."""

from typing import Any

from tiffin.engines.cpu.decoder import NativeDecoder
from tiffin.engines.exports.checkpoint import CheckpointTensors
from tiffin.engines.exports.checks import PassedCheck
from tiffin.engines.generation.memory import drafter, plan_native_cache, prefill_budget
from tiffin.engines.generation.paged import PagedBatcher
from tiffin.engines.generation.path import GenerationPath, LanguageFacts
from tiffin.engines.generation.sampling import HostSampler
from tiffin.engines.generation.scheduler import StepScheduler
from tiffin.engines.gguf.tensors import GgufTensors, is_gguf
from tiffin.engines.model import ModelSource


class ReopenedModel:
    def __init__(self, source: ModelSource, passed: PassedCheck) -> None:
        (spec,), facts = passed.specs, LanguageFacts(**passed.facts)
        layout, folder = plan_native_cache(source, spec, facts.positions), source.weights
        tensors = GgufTensors(folder) if is_gguf(folder) else CheckpointTensors(folder, passed.places)
        self._source, self._spec = source, spec
        self._network = NativeDecoder(tensors, spec, layout, source.threads, source.bits)
        scheduler = StepScheduler(layout, source.max_batch_size, prefill_budget(source), drafter(source))
        batcher, context = PagedBatcher(self._network, HostSampler(), scheduler), layout.longest(facts.positions)
        self.path = GenerationPath(None, facts, batcher, context, max(context, layout.tokens), "native", "numba")

    def load_library_model(self) -> Any:
        """Loads the model that beam search and the like need. It computes from the weights that are packed already."""
        from tiffin.engines.generation.load import load_as_stored

        self._network.share_weights(model := load_as_stored(self._source, None, self._spec))
        return model
