"""The options of `generate` that a caller may set. Others would load code or models, or depend on the batch."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tiffin.errors import BadInput

from ._parameters import Parameters

MAX_NEW_TOKENS = 4096
DEFAULT_NEW_TOKENS = 256

Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
_TokenId = Annotated[int, Field(ge=0)]
_IdList = Annotated[list[_TokenId], Field(min_length=1, max_length=10_000)]


class GenerateParameters(Parameters):
    groups: ClassVar[tuple[str, ...]] = ("generate_kwargs", "generation_parameters", "generate_parameters")

    max_new_tokens: int | None = Field(None, ge=1, le=MAX_NEW_TOKENS)
    min_new_tokens: int | None = Field(None, ge=0, le=MAX_NEW_TOKENS)
    max_length: int | None = Field(None, ge=2, le=MAX_NEW_TOKENS)
    min_length: int | None = Field(None, ge=0, le=MAX_NEW_TOKENS)
    num_beams: int | None = Field(None, ge=1, le=16)
    num_return_sequences: int | None = Field(None, ge=1, le=16)
    early_stopping: bool | Literal["never"] | None = None
    length_penalty: float | None = Field(None, ge=-10, le=10)
    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_k: int | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    typical_p: float | None = Field(None, gt=0, le=1)
    epsilon_cutoff: float | None = Field(None, ge=0, lt=1)
    eta_cutoff: float | None = Field(None, ge=0, lt=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    encoder_repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    no_repeat_ngram_size: int | None = Field(None, ge=0, le=100)
    encoder_no_repeat_ngram_size: int | None = Field(None, ge=0, le=100)
    renormalize_logits: bool | None = None
    bad_words_ids: list[_IdList] | None = Field(None, min_length=1, max_length=1000)
    suppress_tokens: _IdList | None = None
    forced_bos_token_id: _TokenId | None = None
    forced_eos_token_id: _TokenId | None = None
    decoder_start_token_id: _TokenId | None = None
    eos_token_id: _TokenId | _IdList | None = None
    pad_token_id: _TokenId | None = None
    max_time: float | None = Field(None, gt=0)
    seed: Seed | None = None

    def generate_options(self, model: Any, default: dict[str, Any] | None = None) -> dict[str, Any]:
        vocabulary = getattr(model.config.get_text_config(decoder=True), "vocab_size", None)
        return self.options_for(getattr(model, "generation_config", None), vocabulary, default)

    def options_for(
        self, settings: Any, vocabulary: int | None, default: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Returns the options for `generate`, given the model's generation config.

        The caller's win over the task's `default`, and those over the model's. If none says otherwise, generation is
        greedy and stops at 256 tokens.
        """
        own = self.given(*GenerateParameters.model_fields.keys() - {"seed"})
        require_known_tokens(own, vocabulary)
        options = {
            "num_beams": getattr(settings, "num_beams", None) or 1,
            "do_sample": bool(getattr(settings, "do_sample", False)),
            "use_cache": True,  # Some checkpoints were saved with the KV cache off, for training.
            **(default or {}),
            **own,
        }
        if self.temperature is not None and self.temperature < 1e-4:
            del options["temperature"]
            options["do_sample"] = False
        if self.max_new_tokens:
            options.pop("max_length", None)
        elif "max_length" in options:
            options["max_new_tokens"] = None  # Otherwise a pipeline's default would override max_length.
        elif getattr(settings, "max_length", None) in (None, 20) and not getattr(settings, "max_new_tokens", None):
            options["max_new_tokens"] = max(DEFAULT_NEW_TOKENS, self.min_new_tokens or 0, self.min_length or 0)
        return options


def require_known_tokens(options: dict[str, Any], vocabulary: int | None) -> None:
    for name, value in options.items():
        if vocabulary and name.endswith(("_id", "_ids", "suppress_tokens")) and _highest(value) >= vocabulary:
            raise BadInput(f"{name} is outside this model's vocabulary of {vocabulary} tokens")


def _highest(value: Any) -> int:
    return max(map(_highest, value)) if isinstance(value, list) else value
