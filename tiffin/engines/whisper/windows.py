"""What both ways to run Whisper share: the facts of the model, a window's spectrogram, and a transcript's start."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import fft, sparse

from tiffin.engines.encoder import Floats

_START_TOKENS = 4  # A transcript starts with tokens for the start, the language, the task and timestamps.


class Spectrogram(NamedTuple):
    features: Floats  # The axes are mel band and frame.
    frames: int  # The rest is padding.


@dataclass(frozen=True)
class WhisperFacts:
    generation_config: dict[str, Any]  # This has only the settings that differ from the library's defaults.
    vocabulary_size: int
    source_positions: int
    target_positions: int
    rate: int
    seconds: int
    hop: int
    frame: int
    mel_filters: list[list[float]]

    @classmethod
    def of(cls, model: Any, extractor: Any) -> "WhisperFacts":
        config = model.config
        sizes = config.vocab_size, config.max_source_positions, config.max_target_positions
        timing = extractor.sampling_rate, extractor.chunk_length, extractor.hop_length, extractor.n_fft
        return cls(model.generation_config.to_diff_dict(), *sizes, *timing, extractor.mel_filters.T.tolist())

    @property
    def multilingual(self) -> bool:
        return bool(self.generation_config.get("is_multilingual"))

    @property
    def first_timestamp(self) -> int:
        return self.generation_config["no_timestamps_token_id"] + 1

    @property
    def no_speech(self) -> int:
        return self.first_timestamp - 2

    @cached_property
    def _filters(self) -> Any:
        return sparse.csr_array(np.array(self.mel_filters, np.float32))

    def spectrogram(self, samples: Floats) -> Spectrogram:
        """Returns the log-mel spectrogram of a window that is padded with silence, as the library's extractor does."""
        whole = np.zeros(self.rate * self.seconds, np.float32)
        whole[: len(samples)] = samples[: len(whole)]
        frames = np.lib.stride_tricks.sliding_window_view(np.pad(whole, self.frame // 2, "reflect"), self.frame)
        spectra = fft.rfft(frames[:: self.hop][:-1] * np.hanning(self.frame + 1)[:-1].astype(np.float32))
        levels = np.log10(np.maximum(self._filters @ (spectra.real**2 + spectra.imag**2).T, 1e-10))
        return Spectrogram((np.maximum(levels, levels.max() - 8) + 4) / 4, -(-len(samples) // self.hop))

    def prompt_and_limit(self, options: dict[str, Any], tokenizer: Any) -> tuple[list[int], int]:
        """Returns the ids that go before a transcript's start, and how many tokens may follow that."""
        prompt: list[int] = []
        if options.get("prompt"):
            marker, *ids = tokenizer.get_prompt_ids(options["prompt"]).tolist()
            prompt = [marker, *ids[-(self.target_positions // 2 - 1) :]]
        room = self.target_positions - _START_TOKENS - len(prompt)
        return prompt, min(options.get("max_new_tokens") or options.get("max_length") or room, room)

    def start(self, tokenizer: Any, language: str, task: str | None) -> list[int]:
        names = ["<|startoftranscript|>", *([language, f"<|{task}|>"] if self.multilingual else [])]
        return tokenizer.convert_tokens_to_ids(names)
