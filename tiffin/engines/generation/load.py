"""Picks the fastest path that can run a model, and checks it against the model's own forward pass."""

import gc
import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from safetensors import safe_open

from tiffin.engines import probes
from tiffin.engines.generation import torch_network
from tiffin.engines.generation.batcher import Batcher, Sequence
from tiffin.engines.generation.blocks import BLOCK_TOKENS
from tiffin.engines.generation.general import GeneralBatcher
from tiffin.engines.generation.memory import cache_blocks
from tiffin.engines.generation.paged import Network, PagedBatcher
from tiffin.engines.generation.scheduler import Scheduler
from tiffin.engines.generation.slots import SlotBatcher
from tiffin.engines.model import ModelSource
from tiffin.engines.native.design import Unsupported
from tiffin.engines.native.support import prepare_kernels
from tiffin.engines.torch.pretrained import load_config, load_model
from tiffin.errors import StartupError, one_line

logger = logging.getLogger(__name__)

# Prompt tokens in a step. A CPU is no faster on more, and each of them delays every stream's next token.
_CPU_PROMPT_BUDGET = 64
_GPU_PROMPT_BUDGET = 2048
_USUAL_POSITIONS = 8192  # for a model that states no limit
_NATIVE_TYPES = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
_CLASSES = ["AutoModelForCausalLM"]


@dataclass
class Path:
    model: Any
    batcher: Batcher
    context: int
    cache_tokens: int
    name: str
    reason: str | None = None  # why it is not a faster one
    sharing: str = "any"

    @property
    def vocabulary_size(self) -> int:
        return self.model.config.get_text_config(decoder=True).vocab_size


def load_causal_model(source: ModelSource) -> Path:
    if source.settings.tiffin_engine == "onnx":
        raise StartupError("TIFFIN_ENGINE=onnx is not for language models; use auto or torch")
    config = load_config(source)
    if source.static_shape:
        return _compiled_path(source, config)
    if obstacle := _paging_obstacle(source, config):
        return general_path(source, load_model(source, _CLASSES), obstacle)
    reason = native_obstacle(source, config) if source.device == "cpu" else None
    if source.device == "cpu" and not reason:
        model = load_model(source, _CLASSES, dtype=_stored_dtype(source))
        try:
            return _paged_path(source, model, "native", None)
        except StartupError:
            raise
        except Unsupported as error:
            reason = str(error)
        except Exception as error:
            logger.debug("The native step failed", exc_info=True)
            reason = f"the native step failed its check: {one_line(error)}"
        del model
    model = load_model(source, _CLASSES)
    try:
        return _paged_path(source, model, "paged", reason)
    except StartupError:
        raise
    except Exception as error:
        logger.debug("Paged attention failed", exc_info=True)
        reason = f"paged attention failed its check: {one_line(error)}"
    # The next cache is sized by the memory that is free, so the failed one must go first.
    gc.collect()
    torch.cuda.empty_cache()
    return general_path(source, model, reason)


def general_path(source: ModelSource, model: Any, reason: str) -> Path:
    capacity, context = _sizes(source, model)
    filler = getattr(model.generation_config, "pad_token_id", None) or 0
    batcher = GeneralBatcher(model, max(filler, 0), capacity, context, source.settings.tiffin_max_batch_size)
    for sharing, lengths in (("any", (12, 5)), ("equal", (5, 5)), ("none", ())):
        batcher.sharing = sharing
        try:
            _check(batcher, model, lengths)
            break
        except Exception:
            logger.debug("A shared pass failed its check", exc_info=True)
    return Path(model, batcher, context, capacity, "general", reason, batcher.sharing)


def _compiled_path(source: ModelSource, config: Any) -> Path:
    from tiffin.engines.neuron.language import open_language_model

    compiled, model = open_language_model(source, config)
    shape = compiled.neuron_config
    rows, context = shape.batch_size, min(shape.sequence_length, shape.max_context_length)
    batcher = SlotBatcher(compiled, rows, config.get_text_config(decoder=True).vocab_size)
    return Path(model, batcher, context, rows * context, "compiled")


def _paged_path(source: ModelSource, model: Any, name: str, reason: str | None) -> Path:
    capacity, context = _sizes(source, model)
    blocks = capacity // BLOCK_TOKENS
    network: Network
    quantized = name == "native" and source.quantized
    if name == "native":
        from tiffin.engines.generation.native_network import NativeNetwork

        network = NativeNetwork(model, blocks, source.threads, quantized)
    else:
        network = torch_network.TorchNetwork(model, blocks)
    budget = _CPU_PROMPT_BUDGET if source.device == "cpu" else _GPU_PROMPT_BUDGET
    _check(PagedBatcher(network, Scheduler(blocks, 2, 12)), model, (min(21, context - 3), 5), quantized)
    batcher = PagedBatcher(network, Scheduler(blocks, source.settings.tiffin_max_batch_size, budget))
    return Path(model, batcher, context, capacity, name, reason)


def _sizes(source: ModelSource, model: Any) -> tuple[int, int]:
    """The tokens that the cache holds, and that one sequence may."""
    config = model.config.get_text_config(decoder=True)
    stated = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len", "context_length"))
    positions = next((each for each in stated if isinstance(each, int) and each > 0), _USUAL_POSITIONS)
    capacity = cache_blocks(source, model, positions) * BLOCK_TOKENS
    if capacity < positions:
        logger.warning("The cache holds %d of the model's %d positions; raise TIFFIN_KV_CACHE_MB", capacity, positions)
    return capacity, min(capacity, positions)


def native_obstacle(source: ModelSource, config: Any) -> str | None:
    """Of a model that could be paged on a CPU. Unlike an encoder's, its tokenizer may have remote code."""
    if source.settings.tiffin_engine == "torch":
        return "TIFFIN_ENGINE=torch"
    if config.model_type not in _NATIVE_TYPES or not getattr(config, "scale_attn_weights", True):
        return f"there is no native step for {config.model_type} models"
    try:
        prepare_kernels(source)
    except Unsupported as error:
        return str(error)
    return None


def _paging_obstacle(source: ModelSource, config: Any) -> str | None:
    if config.model_type not in torch_network.MODEL_TYPES:
        return f"there is no tuned path for {config.model_type} models"
    if source.settings.hf_trust_remote_code and getattr(config, "auto_map", None):
        return "the model has its own code"
    if source.settings.hf_device_map:
        return "HF_DEVICE_MAP is set"
    if getattr(config, "quantization_config", None):
        return "the model is quantized"
    if any(kind in repr(getattr(config, "rope_scaling", None)) for kind in ("dynamic", "longrope")):
        return "the model's rotary positions change with the length"
    if getattr(config, "scale_attn_by_inverse_layer_idx", False) or getattr(config, "use_bidirectional_attention", 0):
        return "the model's attention is unusual"
    return None


def _stored_dtype(source: ModelSource) -> str:
    """16 bits only where they lose nothing. The configuration's word for it may be wrong."""
    found = set()
    for path in [] if source.base else source.weights.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            names = file.keys()
            found |= {file.get_slice(name).get_dtype() for name in names if name.endswith(("weight", "_proj.bias"))}
    return {"BF16": "bfloat16", "F16": "float16"}.get(found.pop(), "float32") if len(found) == 1 else "float32"


def _check(batcher: Batcher, model: Any, lengths: tuple[int, ...], quantized: bool = False) -> None:
    """Reads prompts of these lengths together and two more tokens of each, or raises."""
    chance, usual = np.random.default_rng(0), min(1000, model.config.get_text_config(decoder=True).vocab_size * 3 // 4)
    texts = {Sequence([]): chance.integers(usual // 2, usual, length + 2).tolist() for length in lengths}
    tolerance = 0.25 if quantized else 1e-3 if model.dtype == torch.float32 else 0.1
    with torch.no_grad():
        wanted = {
            each: model(input_ids=torch.tensor([ids], device=model.device)).logits[0].float().cpu().numpy()
            for each, ids in texts.items()
        }
    for sequence, ids in texts.items():
        sequence.tokens += ids[:-2]
        batcher.add(sequence)
    try:
        while texts:
            for sequence, position, rows in batcher.step().logits:
                if isinstance(rows, Exception):
                    raise rows
                if not probes.logits_agree(rows[0], wanted[sequence][position], tolerance):
                    raise ArithmeticError("its logits differ from the model's own")
                sequence.tokens += texts[sequence][position + 1 : position + 2]
                if position + 1 == len(texts[sequence]):
                    batcher.remove(sequence)
                    del texts[sequence]
    finally:
        for sequence in texts:
            batcher.remove(sequence)
