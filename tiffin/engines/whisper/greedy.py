"""Transcribes greedily and without timestamps on the native engine, as the library would. This imports no torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tiffin.engines.cpu.beams import CrossAttentionCache
from tiffin.engines.cpu.seq2seq import Seq2SeqNetwork
from tiffin.engines.encoder import Floats
from tiffin.engines.pipelines.options import listed
from tiffin.engines.whisper.windows import Spectrogram, WhisperFacts

# With any other setting, the library transcribes.
_OPTIONS = {"language", "max_length", "max_new_tokens", "prompt", "task", "use_cache"}
_MODEL_SETTINGS = {
    "_from_model_config", "alignment_heads", "begin_suppress_tokens", "bos_token_id", "decoder_start_token_id",
    "eos_token_id", "forced_decoder_ids", "is_multilingual", "lang_to_id", "max_initial_timestamp_index",
    "no_timestamps_token_id", "pad_token_id", "prev_sot_token_id", "suppress_tokens", "task_to_id",
    "transformers_version",
}  # fmt: skip


class GreedyWhisper:
    def __init__(self, network: Seq2SeqNetwork, facts: WhisperFacts, tokenizer: Any) -> None:
        self._network = network
        self._facts = facts
        self._tokenizer = tokenizer
        self._settings = settings = facts.generation_config
        self._ends = listed(settings.get("eos_token_id"))
        self._never, self._not_first = (
            [each for each in settings.get(name) or () if 0 <= each < facts.vocabulary_size]
            for name in ("suppress_tokens", "begin_suppress_tokens")
        )
        # A multilingual model is always told its language and task, which override these settings.
        start = [list(each) for each in settings.get("forced_decoder_ids") or ()]
        is_bare = not any(map(settings.get, ("lang_to_id", "language", "task")))
        self._has_usual_start = facts.multilingual or (is_bare and start in ([], [[1, facts.first_timestamp - 1]]))

    def takes(self, options: dict[str, Any]) -> bool:
        own = {name: value for name, value in self._settings.items() if name not in _MODEL_SETTINGS}
        others = {name: value for name, value in (own | options).items() if name not in _OPTIONS}
        is_greedy = others.pop("num_beams") == 1
        return self._has_usual_start and is_greedy and all(each is None or each is False for each in others.values())

    def transcribe(
        self, windows: Sequence[Spectrogram], options: dict[str, Any], scored: Sequence[bool]
    ) -> list[dict[str, Any] | None]:
        """Returns None for a window in which the model wrote a timestamp, after which the library may go back."""
        facts, states = self._facts, self._network.encode([each.features for each in windows])
        cross = self._network.projector.project(states)
        languages = self._languages(cross, len(windows), options["language"])
        starts = [facts.start(self._tokenizer, each, options.get("task")) for each in languages]
        prompt, limit = facts.prompt_and_limit(options, self._tokenizer)
        rows = self._decode(cross, [[*prompt, *each, facts.first_timestamp - 1] for each in starts], limit)
        return [
            {"tokens": np.array([row], int), "language": language, "unfinished": len(row) >= limit}
            | (self._scores(cross, at, start, row) if scored[at] else {})
            if max(row, default=0) < facts.first_timestamp
            else None
            for at, (row, start, language) in enumerate(zip(rows, starts, languages, strict=True))
        ]

    def _languages(self, cross: CrossAttentionCache, count: int, given: str | None) -> list[str]:
        if given or not self._facts.multilingual:
            return [given or "<|en|>"] * count
        logits = self._network.beams(cross).decode(np.full((count, 1), self._settings["decoder_start_token_id"]))
        names, ids = zip(*self._settings["lang_to_id"].items(), strict=True)
        return [names[best] for best in logits[:, ids].argmax(1)]

    def _decode(self, cross: CrossAttentionCache, starts: list[list[int]], limit: int) -> list[list[int]]:
        beams, ids = self._network.beams(cross), np.array(starts)
        live: list[list[int]] = [[] for _ in starts]
        rows = live
        for step in range(limit):
            logits = beams.decode(ids)
            logits[:, self._never if step else self._never + self._not_first] = -np.inf
            best = logits.argmax(1)
            if not (going := [at for at, token in enumerate(best.tolist()) if token not in self._ends]):
                break
            for at in going:
                live[at].append(int(best[at]))
            live, ids = [live[at] for at in going], best[going, None]
            beams.keep(going)
        return [[token for token in row if token != self._settings.get("pad_token_id")] for row in rows]

    def _scores(self, cross: CrossAttentionCache, window: int, start: list[int], row: list[int]) -> dict[str, float]:
        """Scores a transcript by running the decoder over it once more, which costs one step."""
        ids = np.array([*start, *row, self._ends[0]][: self._facts.target_positions])
        (beams := self._network.beams(cross)).keep([window])
        logits: Floats = beams.decode_all(ids[None, :-1])
        logits = logits - logits.max(1, keepdims=True)
        logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        return {
            "avg_logprob": float(logprobs[np.arange(len(ids) - 1), ids[1:]][len(start) - 1 :].mean()),
            "no_speech_prob": float(np.exp(logprobs[0, self._facts.no_speech])),
        }
