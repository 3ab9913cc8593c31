"""The parameters that text tasks share."""

from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tiffin.engines.model import Facts
from tiffin.engines.tokens import Side, TokenOptions
from tiffin.errors import BadInput, invalid_field, quoted

_CANNOT_CHANGE_AN_ANSWER = frozenset({
    "batch_size", "chunk_size", "convert_to_numpy", "convert_to_tensor", "metadata", "num_workers", "options",
    "return_attention_mask", "return_length", "return_offsets_mapping", "return_special_tokens_mask",
    "return_tensors", "show_progress_bar", "stride", "use_cache", "user", "verbose", "wait_for_model",
})  # fmt: skip


class Parameters(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    # Other servers' and libraries' names for our fields.
    synonyms: ClassVar[dict[str, str]] = {"truncate": "truncation", "truncation_side": "truncation_direction"}
    # Null means "not given", except for these.
    nullable: ClassVar[frozenset[str]] = frozenset()
    any_case: ClassVar[frozenset[str]] = frozenset({"truncation_direction", "function_to_apply", "activation_fn"})

    truncation: bool | Literal["longest_first", "only_first", "only_second", "do_not_truncate"] | None = None
    truncation_direction: Side | None = None
    max_length: int | None = Field(None, ge=1)

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        values = {}
        for name, value in given.items():
            name = cls.synonyms.get(name, name)
            if name not in _CANNOT_CHANGE_AN_ANSWER and (value is not None or name in cls.nullable):
                values[name] = value.lower() if name in cls.any_case and isinstance(value, str) else value
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise invalid_field(error, "parameter", cls.model_fields) from None

    def token_options(self, **more: Any) -> TokenOptions:
        truncation = self.truncation
        if isinstance(truncation, bool):
            truncation = "longest_first" if truncation else "do_not_truncate"
        return TokenOptions(truncation, self.max_length, self.truncation_direction, **more)


class TokenizerParameters(Parameters):
    """What a transformers pipeline passes on to its tokenizer."""

    add_special_tokens: bool = True
    split_special_tokens: bool = False
    return_token_type_ids: bool = True
    padding: bool | Literal["longest", "max_length", "do_not_pad"] = False
    pad_to_multiple_of: int | None = Field(None, ge=1)
    padding_side: Side | None = None
    is_split_into_words: Literal[False] = False
    return_overflowing_tokens: Literal[False] = False

    def token_options(self, **more: Any) -> TokenOptions:
        options = super().token_options(
            add_special_tokens=self.add_special_tokens,
            split_special_tokens=self.split_special_tokens,
            token_types=self.return_token_type_ids,
            **more,
        )
        # Beside padding, transformers reads a lone max_length as a width to pad to, not as a place to cut.
        return replace(options, max_length=None) if self.padding and self.truncation is None else options


class PromptParameters(Parameters):
    """sentence-transformers' prompts."""

    prompt: str | None = Field(None, max_length=100_000)
    prompt_name: str | None = None

    def prompted_options(self, facts: Facts) -> TokenOptions:
        if self.prompt is not None:
            return self.token_options(prompt=self.prompt)
        if self.prompt_name is None:
            return self.token_options(prompt=facts.default_prompt)
        if self.prompt_name not in facts.prompts:
            known = ", ".join(facts.prompts) or "none"
            raise BadInput(f"unknown prompt_name {quoted(self.prompt_name)}; this model has: {known}")
        return self.token_options(prompt=facts.prompts[self.prompt_name])
