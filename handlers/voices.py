"""Serves text-to-speech and text-to-audio."""

import re
import textwrap
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from tiffin.engines.model import ModelSource
from tiffin.errors import BadInput, TooLarge, quoted
from tiffin.media.audio import Samples
from tiffin.media.sound_files import at_speed, audio_bytes
from tiffin.messages import AUDIO_TYPES, JSON, Blob, Request
from tiffin.runner.handler import Item

from ._generation import GenerateParameters, require_known_tokens
from ._inputs import Given, each_input, in_groups, require_one_file, string, unlisted
from ._intercepted import InterceptedHandler, Notes

_MAX_CHARACTERS = 20_000
# Speech models are trained on sentences: longer texts make them stop early or run out of memory.
_PIECE_CHARACTERS = 300
_AFTER_SENTENCE = re.compile(r"(?<=[.!?;\u0964])\s+|(?<=[\u3002\uff01\uff1f])")
_VOICE_OPTIONS = {"speaker_id", "speaker_embeddings"}
_NOT_FOR_MUSIC = {"encoder_repetition_penalty", "encoder_no_repeat_ngram_size", "pad_token_id"}
_EARLY_ENDS = {"max_time", "eos_token_id"}


class VoiceParameters(GenerateParameters):
    groups: ClassVar = (*GenerateParameters.groups, "forward_params")

    speed: float = Field(1, ge=0.25, le=4)
    speaker_id: int | None = Field(None, ge=0)
    speaker_embeddings: list[float] | list[list[float]] | None = None
    guidance_scale: float | None = Field(None, ge=0, le=100)


class VoiceState(NamedTuple):
    given: list[Given[VoiceParameters]]
    piece_counts: list[int]
    single: bool
    accept: str


class TextToAudio(InterceptedHandler[VoiceState]):
    tasks: ClassVar = {"text-to-audio": "Good morning.", "text-to-speech": "Good morning."}
    parameters = VoiceParameters
    answer_types = (JSON, *AUDIO_TYPES)

    def load(self, source: ModelSource) -> None:
        from tiffin.engines.pipelines.batching import Batching
        from tiffin.engines.pipelines.generation import GenerationBatching
        from tiffin.engines.pipelines.vits import VitsBatching
        from tiffin.engines.torch.pretrained import load_pipeline

        self._pipeline = pipeline = load_pipeline(source, "text-to-audio")
        self._kind = pipeline.model.config.model_type
        if self._kind == "vits":
            self.batching = VitsBatching(pipeline.model, pipeline.tokenizer)
        elif self._kind == "musicgen":
            self.batching = GenerationBatching(pipeline.model, pipeline.tokenizer)
        else:  # Other models are not batched, because they do not say where each sound in a batch ends.
            self.batching = Batching(pipeline.model)
            self.batching.level = "none"

    def prepare(self, request: Request) -> tuple[Iterable[Item], VoiceState]:
        given, single = each_input(request, ["text", "text_inputs"], VoiceParameters)
        require_one_file(request, single)
        for value, where, _ in given:
            if not string(value, where).strip():
                raise BadInput(f"{where} is empty")
            if len(value) > _MAX_CHARACTERS:
                raise TooLarge(f"{where} has more than {_MAX_CHARACTERS} characters")
        state = VoiceState(given, [], single, request.accept)
        return self._items(state), state

    def _items(self, state: VoiceState) -> Iterator[Item]:
        for text, _, parameters in state.given:
            pieces = [text] if self._kind.startswith("musicgen") else _pieces(text)
            state.piece_counts.append(len(pieces))
            for piece in pieces:
                yield self.start(partial(self._sound, piece, parameters))

    def _sound(self, text: str, parameters: VoiceParameters, notes: Notes) -> Samples:
        import torch

        pipeline, model = self._pipeline, self._pipeline.model
        options = parameters.given(*VoiceParameters.model_fields.keys() - {"seed", "speed"})
        if "speaker_embeddings" in options:
            if len({len(row) for row in options["speaker_embeddings"] if isinstance(row, list)}) > 1:
                raise BadInput("the rows of speaker_embeddings differ in length")
            options["speaker_embeddings"] = torch.atleast_2d(torch.tensor(options["speaker_embeddings"]))
        if self._kind == "vits":
            options = parameters.given("speaker_id")  # VITS has no tokens to sample.
            if options.get("speaker_id", 0) >= (count := max(1, model.config.num_speakers)):
                raise BadInput(f"speaker_id must be less than {count}, the number of this model's voices")
        elif parameters.num_return_sequences not in (None, 1):
            raise BadInput("a text has one sound; leave out num_return_sequences")
        else:
            self._check_generation(options)
        if options.get("temperature", 1) < 1e-4:  # The library refuses to sample at so low a temperature.
            options = {name: each for name, each in options.items() if name != "temperature"} | {"do_sample": False}
        notes.seed = parameters.seed

        output = pipeline.forward(pipeline.preprocess(text), forward_params=options, generate_kwargs={})
        sound = pipeline.postprocess(output)["audio"]
        # The toolkit's answer keeps the model's batch and channel axes, which transformers 5 drops.
        axes = output.ndim if isinstance(output, torch.Tensor) else 3 if model.config.model_type == "musicgen" else 2
        return np.array(sound, np.float32, ndmin=axes)

    def _check_generation(self, options: dict[str, Any]) -> None:
        if self._kind == "speecht5":
            width, given = self._pipeline.model.config.speaker_embedding_dim, options.get("speaker_embeddings")
            if given is None or given.shape != (1, width):
                raise BadInput(f"this model needs speaker_embeddings, a list of {width} numbers")
        if self._kind in ("musicgen", "musicgen_melody", "bark") and (untaken := options.keys() & _VOICE_OPTIONS):
            raise BadInput(f"this model does not take the parameter {quoted(min(untaken))}")
        if self._kind.startswith("musicgen"):
            if untaken := options.keys() & _NOT_FOR_MUSIC:
                raise BadInput(f"this model does not take the parameter {quoted(min(untaken))}")
            if early := options.keys() & _EARLY_ENDS:  # MusicGen's codebooks are staggered to end at a planned step.
                raise BadInput(f"this model cannot stop early, so it does not take {min(early)}; use max_new_tokens")
            decoder = self._pipeline.model.config.decoder
            # MusicGen's start token lies just past its codebook.
            own_start = ("decoder_start_token_id", decoder.bos_token_id)
            require_known_tokens(dict(each for each in options.items() if each != own_start), decoder.vocab_size)
            if options.get("num_beams", 1) > 1:
                raise BadInput("this model has no beam search; leave out num_beams")
            if options.get("guidance_scale", 1) < 1:
                raise BadInput("this model's guidance_scale must be at least 1")

    def finish(self, state: VoiceState, outputs: list[Samples]) -> Any:
        rate = self._pipeline.sampling_rate
        results: list[Any] = []
        for given, pieces in zip(state.given, in_groups(outputs, state.piece_counts), strict=True):
            sound = np.concatenate(pieces, axis=-1)
            channels = sound.reshape(-1, sound.shape[-1])
            if given.parameters.speed != 1:
                channels = at_speed(channels, rate, given.parameters.speed)
            if state.accept == JSON:
                results.append({"audio": channels.reshape(*sound.shape[:-1], -1), "sampling_rate": rate})
            else:
                results.append(Blob(audio_bytes(channels, rate, state.accept), state.accept))
        return unlisted(results, state.single)


def _pieces(text: str) -> list[str]:
    """Splits a text into pieces, each with as many whole sentences as fit."""
    if len(text) <= _PIECE_CHARACTERS:
        return [text]
    pieces: list[str] = []
    for sentence in _AFTER_SENTENCE.split(text):
        for part in textwrap.wrap(sentence, _PIECE_CHARACTERS):
            if pieces and len(pieces[-1]) + len(part) < _PIECE_CHARACTERS:
                pieces[-1] += " " + part
            else:
                pieces.append(part)
    return pieces
