"""The base of the two speech recognizers. It cuts a recording into windows, and each window is an item."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from tiffin.errors import BadInput
from tiffin.media.audio import AudioWindow, Samples, read_audio, windows
from tiffin.media.results import plain
from tiffin.messages import Request
from tiffin.runner.handler import Handler, Item

from ._generation import GenerateParameters
from ._inputs import each_input, in_groups, unlisted


class SpeechParameters(GenerateParameters):
    return_timestamps: bool | Literal["word", "char", "segment"] = False
    chunk_length_s: float | None = Field(None, ge=0, le=120)
    stride_length_s: float | tuple[float, float] | None = None
    return_language: bool = False
    language: str | None = Field(None, max_length=40)
    task: Literal["transcribe", "translate"] | None = None
    prompt: str | None = Field(None, max_length=100_000)


@dataclass
class Clip:
    parameters: Any
    detailed: bool
    windows: int = 0
    seconds: float = 0


class TranscriptState(NamedTuple):
    clips: list[Clip]
    single: bool


class Recognizer(Handler[TranscriptState]):
    parameters: ClassVar[type[SpeechParameters]] = SpeechParameters
    takes_media = True
    slow = True
    rate: int

    @abstractmethod
    def check(self, parameters: Any) -> None:
        """Refuses what this model cannot do, before any sound is decoded."""

    @abstractmethod
    def cut(self, pieces: Iterator[Samples], parameters: Any) -> Iterator[AudioWindow]: ...

    @abstractmethod
    def window_item(self, window: AudioWindow, clip: Clip) -> Item: ...

    @abstractmethod
    def transcript(self, clip: Clip, outputs: list[Any]) -> dict[str, Any]: ...

    def prepare(self, request: Request) -> tuple[Iterable[Item], TranscriptState]:
        given, single = each_input(request, ["audio"], self.parameters)
        for each in given:
            self.check(each.parameters)
        clips = [Clip(each.parameters, request.detailed) for each in given]

        def items() -> Iterator[Item]:
            for (value, where, parameters), clip in zip(given, clips, strict=True):
                for window in self.cut(read_audio(value, where, self.rate), parameters):
                    clip.windows += 1
                    clip.seconds = (window.start + len(window.samples)) / self.rate
                    yield self.window_item(window, clip)

        return items(), TranscriptState(clips, single)

    def finish(self, state: TranscriptState, outputs: list[Any]) -> Any:
        results = list(map(self.transcript, state.clips, in_groups(outputs, (clip.windows for clip in state.clips))))
        return unlisted(plain(results), state.single)

    def overlapping(
        self, pieces: Iterable[Samples], seconds: float, parameters: SpeechParameters, unit: int = 1, **options: Any
    ) -> Iterator[AudioWindow]:
        """Cuts a recording into overlapping windows. `unit` is the number of samples in one of the model's frames."""
        stride = seconds / 6 if parameters.stride_length_s is None else parameters.stride_length_s
        strides = stride if isinstance(stride, tuple) else (stride, stride)
        if seconds < 1 or min(strides) < 0 or sum(strides) > 0.9 * seconds:
            raise BadInput("chunk_length_s must be at least 1, and its two strides together at most 0.9 of it")
        length, left, right = (round(each * self.rate / unit) * unit for each in (seconds, *strides))
        return windows(pieces, length, left, right, **options)


def spans(chunks: list[dict[str, Any]], name: str, seconds: float) -> list[dict[str, Any]]:
    """Converts the pipeline's chunks to OpenAI's form, in which the last one too must have an end."""
    found: list[dict[str, Any]] = []
    for chunk in chunks:
        start, end = chunk["timestamp"]
        start = min(found[-1]["end"] if start is None and found else start or 0.0, seconds)
        text = chunk["text"].strip() if name == "word" else chunk["text"]
        found.append({name: text, "start": start, "end": max(start, min(seconds if end is None else end, seconds))})
    return found
