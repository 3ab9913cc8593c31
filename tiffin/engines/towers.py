"""Runs the layers of a model's vision or text towers on our engine. The library still runs all that is around them."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from tiffin.engines.architectures.families import families
from tiffin.engines.architectures.spec import Spec, Unsupported
from tiffin.engines.choice import reason_against_native
from tiffin.engines.cpu import support as cpu
from tiffin.engines.cuda import support as cuda
from tiffin.engines.fallback import fallback_reason
from tiffin.engines.model import ModelSource
from tiffin.engines.probes import QUANTIZED_TOLERANCES, TOLERANCES, Mismatch
from tiffin.engines.tensors import ModelTensors

_FIRST_TOKEN_READERS = ("ViTForImageClassification",)
_TOLERANCES = {**TOLERANCES, "int8": QUANTIZED_TOLERANCES[8], "int4": QUANTIZED_TOLERANCES[4]}


class TowerNetwork(Protocol):
    precision: str

    def run(self, layer: int, states: torch.Tensor, lengths: list[int]) -> torch.Tensor:
        """Runs one layer. The axes are input, token and feature. Tokens past an input's length are padding."""

    def take_weights(self) -> None:
        """Makes the library's layers compute from our weights, if that saves memory."""


class Towers(NamedTuple):
    engine: str = "torch"
    reason: str | None = None  # This says why our engine does not serve.
    precision: str | None = None

    def describe(self) -> dict[str, Any]:
        precision = {"precision": self.precision} if self.engine == "triton" else {}
        return {"engine": self.engine, "engine_reason": self.reason, **precision}


def take_over_towers(model: Any, source: ModelSource) -> Towers:
    """Speeds up every described tower of the model in place, or else changes nothing."""
    on_triton = cuda.wants_triton(source)
    try:
        with ExitStack() as undo:
            networks = [_checked(model, *found, source, undo) for found in _described_towers(model, source, on_triton)]
            undo.pop_all()
    except Exception as error:
        if on_triton:
            return Towers(reason=cuda.fall_back_to_torch(source, error))
        return Towers(reason=fallback_reason(error, "the native engine failed its check", 200))
    for network in networks:
        network.take_weights()
    if not on_triton:
        from tiffin.engines.cpu.shared_weights import copy_other_parameters

        copy_other_parameters(model)
    return Towers("triton" if on_triton else "numba", precision=networks[0].precision)


def _described_towers(model: Any, source: ModelSource, on_triton: bool) -> list[tuple[Any, Any, Spec]]:
    if source.static_shape or (not on_triton and reason_against_native(source)):
        raise Unsupported(reason_against_native(source) or "the model is compiled for Inferentia")
    # A model with a head has the same layers as the tower inside it, and the inner one comes later.
    towers = list({layers: (tower, layers, spec) for tower, layers, spec in _candidates(model)}.values())
    if not towers:
        config = ModelTensors(model).transformer.config
        kind = type(getattr(config, "vision_config", config)).model_type
        raise Unsupported(f"there is no description of {kind} models for this task")
    for _, _, spec in towers:
        (cuda if on_triton else cpu).require_supported(spec)
    (cuda.prepare_triton if on_triton else cpu.prepare_kernels)(source)
    return towers


def _candidates(model: Any) -> Iterator[tuple[Any, Any, Spec]]:
    for module in (each for each in model.modules() if hasattr(each, "base_model_prefix")):
        kind = type(module.config).model_type  # SmolVLM's config.json gives its tower the whole model's type.
        if family := families("tower").get(kind):
            spec = family.tower({**module.config.to_dict(), "model_type": kind})
            with suppress(AttributeError):
                yield module, attrgetter(spec.layers[0].mlp_norm.name.partition(".0.")[0])(module), spec


@torch.no_grad()
def _checked(model: Any, tower: Any, layers: Any, spec: Spec, source: ModelSource, undo: ExitStack) -> TowerNetwork:
    """Puts the network in the layers' place, in the lowest precision that gives the library's answer."""
    first_only, probe = type(model).__name__ in _FIRST_TOKEN_READERS, _probe(tower)
    wanted = tower(**probe)[0][:, : 1 if first_only else None].float()
    for build in _builders(spec, ModelTensors(tower), source, first_only):
        with ExitStack() as attempt:
            _substitute(layers, network := build(), attempt)
            error = math.inf
            with suppress(ArithmeticError):  # The layers have overflowed in this precision.
                error = ((tower(**probe)[0].float() - wanted).norm() / wanted.norm()).item()
            if error <= (tolerance := _TOLERANCES[network.precision]):
                undo.push(attempt.pop_all())
                return network
    raise Mismatch(f"its answers differ from the library's by {error:.2g}, and {tolerance:.2g} is allowed")


def _builders(
    spec: Spec, tensors: ModelTensors, source: ModelSource, first_only: bool
) -> list[Callable[[], TowerNetwork]]:
    if not cuda.wants_triton(source):
        from tiffin.engines.cpu.tower import NativeTower

        return [partial(NativeTower, spec, tensors, source.threads, source.bits, first_only)]

    from tiffin.engines.cuda.tower import CudaTower

    own = tensors.transformer.dtype
    dtypes = [torch.float16, own] if source.may_halve and own == torch.float32 else [own]
    return [partial(CudaTower, spec, tensors, torch.device(source.device), dtype, first_only) for dtype in dtypes]


def _probe(tower: Any) -> dict[str, torch.Tensor]:
    config, rng = tower.config, np.random.default_rng(0)
    if not hasattr(config, "image_size"):
        ids = rng.integers(0, config.vocab_size, (2, min(20, config.max_position_embeddings)))
        return {"input_ids": torch.tensor(ids, device=tower.device)}
    pixels = rng.uniform(-1, 1, (1, config.num_channels, *np.broadcast_to(config.image_size, 2)))
    return {"pixel_values": torch.tensor(pixels, device=tower.device, dtype=tower.dtype)}


def _substitute(layers: Any, network: TowerNetwork, undo: ExitStack) -> None:
    """Replaces the layers one by one, so that the library can read each one's output, and a pass can pause."""

    def run(index: int, own: Callable[..., Any], states: Any, attention_mask: Any = None, **options: Any) -> Any:
        lengths = _lengths(states, attention_mask)
        return network.run(index, states, lengths) if lengths else own(states, attention_mask, **options)

    for index, layer in enumerate(layers):
        layer.forward = partial(run, index, layer.forward)
        undo.callback(delattr, layer, "forward")


def _lengths(states: torch.Tensor, mask: torch.Tensor | None) -> list[int] | None:
    """Returns each input's tokens without its padding, or None unless all the padding is at the end."""
    if mask is None:
        return [states.shape[1]] * len(states)
    seen = mask[:, 0, -1] if mask.dtype == torch.bool else mask[:, 0, -1] == 0
    lengths = seen.sum(1)
    is_plain = (seen == (torch.arange(seen.shape[1], device=seen.device) < lengths[:, None])).all()
    return lengths.expand(len(states)).tolist() if is_plain and lengths.all() else None
