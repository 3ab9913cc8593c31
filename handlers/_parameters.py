"""The parameters that tasks share."""

from contextlib import suppress
from dataclasses import replace
from string import Formatter
from typing import Annotated, Any, ClassVar, Literal, Self

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from tiffin.engines.model import PROMPT_ROLES, Facts
from tiffin.engines.tokenization.tokens import Role, Side, TokenOptions
from tiffin.errors import BadInput, invalid_field, quoted

Truncation = bool | Literal["longest_first", "only_first", "only_second", "do_not_truncate"]

_CANNOT_CHANGE_AN_ANSWER = frozenset({
    "batch_size", "chunk_size", "convert_to_numpy", "convert_to_tensor", "ignore_warning", "metadata", "model",
    "num_workers", "options", "return_attention_mask", "return_length", "return_offsets_mapping",
    "return_special_tokens_mask", "return_tensors", "show_progress_bar", "stride", "timeout", "use_cache", "user",
    "verbose", "wait_for_model",
})  # fmt: skip


class Parameters(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    # This maps other servers' and libraries' names to our fields.
    synonyms: ClassVar[dict[str, str]] = {}
    # The members of these objects count as parameters themselves.
    groups: ClassVar[tuple[str, ...]] = ()
    # Null means "not given", except in these fields.
    nullable: ClassVar[frozenset[str]] = frozenset()
    any_case: ClassVar[frozenset[str]] = frozenset(
        {"activation_fn", "aggregation_strategy", "function_to_apply", "truncation_direction"}
    )

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        given, values = dict(given), {}
        for group in cls.groups:
            if not isinstance(members := given.pop(group, None) or {}, dict):
                raise BadInput(f"bad parameter {quoted(group)}: it must be an object")
            given = {**members, **given}
        for name, value in given.items():
            name = cls.synonyms.get(name, name)
            ignored = name in _CANNOT_CHANGE_AN_ANSWER and name not in cls.model_fields
            if not ignored and (value is not None or name in cls.nullable):
                values[name] = value.lower() if name in cls.any_case and isinstance(value, str) else value
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise invalid_field(error, "parameter", cls.model_fields) from None

    def given(self, *names: str) -> dict[str, Any]:
        """Returns the named fields that have a value. With no names, it looks at all fields."""
        return self.model_dump(include=set(names) or None, exclude_none=True)


class TextParameters(Parameters):
    synonyms: ClassVar = {"truncate": "truncation", "truncation_side": "truncation_direction"}

    truncation: Truncation | None = None
    truncation_direction: Side | None = None
    max_length: int | None = Field(None, ge=1)

    def cutting_only_if(self, allowed: bool) -> Self:
        """Turns truncation off, unless it is `allowed` or the caller has said something about it."""
        has_said = self.truncation is not None or self.truncation_direction
        is_limited = self.max_length and not getattr(self, "padding", False)
        return self if allowed or has_said or is_limited else self.model_copy(update={"truncation": False})

    def token_options(self, **more: Any) -> TokenOptions:
        truncation = self.truncation
        if isinstance(truncation, bool):
            truncation = "longest_first" if truncation else "do_not_truncate"
        return TokenOptions(truncation, self.max_length, self.truncation_direction, **more)


class TokenizerParameters(TextParameters):
    """The parameters that a transformers pipeline passes on to its tokenizer."""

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


class PromptParameters(TextParameters):
    """The parameters that choose a sentence-transformers prompt."""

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


class RoleParameters(PromptParameters):
    """The parameters that say whether a text is a query or a document, in the words of several vendors."""

    synonyms: ClassVar = {**PromptParameters.synonyms, "task": "input_type"}

    input_type: (
        Literal[
            "query", "search_query", "retrieval.query", "document", "passage", "search_document", "retrieval.passage"
        ]
        | None
    ) = None

    def role_options(self, facts: Facts, default: Role | None = None) -> TokenOptions:
        role = PROMPT_ROLES.get(self.prompt_name or "", default)
        if self.input_type:
            role = "query" if self.input_type.endswith("query") else "document"
        if self.prompt is None and self.prompt_name is None:
            return self.token_options(
                prompt=facts.prompts.get(self.input_type or "") or facts.prompt_of(role), role=role
            )
        return replace(self.prompted_options(facts), role=role)


class LabelParameters(Parameters):
    """The candidate labels of the zero-shot tasks."""

    synonyms: ClassVar = {"candidateLabels": "candidate_labels", "text_queries": "candidate_labels"}

    candidate_labels: list[Annotated[str, Field(max_length=10_000)]] = Field(min_length=1, max_length=1000)

    @field_validator("candidate_labels", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _split_at_commas(cls, value: Any) -> Any:
        # A query string or a form sends a list as JSON text.
        if isinstance(value, str) and value.lstrip().startswith("["):
            with suppress(orjson.JSONDecodeError):
                return orjson.loads(value)
        return [label.strip() for label in value.split(",") if label.strip()] if isinstance(value, str) else value


class HypothesisParameters(LabelParameters):
    hypothesis_template: str | None = Field(None, max_length=10_000)

    @field_validator("hypothesis_template")
    @classmethod
    def _one_plain_place(cls, template: str) -> str:
        # Anything but a plain placeholder is refused, since str.format can read attributes and pad to any width.
        places = [place[1:] for place in Formatter().parse(template) if place[1] is not None]
        if places != [("", "", None)] and (set(places) != {("0", "", None)} or len(places) > 8):
            raise ValueError("it needs one {} for the label, and other braces doubled")
        return template


class RankedParameters(Parameters):
    top_k: int = Field(5, ge=1)
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None
