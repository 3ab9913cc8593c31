"""Serves automatic-speech-recognition with CTC models, and with generative models other than Whisper."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

from tiffin.engines.model import ModelSource
from tiffin.errors import BadInput, StartupError, one_line
from tiffin.hub.files import read_json
from tiffin.media.audio import AudioWindow, Samples, find_pause, windows
from tiffin.runner.handler import Item

from ._intercepted import InterceptedHandler, Notes
from ._sound import long_enough, sound_batching
from ._transcripts import Clip, Recognizer, SpeechParameters, TranscriptState, spans

# A recording up to this length is not cut, as in the toolkit. Memory grows quickly with the length.
_WHOLE_SECONDS = 60
_WINDOW_SECONDS = 15
_GENERATED_SECONDS = 30
# A segment ends at a pause of this length, or before it grows past _SEGMENT_SECONDS.
_PAUSE_SECONDS = 0.5
_SEGMENT_SECONDS = 7


class SpeechRecognition(Recognizer, InterceptedHandler[TranscriptState]):
    tasks: ClassVar = {"automatic-speech-recognition": "@speech.wav"}

    @classmethod
    def suits(cls, folder: Path) -> bool:
        return read_json(folder / "config.json", {}).get("model_type") != "whisper"

    def load(self, source: ModelSource) -> None:
        from tiffin.engines.pipelines.generation import GenerationBatching
        from tiffin.engines.torch.pretrained import load_pipeline

        self._pipeline = pipeline = load_pipeline(source, source.task)
        self.rate = pipeline.feature_extractor.sampling_rate
        self._ctc = pipeline.type.startswith("ctc")
        if self._ctc and (folder := source.folder_with("config.json")).joinpath("language_model").is_dir():
            pipeline.decoder, pipeline.type = _beam_decoder(folder, source.settings.model_name), "ctc_with_lm"
        self._unit = getattr(pipeline, "_align_to", getattr(pipeline.model.config, "inputs_to_logits_ratio", 1))
        if self._ctc:
            self.batching = sound_batching(pipeline.model, per_frame=True)
        else:
            self.batching = GenerationBatching(pipeline.model, pipeline.tokenizer, pads=False)

    def check(self, parameters: SpeechParameters) -> None:
        if parameters.task == "translate" or parameters.return_language:
            raise BadInput("only Whisper models translate speech or name its language")
        if parameters.return_timestamps and not self._ctc:
            raise BadInput("this model gives no timestamps")
        if parameters.return_timestamps == "char" and self._pipeline.type == "ctc_with_lm":
            raise BadInput('this model has a language model, which gives timestamps only for words; ask for "word"')

    def cut(self, pieces: Iterator[Samples], parameters: SpeechParameters) -> Iterator[AudioWindow]:
        if not self._ctc:  # These models give no timestamps by which to join overlapping windows.
            seconds = max(1, parameters.chunk_length_s or _GENERATED_SECONDS)
            return windows(
                pieces, round(seconds * self.rate), find_end=partial(find_pause, rate=self.rate, or_quietest=True)
            )
        if parameters.chunk_length_s:
            return self.overlapping(pieces, parameters.chunk_length_s, parameters, self._unit)
        held, count = [], 0
        for piece in pieces:
            held.append(piece)
            count += len(piece)
            if count > _WHOLE_SECONDS * self.rate:
                return self.overlapping(chain(held, pieces), _WINDOW_SECONDS, parameters, self._unit)
        return windows(held, count)

    def window_item(self, window: AudioWindow, clip: Clip) -> Item:
        return self.start(partial(self._recognize, window, clip.parameters))

    def _recognize(self, window: AudioWindow, parameters: SpeechParameters, notes: Notes) -> dict[str, Any]:
        inputs = next(self._pipeline.preprocess(long_enough(window.samples)))
        if window.left or window.right:
            inputs["stride"] = (len(window.samples), window.left, window.right)
        notes.seed = parameters.seed
        return self._pipeline.forward(
            inputs, **({} if self._ctc else parameters.generate_options(self._pipeline.model))
        )

    def transcript(self, clip: Clip, outputs: list[Any]) -> dict[str, Any]:
        for output in outputs:
            output.pop("is_last", None)
        if not self._ctc:
            texts = [self._pipeline.postprocess([output])["text"] for output in outputs]
            return {"text": texts[0] if len(texts) == 1 else " ".join(text.strip() for text in texts)}
        wanted = clip.parameters.return_timestamps
        result = self._pipeline.postprocess(
            outputs, return_timestamps="char" if wanted == "char" else wanted and "word"
        )
        if not clip.detailed:
            return result
        words = spans(result["chunks"], "word", clip.seconds)
        details = {"language": clip.parameters.language or "", "duration": clip.seconds, "segments": _segments(words)}
        return {"text": result["text"], **details, **({"words": words} if wanted == "word" else {})}


def _beam_decoder(folder: Path, name: str) -> Any:
    try:
        import_module("kenlm")  # Without kenlm, pyctcdecode imports well and fails later.
        decoder = import_module("pyctcdecode").BeamSearchDecoderCTC
    except ImportError as error:
        raise StartupError(
            f"{name} is decoded with its language_model folder, which needs `pip install kenlm pyctcdecode` "
            f"({one_line(error, 100)}); a copy of the model without that folder is decoded greedily"
        ) from None
    return decoder.load_from_dir(str(folder), unigram_encoding="utf-8")


def _segments(words: list[dict[str, Any]]) -> list[dict[str, Any]]:
    segments: list[dict[str, Any]] = []
    for word in words:
        last = segments[-1] if segments else None
        if last and word["start"] - last["end"] < _PAUSE_SECONDS and word["end"] - last["start"] < _SEGMENT_SECONDS:
            last.update(end=word["end"], text=f"{last['text']} {word['word']}")
        else:
            segments.append({"id": len(segments), "start": word["start"], "end": word["end"], "text": word["word"]})
    return segments
