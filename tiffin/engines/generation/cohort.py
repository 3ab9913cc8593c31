"""Sequences that started together, in one call of the library's `generate`, paused at each token."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList

from tiffin.engines.generation.batcher import Sequence
from tiffin.engines.pausing import Pausable, pause

# Some models keep these on their modules from one token to the next.
_MODULE_STATE = ("rope_deltas", "conv1d_state", "recurrent_states")
# These tensors of a processor have an entry for each token, which is 0 for generated text.
PER_TOKEN = {"token_type_ids", "mm_token_type_ids"}


def state_holders(model: Any) -> list[tuple[Any, str]]:
    return [(module, name) for module in model.modules() for name in _MODULE_STATE if name in vars(module)]


class Cohort:
    def __init__(self, model: Any, holders: list[tuple[Any, str]], members: list[Sequence], filler: int) -> None:
        # The row of a sequence that has left keeps decoding, and is ignored.
        self.rows: list[Sequence | None] = list(members)
        self.width = max(len(member.tokens) for member in members)
        self.waste = 0  # This counts the tokens' worth of work wasted since the cohort started.
        self.started = False
        self.merges = True  # The parts of a cohort that failed stay apart, or it might fail again.
        self._model = model
        self._holders = holders
        self._state: list[Any] = [None] * len(holders)
        self._filler = filler
        self._call = Pausable(_generate)

    @property
    def members(self) -> list[Sequence]:
        return [row for row in self.rows if row]

    def advance(self, context: int) -> torch.Tensor:
        """Returns logits for each row."""
        with self._own_state():
            if self.started:
                self.width += 1
                scores = self._call.advance([row.tokens[-1] if row else self._filler for row in self.rows])
            else:
                self.started = True
                # The caller's settings are applied by our sampler, so the model's must not be.
                blank = GenerationConfig(pad_token_id=self._filler)
                default, self._model.generation_config = self._model.generation_config, blank
                try:
                    scores = self._call.advance(self._model, self._inputs(), context - self.width + 1)
                finally:
                    self._model.generation_config = default
        if self._call.dead:
            raise RuntimeError("the model's generate ended early")
        return scores.clone()  # A sampler may overwrite the logits.

    def prompt_logits(self) -> torch.Tensor:
        """Returns a lone member's logits for all positions but the last."""
        with self._own_state():
            logits = self._model(**self._inputs(), use_cache=False).logits
        self._state = [None] * len(self._holders)
        return logits[0, :-1]

    def close(self) -> None:
        with self._own_state():
            if self._call:
                self._call.throw()

    @contextmanager
    def _own_state(self) -> Iterator[None]:
        theirs = [getattr(*holder) for holder in self._holders]
        for holder, value in zip(self._holders, self._state, strict=True):
            setattr(*holder, value)
        try:
            with torch.no_grad():
                yield
        finally:
            self._state = [getattr(*holder) for holder in self._holders]
            for holder, value in zip(self._holders, theirs, strict=True):
                setattr(*holder, value)

    def _inputs(self) -> dict[str, torch.Tensor]:
        rows = []
        for member in self.members:
            missing = self.width - len(member.tokens)
            row = {
                **member.media,
                "input_ids": torch.tensor([[self._filler] * missing + member.tokens]),
                "attention_mask": torch.tensor([[0] * missing + [1] * len(member.tokens)]),
            }
            for name in PER_TOKEN & row.keys():
                generated = len(member.tokens) - row[name].shape[1]
                row[name] = torch.nn.functional.pad(row[name], (missing, generated))
            rows.append(row)
        joined = {name: torch.cat([row[name] for row in rows]).to(self._model.device) for name in rows[0]}
        return {name: each.to(self._model.dtype) if each.is_floating_point() else each for name, each in joined.items()}


def _generate(model: Any, inputs: dict[str, torch.Tensor], most: int) -> None:
    def ask_for_tokens(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        tokens = pause(scores)
        return torch.zeros_like(scores).scatter_(1, torch.tensor(tokens, device=scores.device)[:, None], 1)

    model.generate(**inputs, max_new_tokens=most, logits_processor=LogitsProcessorList([ask_for_tokens]))
