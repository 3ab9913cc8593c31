"""Builds each path, or way to run a language model. A path that fails its check raises."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from tiffin.engines.architectures.families import describe_decoder
from tiffin.engines.architectures.spec import Spec, Unsupported
from tiffin.engines.cuda import support as cuda
from tiffin.engines.generation.batcher import Batcher, Sampler
from tiffin.engines.generation.blocks import BLOCK_TOKENS
from tiffin.engines.generation.check import DECODED, Reference, check_path, make_probe
from tiffin.engines.generation.general import GeneralBatcher
from tiffin.engines.generation.memory import cache_blocks, prefill_budget
from tiffin.engines.generation.paged import PagedBatcher, PagedNetwork
from tiffin.engines.generation.sampling import HostSampler
from tiffin.engines.generation.scheduler import StepScheduler
from tiffin.engines.generation.slots import SlotBatcher
from tiffin.engines.model import ModelSource
from tiffin.engines.tensors import ModelTensors
from tiffin.engines.torch.paged import TorchDecoder

logger = logging.getLogger(__name__)

_DEFAULT_POSITIONS = 8192  # This applies to a model that states no limit.
_INT8_TOLERANCE = 0.25
_GENERAL_TOLERANCES = {4: 1e-3, 2: 0.25}  # The key is the size of a weight in bytes.


@dataclass
class GenerationPath:
    model: Any
    batcher: Batcher
    context: int
    cache_tokens: int
    name: str
    engine: str = "torch"
    reason: str | None = None  # This says why no faster path serves.
    batching: str = "any"

    @property
    def vocabulary_size(self) -> int:
        return self.model.config.get_text_config(decoder=True).vocab_size


def native_path(source: ModelSource, model: Any, spec: Spec, reference: Reference) -> GenerationPath:
    from tiffin.engines.cpu.decoder import NativeDecoder

    blocks, context = _sizes(source, model)
    network = NativeDecoder(model, spec, blocks, source.threads, source.quantized)
    tolerance = _INT8_TOLERANCE if source.quantized else reference.tolerance
    batcher = _checked(source, network, HostSampler(), blocks, reference, tolerance)
    return GenerationPath(model, batcher, context, blocks * BLOCK_TOKENS, "native", "numba")


def torch_path(source: ModelSource, model: Any, reference: Reference, reason: str | None) -> GenerationPath:
    blocks, context = _sizes(source, model)
    batcher = _checked(source, TorchDecoder(model, blocks), HostSampler(), blocks, reference, reference.tolerance)
    return GenerationPath(model, batcher, context, blocks * BLOCK_TOKENS, "paged", "torch", reason)


def triton_path(source: ModelSource, model: Any, reference: Reference) -> GenerationPath:
    from tiffin.engines.cuda.decoder import CudaDecoder, decode_sizes
    from tiffin.engines.cuda.modules import TritonModules
    from tiffin.engines.cuda.weights import DeviceWeights

    sampler = _device_sampler(source, model)
    network: PagedNetwork
    reason: str | None
    try:
        cuda.require_supported(spec := describe_decoder(model.config.to_dict()))
    except Unsupported as error:
        (blocks, context), name, reason = _sizes(source, model), "paged", str(error)
        network = TritonModules(model, sampler.drawn, blocks)
    else:
        weights = DeviceWeights(spec, ModelTensors(model), model.device, model.dtype, stated_positions(model))
        (blocks, context), name, reason = _sizes(source, model), "native", None
        network = CudaDecoder(spec, weights, sampler.drawn, blocks, context)
    batcher = _checked(source, network, sampler, blocks, reference, reference.tolerance, overlaps=True)
    # Copies of one text end in turn, so that a step runs at each size that has a graph.
    sizes, most = decode_sizes(source.max_batch_size, model.device), source.max_batch_size
    ends = [1 + sum(size > copy for size in sizes) for copy in range(sizes[-1])]
    every_size = PagedBatcher(network, sampler, StepScheduler(blocks, most, most * len(reference.short.prompt)), True)
    check_path(every_size, [(reference.short, end) for end in ends], reference.tolerance, context)
    return GenerationPath(model, batcher, context, blocks * BLOCK_TOKENS, name, "triton", reason)


def general_path(source: ModelSource, model: Any, reason: str, tries_triton: bool = True) -> GenerationPath:
    sampler: Sampler = HostSampler()
    if tries_triton and cuda.wants_triton(source) and not source.settings.hf_device_map:
        try:
            cuda.prepare_triton(source)
            sampler = _device_sampler(source, model)
        except Exception as error:
            reason = f"{reason}, and {cuda.fall_back_to_torch(source, error)}"
    blocks, context = _sizes(source, model)
    filler = max(0, getattr(model.generation_config, "pad_token_id", None) or 0)
    batcher = GeneralBatcher(model, sampler, filler, blocks * BLOCK_TOKENS, context, source.max_batch_size)
    for batching, lengths in (("any", (12, 5)), ("equal", (5, 5)), ("none", ())):
        batcher.batching = batching
        try:
            cases = [(make_probe(model, length, 3, seed, in_float32=False), 3) for seed, length in enumerate(lengths)]
            check_path(batcher, cases, _GENERAL_TOLERANCES.get(model.dtype.itemsize, 0.25), context)
            break
        except Exception:
            logger.debug("A batch failed its check", exc_info=True)
    return GenerationPath(model, batcher, context, blocks * BLOCK_TOKENS, "general", "torch", reason, batcher.batching)


def compiled_path(source: ModelSource, config: Any) -> GenerationPath:
    from tiffin.engines.neuron.language import open_language_model

    compiled, model = open_language_model(source, config)
    shape = compiled.neuron_config
    rows, context = shape.batch_size, min(shape.sequence_length, shape.max_context_length)
    batcher = SlotBatcher(compiled, rows, config.get_text_config(decoder=True).vocab_size)
    return GenerationPath(model, batcher, context, rows * context, "compiled")


def stated_positions(model: Any) -> int:
    config = model.config.get_text_config(decoder=True)
    stated = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len", "context_length"))
    return next((each for each in stated if isinstance(each, int) and each > 0), _DEFAULT_POSITIONS)


def _sizes(source: ModelSource, model: Any) -> tuple[int, int]:
    """Returns the blocks of the cache, and the tokens that one sequence may have."""
    positions = stated_positions(model)
    blocks = cache_blocks(source, model, positions)
    if (capacity := blocks * BLOCK_TOKENS) < positions:
        logger.warning("The cache holds %d of the model's %d positions; raise TIFFIN_KV_CACHE_MB", capacity, positions)
    return blocks, min(capacity, positions)


def _device_sampler(source: ModelSource, model: Any) -> Any:
    from tiffin.engines.cuda.sampler import DeviceSampler

    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    sampler = DeviceSampler(vocabulary, source.max_batch_size, torch.device(source.device))
    sampler.check()
    return sampler


def _checked(
    source: ModelSource,
    network: PagedNetwork,
    sampler: Sampler,
    blocks: int,
    reference: Reference,
    tolerance: float,
    overlaps: bool = False,
) -> PagedBatcher:
    """Returns a batcher after a check that prefills long prompts in chunks that end inside a block, beside a decode."""
    most, chunk = source.max_batch_size, len(reference.probes[-1].prompt) // 2 | 1
    trial = PagedBatcher(network, sampler, StepScheduler(blocks, most, min(chunk, prefill_budget(source))), overlaps)
    check_path(trial, [(probe, DECODED) for probe in reference.probes], tolerance, blocks * BLOCK_TOKENS)
    return PagedBatcher(network, sampler, StepScheduler(blocks, most, prefill_budget(source)), overlaps)
