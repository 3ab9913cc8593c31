"""Serves audio-classification and zero-shot-audio-classification."""

from functools import partial
from typing import Any, ClassVar

from tiffin.engines.model import ModelSource
from tiffin.errors import TooLarge
from tiffin.media.audio import Samples, read_audio, windows

from ._inputs import Given
from ._intercepted import EachInput, Notes, run_steps
from ._parameters import HypothesisParameters, Parameters, RankedParameters
from ._sound import long_enough, sound_batching

_MAX_SECONDS = 180
_SAMPLES_PER_FRAME = 160


class AudioClassification(EachInput):
    tasks: ClassVar = {"audio-classification": "@sound.wav"}
    keys = ("audio", "audios")
    parameters: ClassVar[type[Parameters]] = RankedParameters
    takes_media = True

    def load(self, source: ModelSource) -> None:
        from tiffin.engines.torch.pretrained import load_pipeline

        self.pipeline = load_pipeline(source, source.task)
        self.batching = self.open_batching()
        extractor = self.pipeline.feature_extractor
        self._rate = extractor.sampling_rate
        # The extractors of Whisper, CLAP and AST cut at this length. We cut first, since CLAP's picks a random piece.
        own = getattr(extractor, "n_samples", None) or getattr(extractor, "nb_max_samples", None)
        frames = getattr(self.pipeline.model.config, "max_length", None) if hasattr(extractor, "num_mel_bins") else None
        own = own or (frames and (frames + 2) * _SAMPLES_PER_FRAME)
        self._limit, self._cuts = own or _MAX_SECONDS * self._rate, own or source.settings.tiffin_auto_truncate

    def open_batching(self) -> Any:
        return sound_batching(self.pipeline.model, per_frame=False)

    def answer(self, given: Given[Any], notes: Notes) -> Any:
        return run_steps(self.pipeline, partial(self._start_of, given, notes), **given.parameters.given())

    def _start_of(self, given: Given[Any], notes: Notes) -> Samples:
        cuts = windows(read_audio(given.value, given.where, self._rate), self._limit, right=1)
        first = next(cuts)
        if first.right and not self._cuts:  # The library would classify the whole recording.
            raise TooLarge(f"{given.where} is longer than {_MAX_SECONDS} s; cut it, or set TIFFIN_AUTO_TRUNCATE=1")
        notes.truncated = bool(first.right)
        return long_enough(first.samples)


class ZeroShotAudioClassification(AudioClassification):
    tasks: ClassVar = {"zero-shot-audio-classification": "@sound.wav"}
    example_parameters: ClassVar = {"candidate_labels": "speech,music"}
    parameters = HypothesisParameters

    def open_batching(self) -> Any:
        from tiffin.engines.pipelines.batching import DualBatching, text_padding

        return DualBatching(self.pipeline.model, text_padding(self.pipeline.tokenizer))
