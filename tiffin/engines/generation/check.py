"""The start's check of a language model: a path must give the logits of untouched transformers."""

import inspect
import math
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Listed
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tiffin.engines.generation.batcher import Batcher, LogitsRow, Sample, Sampler, Sequence
from tiffin.engines.probes import Mismatch

# In half precision, a path's error is held against transformers' own. Over all rows, the two are about equal.
_OVERALL_MARGIN = 1.6  # The median row may have this many times transformers' error in the same row.
_SEQUENCE_MARGIN = 2.5  # A sequence's median row may have this many times transformers' worst error.
_OUTLIER_MARGIN = 4  # One row may have this many times more, because rounding can send a token to another expert.
_FLOAT32_ERROR = 1e-3

DECODED = 4  # The check decodes this many tokens of each answer.
_CPU_PROMPT, _GPU_PROMPT = 21, 150  # The GPU's prompt also crosses the tiles of Triton's attention.
_GPU_DECODE_STEPS = 40  # This allows one step for each size of graph.
_MAX_CPU_WINDOW = 128
_MAX_PAST_WINDOW = 1024


@dataclass(frozen=True)
class Probe:
    """Holds random tokens, and the reference's logits for those after the prompt."""

    prompt: list[int]
    answer: list[int]
    logits: torch.Tensor
    own_errors: tuple[float, ...] = ()  # Half precision gives transformers itself these errors, row by row.


@dataclass(frozen=True)
class Reference:
    probes: list[Probe]  # The shortest prompt is first.

    @property
    def short(self) -> Probe:
        return self.probes[0]

    @property
    def own_error(self) -> float:
        errors = [error for probe in self.probes for error in probe.own_errors]
        return max(errors, default=0) if all(map(math.isfinite, errors)) else math.inf

    @property
    def tolerance(self) -> float:
        return _FLOAT32_ERROR + _SEQUENCE_MARGIN * self.own_error

    def in_precision_of(self, model: Any) -> "Reference":
        def measured(probe: Probe) -> Probe:
            found = _last_logits(model, probe.prompt + probe.answer[:-1], len(probe.answer))
            return replace(probe, own_errors=tuple(_errors(found, probe.logits).tolist()))

        return self if model.dtype == torch.float32 else Reference(list(map(measured, self.probes)))


def make_reference(model: Any, positions: int, thorough: bool) -> Reference:
    """Makes probes whose prompts cross a block and the window. A CPU skips a wide window, which takes minutes."""
    window = getattr(model.config, "sliding_window", None) or 0
    lengths = [5, _GPU_PROMPT if thorough else _CPU_PROMPT]
    if 0 < window < positions and (thorough or window <= _MAX_CPU_WINDOW):
        lengths.append(window + min(window, _MAX_PAST_WINDOW))
    answers = [_GPU_DECODE_STEPS if thorough else DECODED, DECODED, DECODED]
    sizes = [(min(length, positions - DECODED), answer) for length, answer in zip(lengths, answers, strict=False)]
    probes = [
        make_probe(model, length, min(answer, positions - length), at) for at, (length, answer) in enumerate(sizes)
    ]
    return Reference(probes)


def make_probe(model: Any, prompt_length: int, answer_length: int, seed: int, in_float32: bool = True) -> Probe:
    common = min(1000, model.config.get_text_config(decoder=True).vocab_size * 3 // 4)
    ids = np.random.default_rng(seed).integers(common // 2, common, prompt_length + answer_length).tolist()
    with ExitStack() as stack:
        if in_float32:
            stack.enter_context(_computing_in_float32(model))
        return Probe(ids[:prompt_length], ids[prompt_length:], _last_logits(model, ids[:-1], answer_length))


def check_path(batcher: Batcher, cases: Listed[tuple[Probe, int]], tolerance: float, context: int) -> None:
    """Decodes the first tokens of each probe's answer, all together and as in serving. Raises if the logits differ."""
    lengths = [(probe, min(len(probe.prompt) + min(count, len(probe.answer)), context)) for probe, count in cases]
    probes = {Sequence(list(probe.prompt), length): probe for probe, length in lengths if length > len(probe.prompt)}
    if not math.isfinite(tolerance):
        raise Mismatch("the model's own logits are not finite in this precision")
    sampler = batcher.sampler
    batcher.sampler = comparing = _ComparingSampler(sampler, probes)
    running = set(probes)
    try:
        for sequence in probes:
            batcher.add(sequence)
        while running:
            for sequence, position, token, _ in batcher.step().samples:
                if isinstance(token, Exception):
                    raise token
                if token != probes[sequence].answer[position - sequence.prompt_length]:
                    raise Mismatch("its sampler chose a token that was not allowed")
                sequence.tokens.append(token)
                if len(sequence.tokens) == sequence.max_length:
                    running.remove(sequence)
                    batcher.remove(sequence)
    finally:
        batcher.sampler = sampler
        for sequence in running:
            batcher.remove(sequence)
    _judge(
        [(probes[sequence], torch.stack(rows).cpu().numpy()) for sequence, rows in comparing.errors.items()], tolerance
    )


def _judge(found: list[tuple[Probe, Any]], tolerance: float) -> None:
    for _, errors in found:
        if not (np.quantile(errors, 0.5, method="lower") <= tolerance and errors.max() <= _OUTLIER_MARGIN * tolerance):
            raise Mismatch(
                f"its logits differ from the model's own by {errors.max():.2g}, and {tolerance:.2g} is allowed"
            )
    pairs = (pair for probe, errors in found for pair in zip(errors, probe.own_errors, strict=False))
    ratios = [error / (own + _FLOAT32_ERROR) for error, own in pairs]
    if ratios and np.median(ratios) > _OVERALL_MARGIN:
        raise Mismatch(
            f"its logits differ from the model's own {np.median(ratios):.1f} times as much as rounding explains"
        )


class _ComparingSampler:
    """Measures each row of logits, and then leaves the real sampler only the probe's next token."""

    def __init__(self, sampler: Sampler, probes: dict[Sequence, Probe]) -> None:
        self.errors: dict[Sequence, list[torch.Tensor]] = {sequence: [] for sequence in probes}
        self._sampler = sampler
        self._probes = probes

    def sample(self, logits: Any, rows: list[LogitsRow | None]) -> Callable[[], list[Sample]]:
        for own, row in zip(torch.as_tensor(logits), rows, strict=False):
            if row:
                probe, at = self._probes[row.sequence], row.position - row.sequence.prompt_length
                self.errors[row.sequence].append(_errors(own.float(), probe.logits[at].to(own.device)))
                row.sequence.allowed = np.packbits(np.arange(len(own)) == probe.answer[at], bitorder="little")
        return self._sampler.sample(logits, rows)


def _errors(got: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Measures each row against the spread of its logits. A shift of a whole row changes no answer."""
    return (got - wanted).std(-1) / wanted.std(-1).clamp(min=1e-3)


@torch.no_grad()
def _last_logits(model: Any, ids: list[int], count: int) -> torch.Tensor:
    options = {"logits_to_keep": count} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    logits = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False, **options).logits
    return logits[0, -count:].float()


@contextmanager
def _computing_in_float32(model: Any) -> Iterator[None]:
    """Gives each module float32 weights only while it runs, so that the model is never held twice."""
    stored: dict[Any, list[torch.Tensor]] = {}

    def widen(module: Any, *_: Any) -> None:
        stored[module] = [each.data for each in module.parameters(recurse=False)]
        for each in module.parameters(recurse=False):
            each.data = each.data.float()

    def restore(module: Any, *_: Any) -> None:
        for each, data in zip(module.parameters(recurse=False), stored.pop(module), strict=True):
            each.data = data

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(widen))
            hooks.enter_context(module.register_forward_hook(restore, always_call=True))
        yield
