"""Greedy and beam search for encoder-decoder models, with transformers' results.

The library's loops carry every row until the longest has ended. Here a row leaves the batch when it is done.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from transformers import (
    DynamicCache,
    EncoderDecoderCache,
    LogitsProcessorList,
    SuppressTokensAtBeginLogitsProcessor,
    SuppressTokensLogitsProcessor,
)
from transformers.modeling_outputs import BaseModelOutput

from tiffin.engines.pipelines.options import listed

if TYPE_CHECKING:
    from tiffin.engines.cpu.beams import Beams
    from tiffin.engines.pipelines.native_seq2seq import NativeSeq2Seq

_IMPOSSIBLE = -1e9


class _TorchRows:
    """Holds the rows that are still being decoded."""

    def __init__(self, model: Any, tokens: torch.Tensor, given: dict[str, Any]) -> None:
        self._model = model
        self.tokens = self._next_input = tokens
        self._source, self._mask = given["encoder_outputs"][0], given.get("attention_mask")
        self._cache = EncoderDecoderCache(DynamicCache(), DynamicCache())

    def next_logits(self) -> torch.Tensor:
        output = self._model(
            encoder_outputs=BaseModelOutput(last_hidden_state=self._source),
            attention_mask=self._mask,
            decoder_input_ids=self._next_input,
            past_key_values=self._cache,
            use_cache=True,
        )
        return output.logits[:, -1].to(self.tokens.device, torch.float32)

    def extend(self, rows: list[int], tokens: list[int]) -> None:
        """Keeps only these rows, and appends a token to each."""
        if rows != list(range(len(self.tokens))):
            kept = self.tokens.new_tensor(rows)
            if len(rows) < len(self.tokens):  # The beams of one input have the same source.
                self._cache.cross_attention_cache.reorder_cache(kept)
                self._source = self._source[kept.to(self._source.device)]
                self._mask = None if self._mask is None else self._mask[kept]
            self._cache.self_attention_cache.reorder_cache(kept)
            self.tokens = self.tokens[kept]
        self._next_input = self.tokens.new_tensor(tokens)[:, None]
        self.tokens = torch.cat([self.tokens, self._next_input], dim=1)


class _NativeRows:
    def __init__(self, beams: "Beams", tokens: torch.Tensor) -> None:
        self._beams = beams
        self.tokens = self._next_input = tokens

    def next_logits(self) -> torch.Tensor:
        return torch.from_numpy(self._beams.decode(self._next_input.numpy()))

    def extend(self, rows: list[int], tokens: list[int]) -> None:
        self._beams.keep(rows)
        self._next_input = self.tokens.new_tensor(tokens)[:, None]
        self.tokens = torch.cat([self.tokens[rows], self._next_input], dim=1)


_SearchRows = _TorchRows | _NativeRows


def searcher(native: "NativeSeq2Seq | None") -> Callable[..., torch.Tensor]:
    """Returns a search for `generate(custom_generate=...)`, which has run the encoder and made a row for each beam."""

    def search(
        model: Any, input_ids: Any, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **given: Any
    ) -> torch.Tensor:
        if not native:
            return _search(_TorchRows(model, input_ids, given), logits_processor, generation_config)
        mask = None if model.main_input_name == "input_features" else given.get("attention_mask")
        beams = native.beams(given["encoder_outputs"][0], mask, generation_config.num_beams)
        return _search(_NativeRows(beams, input_ids), logits_processor, generation_config)

    return search


def _search(decoder: _SearchRows, logits_processor: Any, generation_config: Any) -> torch.Tensor:
    ends = listed(generation_config.eos_token_id)
    logits_processor = LogitsProcessorList(map(_quicker, logits_processor))
    run = _beams if generation_config.num_beams > 1 else _greedy
    rows = run(decoder, logits_processor, generation_config, ends)
    filler = ends[0] if generation_config.pad_token_id is None and ends else generation_config.pad_token_id
    width = max(map(len, rows))
    return decoder.tokens.new_tensor([row + [filler] * (width - len(row)) for row in rows])


def _quicker(processor: Any) -> Any:
    """Replaces the library's token suppressors, which search the whole vocabulary for their tokens at every step."""
    if type(processor) not in (SuppressTokensLogitsProcessor, SuppressTokensAtBeginLogitsProcessor):
        return processor
    tokens = processor.begin_suppress_tokens if hasattr(processor, "begin_index") else processor.suppress_tokens

    def suppress(generated: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if getattr(processor, "begin_index", generated.shape[1]) == generated.shape[1]:
            scores[:, tokens[(tokens >= 0) & (tokens < scores.shape[1])].long()] = -torch.inf
        return scores

    return suppress


def _greedy(decoder: _SearchRows, adjust: Any, settings: Any, ends: list[int]) -> list[list[int]]:
    generated: list[list[int]] = decoder.tokens.tolist()
    live = generated
    while True:
        for row, token in zip(live, adjust(decoder.tokens, decoder.next_logits()).argmax(-1).tolist(), strict=True):
            row.append(token)
        going = [at for at, row in enumerate(live) if row[-1] not in ends and len(row) < settings.max_length]
        if not going:
            return generated
        live = [live[at] for at in going]
        decoder.extend(going, [row[-1] for row in live])


@dataclass
class _Input:
    scores: list[float]  # Each live beam has a score.
    ended: list[tuple[float, list[int]]] = field(default_factory=list)  # The best finished beam is first.


def _beams(decoder: _SearchRows, adjust: Any, settings: Any, ends: list[int]) -> list[list[int]]:
    beams, start, penalty = settings.num_beams, decoder.tokens.shape[1], settings.length_penalty
    inputs = live = [_Input([0.0] + [_IMPOSSIBLE] * (beams - 1)) for _ in range(len(decoder.tokens) // beams)]
    while True:
        scores = adjust(decoder.tokens, decoder.next_logits().log_softmax(-1))
        scores += scores.new_tensor([score for each in live for score in each.scores])[:, None]
        # This takes enough candidates that a full set of beams is left, however many of them end.
        best, places = scores.reshape(len(live), -1).topk(max(2, 1 + len(ends)) * beams)
        length = decoder.tokens.shape[1] + 1
        hoped_length = settings.max_length if settings.early_stopping == "never" and penalty > 0 else length

        going, rows, tokens = [], [], []
        for at, (each, own_scores, own_places) in enumerate(zip(live, best.tolist(), places.tolist(), strict=True)):
            open_ended = []
            for rank, (score, place) in enumerate(zip(own_scores, own_places, strict=True)):
                row, token = at * beams + place // scores.shape[1], place % scores.shape[1]
                if token not in ends and length < settings.max_length:
                    open_ended.append((score, row, token))
                elif rank < beams and (score > _IMPOSSIBLE / 2 or not each.ended):
                    each.ended.append((score / (length - start) ** penalty, [*decoder.tokens[row].tolist(), token]))
            each.ended = sorted(each.ended, key=lambda ended: -ended[0])[:beams]
            if not open_ended:
                continue
            hopeless = bool(each.ended) and open_ended[0][0] / (hoped_length - start) ** penalty <= each.ended[-1][0]
            if len(each.ended) < beams or not (settings.early_stopping is True or hopeless):
                going.append(each)
                each.scores = [score for score, _, _ in open_ended[:beams]]
                rows += [row for _, row, _ in open_ended[:beams]]
                tokens += [token for _, _, token in open_ended[:beams]]
        if not going:
            wanted = range(settings.num_return_sequences)
            return [each.ended[min(rank, len(each.ended) - 1)][1] for each in inputs for rank in wanted]
        live = going
        decoder.extend(rows, tokens)
