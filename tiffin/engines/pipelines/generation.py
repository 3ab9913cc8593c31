"""Batches calls to a model's `generate`."""

from collections.abc import Hashable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig

from tiffin.engines.architectures.families import families
from tiffin.engines.model import ModelSource
from tiffin.engines.pipelines import search
from tiffin.engines.pipelines.batching import Batching, text_padding
from tiffin.engines.pipelines.intercept import ModelCall
from tiffin.engines.pipelines.options import OTHER_SETTINGS, is_off, listed, require_consistent
from tiffin.engines.pipelines.tuning import Tuned, tune
from tiffin.errors import BadInput

# These settings count the padding as part of the prompt or the source.
_DEPEND_ON_PROMPT = ("max_length", "min_length", "repetition_penalty", "no_repeat_ngram_size")
_DEPEND_ON_SOURCE = ("encoder_repetition_penalty", "encoder_no_repeat_ngram_size")


class GenerationBatching(Batching):
    def __init__(self, model: Any, tokenizer: Any, pads: bool = True, source: ModelSource | None = None) -> None:
        """If `source` is given, the native engine may take the model over."""
        self._echoes_prompt = not model.config.is_encoder_decoder
        # Our search is tested against the library's for each described family.
        described = model.config.model_type in families("seq2seq") and model.main_input_name == "input_ids"
        self._own_search = described and not self._echoes_prompt
        self.tuned = tune(model, source) if self._own_search else Tuned()
        super().__init__(model, text_padding(tokenizer, left=self._echoes_prompt) if pads else None)
        self._settings = getattr(model, "generation_config", None) or GenerationConfig()
        self._tokenizer_ends = [tokenizer.eos_token_id, tokenizer.sep_token_id, tokenizer.pad_token_id]

    def key(self, call: ModelCall) -> Hashable:
        # A call with `max_time` runs alone, because its neighbours would use up its time.
        return object() if call.arguments.get("max_time") else super().key(call)

    def size(self, call: ModelCall) -> int:
        rows = max(self._setting(call, "num_beams") or 1, self._setting(call, "num_return_sequences") or 1)
        return rows * (super().size(call) + self._limit(call) // 8)  # Few outputs come near their limit.

    def fit(self, call: ModelCall) -> None:
        super().fit(call)
        if call.method == "generate":
            require_consistent(partial(self._setting, call))
            if call.arguments.get("max_length") and not self._limit(call):
                raise BadInput(
                    f"max_length counts the prompt's {self._prompt_length(call)} tokens, and leaves no room after "
                    "them; use max_new_tokens"
                )
        if call.method == "generate" and self.positions:
            room = self.positions - self._prompt_length(call)
            if room < 1:
                raise BadInput(f"the prompt fills all of the model's {self.positions} positions")
            if self._limit(call) > room:
                call.arguments["max_new_tokens"] = room

    def was_stopped(self, call: ModelCall, output: Any) -> bool:
        if not _is_token_ids(output):
            return False
        room = self._limit(call) - (output.shape[1] - self._prompt_length(call))
        if room <= 0 and self._setting(call, "forced_eos_token_id") is not None:
            return True
        # One place may be left, because BLIP drops a prompt's last token.
        return room <= 1 and not torch.isin(output[:, -1].cpu(), self._ends(call)).all()

    def settings(self, call: ModelCall, names: Iterable[str]) -> dict[str, Any]:
        """Returns the options that are set for a call, with its limit on the length as `max_new_tokens`."""
        found = {name: value for name in names if (value := self._setting(call, name)) is not None}
        found.pop("max_length", None)
        return {**found, "max_new_tokens": self._limit(call)}

    def _setting(self, call: ModelCall, name: str) -> Any:
        value = call.arguments.get(name)
        settings = call.arguments.get("generation_config") or self._settings
        return getattr(settings, name, None) if value is None else value

    def _ends(self, call: ModelCall) -> torch.Tensor:
        """Returns the tokens that end a row or pad it."""
        own = [*listed(self._setting(call, "eos_token_id")), self._setting(call, "pad_token_id")]
        return torch.tensor([token for token in own + self._tokenizer_ends if token is not None], dtype=torch.long)

    def _prompt_length(self, call: ModelCall) -> int:
        prompt = call.arguments.get("input_ids" if self._echoes_prompt else "decoder_input_ids")
        return 1 if prompt is None else prompt.shape[1]

    def _limit(self, call: ModelCall) -> int:
        whole = self._setting(call, "max_length") or 20
        return self._setting(call, "max_new_tokens") or max(0, whole - self._prompt_length(call))

    def _may_pad(self, call: ModelCall) -> bool:
        names = {*_DEPEND_ON_SOURCE, *(_DEPEND_ON_PROMPT if self._echoes_prompt else ())}
        if self._setting(call, "max_new_tokens"):
            names.discard("max_length")
        return all(self._is_off(call, name) for name in names)

    def _is_random(self, call: ModelCall) -> bool:
        return call.method == "generate" and bool(self._setting(call, "do_sample"))

    def _invoke(self, call: ModelCall) -> Any:
        if self._own_search and call.method == "generate" and all(self._is_off(call, x) for x in OTHER_SETTINGS):
            native = self.tuned.native
            with native.searching() if native else nullcontext():
                return self.methods["generate"](**call.arguments, custom_generate=search.searcher(native))
        return super()._invoke(call)

    def _is_off(self, call: ModelCall, name: str) -> bool:
        return is_off(name, self._setting(call, name))

    def _unpadded(self, call: ModelCall, output: Any, padded_by: int) -> Any:
        if not _is_token_ids(output):
            return output
        output = output[:, padded_by if self._echoes_prompt else 0 :]
        # Rows that end early are padded to their neighbours' length. The first such token is the row's own end token.
        generated = (~torch.isin(output.cpu(), self._ends(call))).any(0).nonzero()
        length = max(int(generated[-1]) + 1 if len(generated) else 0, min(self._prompt_length(call), output.shape[1]))
        return output[:, : length + 1]


def _is_token_ids(output: Any) -> bool:
    return isinstance(output, torch.Tensor) and output.ndim == 2 and not output.is_floating_point()
