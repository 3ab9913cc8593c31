"""Transcribes with the library's `generate`, which has timestamps, beams and sampling, and runs on any device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tiffin.engines.exports.checks import CheckCache
from tiffin.engines.model import ModelSource
from tiffin.engines.pipelines.options import OTHER_SETTINGS, is_off
from tiffin.engines.pipelines.search import searcher
from tiffin.engines.pipelines.tuning import tune
from tiffin.engines.tokenization.parts import load_part
from tiffin.engines.torch.pretrained import load_model
from tiffin.engines.whisper.windows import Spectrogram, WhisperFacts

if TYPE_CHECKING:
    from tiffin.engines.pipelines.native_seq2seq import NativeSeq2Seq

# These options need the library's search, because ours returns only tokens.
_LIBRARY_OPTIONS = (
    *OTHER_SETTINGS, "return_token_timestamps", "condition_on_prev_tokens",
    "compression_ratio_threshold", "logprob_threshold", "no_speech_threshold", "return_dict_in_generate",
)  # fmt: skip


class LibraryWhisper:
    def __init__(self, source: ModelSource, checks: CheckCache | None = None) -> None:
        self._model = model = load_model(source, ["AutoModelForSpeechSeq2Seq"])
        self.tokenizer = load_part(source, "tokenizer")
        self.facts = WhisperFacts.of(model, load_part(source, "feature_extractor"))
        self._settings = model.generation_config
        self.tuned = tune(model, source, checks)

    @torch.no_grad()
    def transcribe(
        self, windows: Sequence[Spectrogram], options: dict[str, Any], scored: Sequence[bool]
    ) -> list[dict[str, Any]]:
        """Returns the tokens and language of each window, in the form that the tokenizer's `_decode_asr` takes."""
        model = self._model
        features = torch.from_numpy(np.stack([each.features for each in windows])).to(model.device, model.dtype)
        heard = np.arange(features.shape[-1]) < np.array([[each.frames] for each in windows])
        mask = torch.from_numpy(heard).to(model.device, torch.int32)
        prompt, limit = self.facts.prompt_and_limit(options, self.tokenizer)
        options = {name: value for name, value in options.items() if name not in ("prompt", "max_length")}
        options["max_new_tokens"] = limit
        if prompt:
            options["prompt_ids"] = torch.tensor(prompt, device=model.device)

        is_plain = "temperature" not in options and all(self._is_off(options, name) for name in _LIBRARY_OPTIONS)
        native = self.tuned.native if is_plain else None
        if native:
            options["custom_generate"] = searcher(native)
        with self._encoding_once(), native.searching() if native else nullcontext():
            languages = self._languages(features, options.pop("language", None), native)
            if self.facts.multilingual:
                options["language"] = languages
            output = model.generate(features, attention_mask=mask, **options)
            results = [self._row(output, row, languages[row], limit) for row in range(len(features))]
            if any(scored):
                encoded = model.get_encoder()(features).last_hidden_state
                for row in np.flatnonzero(scored):
                    results[row] |= self._scores(encoded[row, None], results[row], options.get("task") or "transcribe")
        return results

    def _is_off(self, options: dict[str, Any], name: str) -> bool:
        return is_off(name, options.get(name, getattr(self._settings, name, None)))

    def _languages(self, features: torch.Tensor, given: str | None, native: "NativeSeq2Seq | None") -> list[str]:
        if given or not self.facts.multilingual:
            return [given or "<|en|>"] * len(features)
        if not native:
            return self.tokenizer.convert_ids_to_tokens(self._model.detect_language(features).tolist())
        beams = native.beams(self._model.get_encoder()(features)[0], None, 1)
        logits = beams.decode(np.full((len(features), 1), self._settings.decoder_start_token_id))
        names, ids = zip(*self._settings.lang_to_id.items(), strict=True)
        return [names[best] for best in logits[:, ids].argmax(1)]

    def _row(self, output: Any, row: int, language: str, limit: int) -> dict[str, Any]:
        tokens = (output if isinstance(output, torch.Tensor) else output["sequences"])[row].cpu().long()
        tokens = tokens[tokens != self._settings.pad_token_id]
        result = {"tokens": tokens[None], "language": language, "unfinished": len(tokens) >= limit}
        if not isinstance(output, torch.Tensor) and "token_timestamps" in output:
            times = [segment["token_timestamps"].cpu() for segment in output["segments"][row]]
            result["token_timestamps"] = torch.cat([torch.zeros(0), *times])[None]
        return result

    def _scores(self, encoded: torch.Tensor, result: dict[str, Any], task: str) -> dict[str, float]:
        """Scores a transcript by running the decoder over it once more, which costs one step."""
        start = self.facts.start(self.tokenizer, result["language"], task)
        ids = [*start, *result["tokens"][0].tolist(), self._settings.eos_token_id]
        tokens = torch.tensor(ids[: self._model.config.max_target_positions], device=encoded.device)
        logits = self._model(encoder_outputs=(encoded,), decoder_input_ids=tokens[None, :-1]).logits[0].float()
        log_probabilities = logits.log_softmax(-1)
        return {
            "avg_logprob": float(log_probabilities.gather(1, tokens[1:, None])[len(start) - 1 :].mean()),
            "no_speech_prob": float(log_probabilities[0, self.facts.no_speech].exp()),
        }

    @contextmanager
    def _encoding_once(self) -> Iterator[None]:
        """Runs the encoder, which is half of the work, once for language detection, transcription and scoring."""
        encoder, config = self._model.get_encoder(), self._model.config
        own, attention = encoder.forward, config._attn_implementation
        first: list[Any] = []

        def forward(input_features: torch.Tensor, *others: Any, **options: Any) -> Any:
            if not first:
                first.extend((input_features, own(input_features)))
            same = torch.equal(first[0], input_features)
            output = first[1] if same else own(input_features)
            # Beam search expands the output in place, so it gets a copy. Word timestamps need no encoder attentions.
            return type(output)(last_hidden_state=output.last_hidden_state)

        encoder.forward = forward
        try:
            yield
        finally:
            encoder.forward = own
            config._attn_implementation = attention  # Word timestamps switch the model to the slow attention.
