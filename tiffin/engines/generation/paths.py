"""Builds each path, or way to run a language model. A path that fails its check raises."""

import logging
from dataclasses import replace
from typing import Any

import torch

from tiffin.engines.architectures.spec import Spec, Unsupported
from tiffin.engines.cuda import support as cuda
from tiffin.engines.generation.batcher import Sampler
from tiffin.engines.generation.blocks import BLOCK_TOKENS
from tiffin.engines.generation.check import DECODED, Reference, check_path, make_probe
from tiffin.engines.generation.drafts import Drafter
from tiffin.engines.generation.general import GeneralBatcher
from tiffin.engines.generation.layout import CacheLayout
from tiffin.engines.generation.memory import drafter, plan_cache, prefill_budget, windows_of
from tiffin.engines.generation.paged import PagedBatcher, PagedNetwork
from tiffin.engines.generation.path import GenerationPath, LanguageFacts, stated_positions
from tiffin.engines.generation.reasons import describe_text_model
from tiffin.engines.generation.sampling import HostSampler
from tiffin.engines.generation.scheduler import StepScheduler
from tiffin.engines.generation.slots import SlotBatcher
from tiffin.engines.generation.tower import ImageTower
from tiffin.engines.gguf.tensors import GgufTensors, is_gguf
from tiffin.engines.model import ModelSource
from tiffin.engines.probes import QUANTIZED_TOLERANCES
from tiffin.engines.tensors import ModelTensors
from tiffin.engines.torch.delta_net import state_bytes
from tiffin.engines.torch.modules import attention_windows
from tiffin.engines.torch.paged import TorchDecoder
from tiffin.engines.torch.text_part import text_part

logger = logging.getLogger(__name__)

_GENERAL_TOLERANCES = {4: 1e-3, 2: 0.25}  # The key is the size of a weight in bytes.


def native_path(source: ModelSource, model: Any, spec: Spec, reference: Reference) -> GenerationPath:
    from tiffin.engines.cpu.decoder import NativeDecoder

    layout = plan_cache(source, model, windows_of(spec))
    text, stored = text_part(model), GgufTensors(source.weights) if is_gguf(source.weights) else None
    network = NativeDecoder(stored or ModelTensors(text), spec, layout, source.threads, source.bits)
    network.share_weights(text)
    # The reference has a GGUF file's own weights, so there only the inputs are rounded, to 8 bits.
    tolerance = QUANTIZED_TOLERANCES.get(source.bits or 8 * bool(stored and stored.are_packed), reference.tolerance)
    return replace(
        _checked(source, model, network, HostSampler(), layout, reference, tolerance), name="native", engine="numba"
    )


def torch_path(source: ModelSource, model: Any, reference: Reference, reason: str | None) -> GenerationPath:
    layout = plan_cache(source, model, attention_windows(text := text_part(model)), state_bytes(text))
    network = TorchDecoder(text, layout)
    return replace(
        _checked(source, model, network, HostSampler(), layout, reference, reference.tolerance), reason=reason
    )


def triton_path(source: ModelSource, model: Any, reference: Reference) -> GenerationPath:
    from tiffin.engines.cuda.decoder import CudaDecoder, decode_sizes
    from tiffin.engines.cuda.modules import TritonModules
    from tiffin.engines.cuda.weights import DeviceWeights

    sampler, text, positions = _device_sampler(source, model), text_part(model), stated_positions(model)
    network: PagedNetwork
    reason: str | None
    try:
        cuda.require_supported(spec := describe_text_model(model.config))
    except Unsupported as error:
        layout, name, reason = (
            plan_cache(source, model, attention_windows(text), state_bytes(text)),
            "paged",
            str(error),
        )
        network = TritonModules(text, sampler.drawn, layout)
    else:
        weights = DeviceWeights(spec, ModelTensors(text), model.device, model.dtype, positions)
        layout, name, reason = plan_cache(source, model, windows_of(spec)), "native", None
        network = CudaDecoder(spec, weights, sampler.drawn, layout, layout.longest(positions))
    path = _checked(source, model, network, sampler, layout, reference, reference.tolerance, overlaps=True)
    # Copies of one text end in turn, so that a step runs at each size that has a graph.
    sizes, most = decode_sizes(source.max_batch_size, model.device), source.max_batch_size
    ends = [1 + sum(size > copy for size in sizes) for copy in range(sizes[-1])]
    every_size = PagedBatcher(network, sampler, StepScheduler(layout, most, most * len(reference.short.prompt)), True)
    check_path(every_size, [(reference.short, end) for end in ends], reference.tolerance, path.context)
    if source.settings.tiffin_speculate:  # A step with a draft runs as a graph whose rows share a block table.
        scheduler = StepScheduler(layout, most, prefill_budget(source), reference.short.draft)
        drafting = PagedBatcher(network, sampler, scheduler, True)
        check_path(drafting, [(reference.short, DECODED)], reference.tolerance, path.context)
    return replace(path, name=name, engine="triton", reason=reason)


def general_path(source: ModelSource, model: Any, reason: str, tries_triton: bool = True) -> GenerationPath:
    sampler: Sampler = HostSampler()
    if tries_triton and cuda.wants_triton(source) and not source.settings.hf_device_map:
        try:
            cuda.prepare_triton(source)
            sampler = _device_sampler(source, model)
        except Exception as error:
            reason = f"{reason}, and {cuda.fall_back_to_torch(source, error)}"
    layers = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", 1)
    layout = plan_cache(source, model, dict.fromkeys(range(layers)))
    blocks, context = layout.blocks, layout.longest(stated_positions(model))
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
    return GenerationPath(
        model,
        LanguageFacts.of(model),
        batcher,
        context,
        blocks * BLOCK_TOKENS,
        "general",
        "torch",
        reason,
        batcher.batching,
    )


def compiled_path(source: ModelSource, config: Any) -> GenerationPath:
    from tiffin.engines.neuron.language import open_language_model

    compiled, model = open_language_model(source, config)
    shape = compiled.neuron_config
    rows, context = shape.batch_size, min(shape.sequence_length, shape.max_context_length)
    batcher = SlotBatcher(compiled, rows, config.get_text_config(decoder=True).vocab_size)
    return GenerationPath(model, LanguageFacts.of(model), batcher, context, rows * context, "compiled")


def _device_sampler(source: ModelSource, model: Any) -> Any:
    from tiffin.engines.cuda.sampler import DeviceSampler

    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    sampler = DeviceSampler(vocabulary, source.max_batch_size, torch.device(source.device))
    sampler.check()
    return sampler


def _checked(
    source: ModelSource,
    model: Any,
    network: PagedNetwork,
    sampler: Sampler,
    layout: CacheLayout,
    reference: Reference,
    tolerance: float,
    overlaps: bool = False,
) -> GenerationPath:
    """Returns a paged path after a check that prefills long prompts in chunks that end in a block, beside a decode."""
    tower = ImageTower(model) if any(probe.media for probe in reference.probes) else None

    def batcher(budget: int, drafts: Drafter | None = None) -> PagedBatcher:
        scheduler = StepScheduler(layout, source.max_batch_size, budget, drafts)
        return PagedBatcher(network, sampler, scheduler, overlaps, tower)

    context, budget = layout.longest(stated_positions(model)), prefill_budget(source)
    trial = batcher(min(max(len(probe.prompt) for probe in reference.probes) // 2 | 1, budget))
    check_path(trial, [(probe, DECODED) for probe in reference.probes], tolerance, context)
    tokens = max(context, layout.tokens)
    return GenerationPath(
        model,
        LanguageFacts.of(model),
        batcher(budget, drafter(source)),
        context,
        tokens,
        "paged",
        tower_engine="torch" if tower else None,
    )
