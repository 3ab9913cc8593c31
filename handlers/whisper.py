"""Serves automatic-speech-recognition with Whisper."""

import re
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cache, partial
from itertools import compress, groupby
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple

import numpy as np
from pydantic import Field, model_validator

from tiffin.engines.model import ModelSource
from tiffin.engines.pipelines.options import require_consistent
from tiffin.engines.tokenization.parts import load_part
from tiffin.errors import BadInput, quoted
from tiffin.hub.files import read_json
from tiffin.media.audio import AudioWindow, Samples, find_pause, is_steady
from tiffin.runner.handler import Item
from tiffin.runner.plan import slow_costs

from ._intercepted import seeded
from ._seams import Passage, joined, timed_tokens
from ._transcripts import Clip, Recognizer, SpeechParameters, spans

if TYPE_CHECKING:
    from tiffin.engines.exports.checks import CheckCache, PassedCheck
    from tiffin.engines.whisper.greedy import GreedyWhisper
    from tiffin.engines.whisper.library import LibraryWhisper

_WINDOW_SIZE = 1000  # A window costs as much as this many tokens, so a batch on a CPU holds eight.
# Whisper makes up words for silence. A no-speech probability above this drops them only if the sound is steady too,
# because Whisper gives a short word as high a probability.
_NO_SPEECH = 0.5
_THRESHOLDS = ("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold")
# With these options, the library's result for one window depends on its batch, so such windows are not batched.
_UNBATCHED = ("condition_on_prev_tokens", *_THRESHOLDS)
_SPECIAL_TOKEN = re.compile(r"<\|[\w.]{1,20}\|>")

_Temperature = Annotated[float, Field(ge=0, le=100)]


class WhisperParameters(SpeechParameters):
    temperatures: list[_Temperature] | None = Field(None, min_length=1, max_length=10)
    condition_on_prev_tokens: bool | None = None
    compression_ratio_threshold: float | None = None
    logprob_threshold: float | None = None
    no_speech_threshold: float | None = None
    forced_decoder_ids: list[tuple[int, int | None]] = Field(default_factory=list, max_length=3)

    @model_validator(mode="before")
    @classmethod
    def _fallback_temperatures(cls, values: dict[str, Any]) -> dict[str, Any]:
        if isinstance(values.get("temperature"), list):
            values["temperatures"] = values.pop("temperature")
        return values


class _WindowInput(NamedTuple):
    features: Any
    place: tuple[int, int, int]  # These are the window's start, length and left stride, in samples.
    options: dict[str, Any]
    clip: Clip
    may_be_silent: bool


class WhisperRecognition(Recognizer):
    tasks: ClassVar = {"automatic-speech-recognition": "@speech.wav"}
    parameters = WhisperParameters

    @classmethod
    def suits(cls, folder: Path) -> bool:
        return read_json(folder / "config.json", {}).get("model_type") == "whisper"

    def __init__(self, source: ModelSource) -> None:
        from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

        from tiffin.engines.exports.checks import CheckCache

        self._source, self._names, self._codes = source, LANGUAGES, TO_LANGUAGE_CODE
        self._library: LibraryWhisper | None = None
        self._greedy: GreedyWhisper | None = None
        checks = CheckCache(source, "seq2seq")
        if passed := checks.read():
            self._reopen(passed)
        else:
            self._load_library(checks)
            if self._greedy:
                checks.write(self._tokenizer, asdict(self._facts))
        self._settings = SimpleNamespace(**self._facts.generation_config)
        self.rate = self._facts.rate
        self.costs = slow_costs(source.device)

    def _reopen(self, passed: "PassedCheck") -> None:
        from tiffin.engines.cpu.seq2seq import Seq2SeqNetwork
        from tiffin.engines.exports.checkpoint import CheckpointTensors
        from tiffin.engines.whisper.greedy import GreedyWhisper
        from tiffin.engines.whisper.windows import WhisperFacts

        source = self._source
        self._facts = WhisperFacts(**passed.facts)
        self._tokenizer = load_part(source, "tokenizer", passed.tokenizer_class)
        tensors = CheckpointTensors(source.weights, passed.places)
        network = Seq2SeqNetwork(passed.specs, tensors, source.threads, source.bits)
        self._greedy = GreedyWhisper(network, self._facts, self._tokenizer)

    def _load_library(self, checks: "CheckCache | None" = None) -> "LibraryWhisper":
        """After a start that has skipped the check, the first request that needs the library waits for this."""
        from tiffin.engines.whisper.library import LibraryWhisper

        self._library = library = LibraryWhisper(self._source, checks)
        self._facts, self._tokenizer = library.facts, library.tokenizer
        if native := library.tuned.native:
            from tiffin.engines.whisper.greedy import GreedyWhisper

            self._greedy = GreedyWhisper(native.network, self._facts, self._tokenizer)
        return library

    def describe(self) -> dict[str, Any]:
        engine = self._library.tuned.describe() if self._library else {"engine": "numba", "engine_reason": None}
        return {**engine, "batch_sharing": "any"}

    def check(self, parameters: WhisperParameters) -> None:
        if parameters.return_timestamps == "char":
            raise BadInput('Whisper has no timestamps for characters; return_timestamps may be true or "word"')
        if (parameters.chunk_length_s or 0) > self._facts.seconds:
            raise BadInput(f"chunk_length_s may be at most {self._facts.seconds}, which is all that Whisper hears")
        if (parameters.num_return_sequences or 1) > 1:
            raise BadInput("a recording has one transcript; leave out num_return_sequences")
        if parameters.no_speech_threshold is not None and parameters.logprob_threshold is None:
            raise BadInput("no_speech_threshold works only beside logprob_threshold, which is usually -1")
        if parameters.prompt and (mark := _SPECIAL_TOKEN.search(parameters.prompt)):
            raise BadInput(f"the prompt may not hold one of Whisper's own tokens, such as {quoted(mark[0])}")
        self._language(parameters)
        options = parameters.options_for(self._settings, self._facts.vocabulary_size)
        require_consistent((self._facts.generation_config | options).get)

    def _forced(self, parameters: WhisperParameters, tokens: dict[str, int]) -> str | None:
        """Returns the token that forced_decoder_ids names. That is how transformers 4 set the language and the task."""
        ids = {token_id for _, token_id in parameters.forced_decoder_ids}
        return next((name for name, token_id in tokens.items() if token_id in ids), None)

    def _language(self, parameters: WhisperParameters) -> str | None:
        if not parameters.language:
            return self._forced(parameters, getattr(self._settings, "lang_to_id", {}))
        # A region, as in en-US, is dropped.
        name = parameters.language.lower().strip("<|>").replace("_", "-").partition("-")[0]
        token = f"<|{self._codes.get(name, name)}|>"
        known = self._settings.lang_to_id if self._facts.multilingual else ["<|en|>"]
        if token not in known:
            raise BadInput(
                f"this model does not know the language {quoted(parameters.language)}; use a code, such as en"
            )
        return token

    def cut(self, pieces: Iterator[Samples], parameters: WhisperParameters) -> Iterator[AudioWindow]:
        # A cut in a pause needs no overlap, which saves a third of the work.
        seconds = parameters.chunk_length_s or self._facts.seconds
        return self.overlapping(pieces, seconds, parameters, find_end=partial(find_pause, rate=self.rate))

    def window_item(self, window: AudioWindow, clip: Clip) -> Item:
        parameters = clip.parameters
        options = parameters.options_for(self._settings, self._facts.vocabulary_size) | parameters.given(
            "prompt", *_UNBATCHED
        )
        options |= {"language": self._language(parameters), "return_timestamps": bool(parameters.return_timestamps)}
        if self._facts.multilingual:
            options["task"] = parameters.task or self._forced(parameters, self._settings.task_to_id) or "transcribe"
        if parameters.temperatures or parameters.given(*_THRESHOLDS):
            options["temperature"] = tuple(parameters.temperatures or [parameters.temperature or 0.0])
        # Word timestamps are aligned over the steps of a batch's longest row, so such a window is not batched.
        if words := parameters.return_timestamps == "word":
            options |= {"return_token_timestamps": True, "return_segments": True}
        features = self._facts.spectrogram(window.samples)
        # A caller who sets the library's own threshold gets the library's judgement.
        may_be_silent = parameters.no_speech_threshold is None and is_steady(window.samples, self.rate)
        place = (window.start, len(window.samples), window.left)
        data = _WindowInput(features, place, options, clip, may_be_silent)
        key = object() if words or parameters.given("seed", *_UNBATCHED) else (repr(options), clip.detailed)
        return Item(data, _WINDOW_SIZE * options["num_beams"], key)

    def compute(self, items: Sequence[Item]) -> list[dict[str, Any]]:
        options, clip = items[0].data.options, items[0].data.clip
        scored = [clip.detailed or item.data.may_be_silent for item in items]
        results = self._transcribe([item.data.features for item in items], options, scored, clip.parameters.seed)
        for item, result in zip(items, results, strict=True):
            item.unfinished = result.pop("unfinished")
            if item.data.may_be_silent and result["no_speech_prob"] > _NO_SPEECH:
                result |= {name: result[name][:, :0] for name in ("tokens", "token_timestamps") if name in result}
                item.unfinished = False
            result |= {
                name: each / self.rate for name, each in zip(("start", "seconds", "left"), item.data.place, strict=True)
            }
        return results

    def _transcribe(
        self, windows: list[Any], options: dict[str, Any], scored: list[bool], seed: int | None
    ) -> list[dict[str, Any]]:
        found: list[Any] = [None] * len(windows)
        if self._greedy and self._greedy.takes(options):
            found = self._greedy.transcribe(windows, options, scored)
        if left := [at for at, result in enumerate(found) if result is None]:
            library = self._library or self._load_library()
            with seeded(seed):
                results = library.transcribe([windows[at] for at in left], options, [scored[at] for at in left])
            for at, result in zip(left, results, strict=True):
                found[at] = result
        return found

    def transcript(self, clip: Clip, outputs: list[Any]) -> dict[str, Any]:
        parameters = clip.parameters
        wanted = "word" if parameters.return_timestamps == "word" else bool(parameters.return_timestamps)
        if not clip.detailed:
            return self._decoded(outputs, wanted, parameters.return_language)
        result = self._decoded(outputs, True, False)
        own_starts = [output["start"] + output["left"] for output in outputs]
        segments = []
        for at, span in enumerate(spans(result["chunks"], "text", clip.seconds)):
            window = outputs[bisect_right(own_starts, (span["start"] + span["end"]) / 2) - 1]
            text = span["text"].encode()
            segments.append(
                {
                    "id": at,
                    "seek": round(window["start"] * 100),
                    **span,
                    "tokens": self._tokenizer.encode(span["text"], add_special_tokens=False),
                    "temperature": parameters.temperature or 0.0,
                    "avg_logprob": window["avg_logprob"],
                    "compression_ratio": len(text) / len(zlib.compress(text)),
                    "no_speech_prob": window["no_speech_prob"],
                }
            )
        language = self._names[outputs[0]["language"].strip("<|>")]
        details = {"text": result["text"], "language": language, "duration": clip.seconds, "segments": segments}
        if wanted == "word":
            details["words"] = spans(self._decoded(outputs, "word", False)["chunks"], "word", clip.seconds)
        return details

    def _decoded(self, outputs: list[Any], timestamps: bool | str, with_language: bool) -> dict[str, Any]:
        zero = self._facts.first_timestamp
        precision = self._facts.seconds / self._facts.source_positions
        options = {"return_timestamps": timestamps, "return_language": with_language, "time_precision": precision}
        windows = (_passage(output, zero, precision) for output in outputs)
        passages = joined(windows, cache(partial(self._spelling, zero)), zero)
        text, chunks = "", []
        for passage in passages:
            own, more = self._tokenizer._decode_asr([self._as_output(passage)], **options)
            text += own
            # Only the recording's last words may lack an end.
            end = None if passage is passages[-1] else passage.end
            chunks += [_ending_by(chunk, end) for chunk in more.get("chunks", ())]
        if timestamps and len(outputs) > 1:
            _put_in_order(chunks, passages[-1].end)
        return {"text": text, "chunks": chunks} if timestamps or with_language else {"text": text}

    def _spelling(self, zero: int, token_id: int) -> str | int:
        """Returns a token without case or punctuation, in which windows differ if one heard only part of a sentence."""
        text = self._tokenizer.decode([token_id], skip_special_tokens=True) if token_id < zero else ""
        is_part_of_a_character = "\N{REPLACEMENT CHARACTER}" in text
        return token_id if is_part_of_a_character else "".join(filter(str.isalnum, text.casefold()))

    def _as_output(self, passage: Passage) -> dict[str, Any]:
        """Puts the language tokens back, since the tokenizer needs them to find words in a language without spaces."""
        ids: list[int] = []
        times: list[float] = []
        for language, tokens in groupby(passage.tokens, lambda token: token.language):
            ids.append(self._tokenizer.convert_tokens_to_ids(language))
            times.append(times[-1] if times else passage.start)
            for token in tokens:
                ids.append(token.id)
                times.append(token.time)
        return {"tokens": np.array([ids], int), "token_timestamps": np.array([times])}


def _passage(output: dict[str, Any], zero: int, precision: float) -> Passage:
    given: list[int] = output["tokens"][0].tolist()
    times = output["token_timestamps"][0].tolist() if "token_timestamps" in output else [0.0] * len(given)
    ids, kept, offset = [], [True] * len(given), 0
    # Where `generate` went back for a window's last words, their times restart at zero, which the joining would
    # misread. Three timestamps in a row show that: an end, the place to go back to, and the new start.
    for at, token in enumerate(given):
        if at >= 2 and min(given[at - 2 : at + 1]) >= zero:
            offset += given[at - 1] - zero
            kept[at - 1] = False
        ids.append(token + offset if token >= zero else token)
    span = (output["start"], output["start"] + output["seconds"])
    return timed_tokens([*compress(ids, kept)], [*compress(times, kept)], output["language"], span, zero, precision)


def _put_in_order(chunks: list[dict[str, Any]], seconds: float) -> None:
    """Keeps the timestamps from going back, since two windows may disagree on when the same words were said."""
    reached = 0.0
    for chunk in chunks:
        for at, time in enumerate(chunk["timestamp"]):
            if time is not None:
                chunk["timestamp"][at] = reached = round(min(max(time, reached), seconds), 2)


def _ending_by(chunk: dict[str, Any], end: float | None) -> dict[str, Any]:
    if "timestamp" not in chunk:
        return chunk
    times = [each if end is None else min(end, end if each is None else each) for each in chunk["timestamp"]]
    return {**chunk, "timestamp": [None if each is None else round(each, 2) for each in times]}
