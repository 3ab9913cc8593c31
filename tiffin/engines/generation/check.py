"""The start's check of a language model: a path must give the logits of untouched transformers."""

import inspect
import math
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Listed
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from tiffin.engines.generation.batcher import Batcher, LogitsRow, PlacedImages, Sample, Sampler, Sequence
from tiffin.engines.generation.cohort import PER_TOKEN
from tiffin.engines.generation.images import place_images
from tiffin.engines.probes import Mismatch
from tiffin.engines.torch.delta_net import delta_nets
from tiffin.engines.torch.text_part import text_part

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
    media: dict[str, Any] = field(default_factory=dict)
    placed: PlacedImages = field(default_factory=PlacedImages)
    exact: bool = True  # This says that the logits were computed in float32.

    def draft(self, decoding: list[Sequence], _: int) -> dict[Sequence, list[int]]:
        """Drafts the answer itself, for sequences of this probe."""
        return {each: (self.prompt + self.answer)[each.length : each.max_length - 1] for each in decoding}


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
            found = _last_logits(model, probe.prompt + probe.answer[:-1], len(probe.answer), probe.media)
            return replace(probe, own_errors=tuple(_errors(found, probe.logits).tolist()))

        if model.dtype == torch.float32:
            return self
        return Reference([measured(probe) if probe.exact else probe for probe in self.probes])


def make_reference(model: Any, positions: int, thorough: bool, processor: Any = None) -> Reference:
    """Makes probes whose prompts cross a block and the window. A CPU skips a wide window, which takes minutes."""
    window = getattr(model.config.get_text_config(decoder=True), "sliding_window", None) or 0
    lengths = [5, _GPU_PROMPT if thorough else _CPU_PROMPT]
    if 0 < window < positions and (thorough or window <= _MAX_CPU_WINDOW):
        lengths.append(window + min(window, _MAX_PAST_WINDOW))
    answers = [_GPU_DECODE_STEPS if thorough else DECODED, DECODED, DECODED]
    sizes = [(min(length, positions - DECODED), answer) for length, answer in zip(lengths, answers, strict=False)]
    probes = [
        make_probe(model, length, min(answer, positions - length), at) for at, (length, answer) in enumerate(sizes)
    ]
    return Reference([*probes, _image_probe(model, processor)] if processor else probes)


def make_probe(model: Any, prompt_length: int, answer_length: int, seed: int, in_float32: bool = True) -> Probe:
    ids = _random_ids(model, prompt_length + answer_length, seed)
    with _computing_in_float32(model) if in_float32 else nullcontext():
        return Probe(ids[:prompt_length], ids[prompt_length:], _last_logits(model, ids[:-1], answer_length, {}))


def _image_probe(model: Any, processor: Any) -> Probe:
    """Makes a probe with a small image. Its tower keeps the precision that will serve."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8))
    options = {"do_image_splitting": False} if hasattr(processor.image_processor, "do_image_splitting") else {}
    media = dict(processor(text=[f"a {processor.image_token} b"], images=[image], return_tensors="pt", **options))
    media.pop("attention_mask", None)
    prompt, answer = media.pop("input_ids")[0].tolist(), _random_ids(model, DECODED, 0)
    exact = model.dtype == torch.float32
    with _computing_in_float32(text_part(model)) if exact else nullcontext():
        logits = _last_logits(model, prompt + answer[:-1], DECODED, media)
    return Probe(prompt, answer, logits, media=media, placed=place_images(model, prompt, media), exact=exact)


def _random_ids(model: Any, count: int, seed: int) -> list[int]:
    common = min(1000, model.config.get_text_config(decoder=True).vocab_size * 3 // 4)
    return np.random.default_rng(seed).integers(common // 2, common, count).tolist()


def check_path(batcher: Batcher, cases: Listed[tuple[Probe, int]], tolerance: float, context: int) -> None:
    """Decodes the first tokens of each probe's answer, all together and as in serving. Raises if the logits differ."""
    lengths = [(probe, min(len(probe.prompt) + min(count, len(probe.answer)), context)) for probe, count in cases]
    probes = {
        Sequence(list(probe.prompt), length, placed=probe.placed): probe
        for probe, length in lengths
        if length > len(probe.prompt)
    }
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
def _last_logits(model: Any, ids: list[int], count: int, media: dict[str, Any]) -> torch.Tensor:
    options: dict[str, Any] = (
        {"logits_to_keep": count} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    )
    for name, each in media.items():
        whole = torch.nn.functional.pad(each, (0, len(ids) - each.shape[1])) if name in PER_TOKEN else each
        options[name] = whole.to(model.device, model.dtype if each.is_floating_point() else None)
    logits = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False, **options).logits
    return logits[0, -count:].float()


@contextmanager
def _computing_in_float32(model: Any) -> Iterator[None]:
    """Gives each module float32 weights only while it runs, so that the model is never held twice."""
    stored: dict[Any, list[torch.Tensor]] = {}
    whole = set(delta_nets(model))  # These read their convolution's weight without calling it.

    def widen(module: Any, *_: Any) -> None:
        stored[module] = [each.data for each in module.parameters(module in whole)]
        for each in module.parameters(module in whole):
            each.data = each.data.float()

    def restore(module: Any, *_: Any) -> None:
        for each, data in zip(module.parameters(module in whole), stored.pop(module), strict=True):
            each.data = data

    with ExitStack() as hooks:
        # The library's kernel for MXFP4 experts takes only half precision.
        packed = [module for module in model.modules() if type(module).__name__ == "Mxfp4GptOssMLP"]
        for module in packed:
            hooks.enter_context(module.register_forward_pre_hook(lambda _, given: given[0].bfloat16()))
        for module in set(model.modules()).difference(*(each.modules() for each in packed)):
            hooks.enter_context(module.register_forward_pre_hook(widen))
            hooks.enter_context(module.register_forward_hook(restore, always_call=True))
        yield
