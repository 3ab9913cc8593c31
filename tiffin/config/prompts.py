"""Prompt templates, from the file that TIFFIN_PROMPTS names."""

import json
import re
from pathlib import Path
from string import Formatter
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from tiffin.config.config_file import read_config_file
from tiffin.errors import BadInput, StartupError, TooLarge, quoted

MAX_FILLED_CHARACTERS = 16 << 20


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class _TemplateMessage(_Strict):
    role: str
    content: str

    @property
    def parts(self) -> list[tuple[str, str | None, str | None, str | None]]:
        """Returns the content's parts: a literal text, then the next placeholder's name, format and conversion."""
        return list(Formatter().parse(self.content))


class _LegendEntry(_Strict):
    field: str | None = None
    description: str | None = None


class PromptTemplate(_Strict):
    prompt_template: list[_TemplateMessage] = Field(default=[])
    prompt_legend: dict[str, _LegendEntry | None] = Field(default={})
    default_config: dict[str, Any] = Field(default={})
    # This names one of TIFFIN_MODELS. It is excluded because it is no part of a job's stored options.
    model: str | None = Field(default=None, exclude=True)

    @model_validator(mode="after")
    def _plain_places(self) -> Self:
        # Python's format strings could also read attributes, and pad to any width.
        parts = [part for message in self.prompt_template for part in message.parts]
        for _, name, form, conversion in parts:
            if name is not None and (not re.fullmatch(r"[^\W\d][\w -]*", name) or form or conversion):
                raise ValueError(f"{quoted(name)} is not a plain {{name}}; double any other braces")
        if unused := self.prompt_legend.keys() - {name for _, name, _, _ in parts}:
            raise ValueError(f"prompt_legend has {quoted(min(unused))}, which the template lacks")
        return self

    @property
    def variables(self) -> tuple[str, ...]:
        """Returns the names of the fields that fill the template."""
        names = (name for message in self.prompt_template for _, name, _, _ in message.parts)
        return tuple(dict.fromkeys(self._field(name) for name in names if name))

    def _field(self, name: str) -> str:
        return (self.prompt_legend.get(name) or _LegendEntry()).field or name

    def messages(self, variables: dict[str, Any], holder: str = "the body") -> Any:
        if not self.prompt_template:
            if not isinstance(given := variables.get("messages"), list) or not given or not isinstance(given[0], dict):
                raise BadInput(f'this prompt has no template, so {holder} needs a list of "messages"')
            return given
        parsed = [message.parts for message in self.prompt_template]
        names = [name for parts in parsed for _, name, _, _ in parts if name]
        fields = {name: self._field(name) for name in names}
        if missing := [field for field in fields.values() if variables.get(field) is None]:
            raise BadInput(f"{holder} lacks the variable{'s' * (len(missing) > 1)} {', '.join(map(quoted, missing))}")
        texts: dict[str | None, str] = {None: "", **{name: _text(variables[field]) for name, field in fields.items()}}
        if sum(len(texts[name]) for name in names) > MAX_FILLED_CHARACTERS:
            raise TooLarge(f"the filled prompt would have more than {MAX_FILLED_CHARACTERS} characters")
        return [
            {"role": message.role, "content": "".join(literal + texts[name] for literal, name, _, _ in parts)}
            for message, parts in zip(self.prompt_template, parsed, strict=True)
        ]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def text_template(text: str) -> PromptTemplate:
    """Returns a template of one user message. Raises StartupError if the text is not a valid template."""
    try:
        return PromptTemplate(prompt_template=[_TemplateMessage(role="user", content=text)])
    except ValidationError as error:
        raise StartupError(f"the template: {_first_reason(error)}") from None


def read_templates(path: Path | None, data: bytes | None = None) -> dict[str, PromptTemplate]:
    """Returns the file's templates by name. Raises StartupError, with a message of one line, if it is not valid."""
    if path is None:
        return {}
    found = read_config_file("TIFFIN_PROMPTS", path, data)
    if not isinstance(found, dict) or not found:
        raise StartupError(f"TIFFIN_PROMPTS={path} must map each prompt's name to its prompt_template")
    templates = {}
    for name, entry in found.items():
        try:
            given = {key: each for key, each in entry.items() if each is not None} if isinstance(entry, dict) else entry
            templates[str(name)] = PromptTemplate.model_validate(given)
        except ValidationError as error:
            place = ".".join(map(str, (name, *error.errors()[0]["loc"])))
            raise StartupError(f"TIFFIN_PROMPTS={path}: {place}: {_first_reason(error)}") from None
    return templates


def _first_reason(error: ValidationError) -> str:
    return error.errors()[0]["msg"].removeprefix("Value error, ")
