"""Builds the request that a job sends to the model for each row."""

from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from tiffin.config.prompts import PromptTemplate
from tiffin.errors import BadInput, TooLarge, quoted
from tiffin.formats.headers import INPUT_COLUMNS
from tiffin.formats.jsons import json_object, json_value
from tiffin.formats.row_json import encode
from tiffin.jobs import openai_lines
from tiffin.jobs.calls import RouteCall
from tiffin.jobs.sources import MEDIA_TYPES, Row
from tiffin.messages import MAX_MEDIA_BODY_BYTES

_LISTED_COLUMNS = 20
_MEDIA_COLUMNS = (("image",), ("audio",))
_DEFAULT_COLUMNS = (*INPUT_COLUMNS, ("messages",), ("prompt",), ("text",), *_MEDIA_COLUMNS)


@dataclass(frozen=True)
class RowRequestBuilder:
    columns: tuple[str, ...] = ()
    template: PromptTemplate | None = None
    chat: bool = False  # If this is false, a template's one message is sent as plain text.
    parameters: dict[str, Any] = field(default_factory=dict)

    @property
    def column_sets(self) -> tuple[tuple[str, ...], ...]:
        """Returns the sets of columns that can make a request. A row must have every column of one set."""
        if self.template and self.template.variables:
            return (self.template.variables,)
        return (self.columns,) if self.columns else _DEFAULT_COLUMNS

    def call(self, row: Row, openai: bool) -> RouteCall:
        """Returns the route call for the row. Raises BadInput if the row cannot make one."""
        if row.fault:
            raise BadInput(row.fault)
        if row.file:
            return self._file_call(row)
        if openai:
            return openai_lines.call_of(row.columns)
        inputs, own = self._inputs(row.columns), row.columns.get("parameters")
        parameters = {**(self.template.default_config if self.template else {}), **self.parameters}
        if isinstance(own, dict):  # Parquet gives each row the keys of all rows, so nulls are dropped.
            parameters |= {name: value for name, value in own.items() if value is not None}
        elif own and isinstance(own, str) and own.lstrip().startswith("{"):
            parameters |= json_object(own, "the column parameters")
        if self.chat and isinstance(inputs, str):
            inputs = [{"role": "user", "content": inputs}]
        if isinstance(inputs, list) and inputs and _is_message(inputs[0]):
            parameters = {"return_full_text": False, **parameters}  # The row already holds the question.
        return json_call(inputs, parameters)._replace(holds_files=isinstance(inputs, bytes) or self._reads_media(row))

    def _reads_media(self, row: Row) -> bool:
        """Says whether the row's input comes from a column named for images or recordings."""
        filled = {name.strip().lower() for name, value in row.columns.items() if value is not None}
        sets = (tuple(name.strip().lower() for name in names) for names in self.column_sets)
        return not self.template and next(filter(filled.issuperset, sets), None) in _MEDIA_COLUMNS

    def _inputs(self, columns: dict[str, Any]) -> Any:
        loose = {name.strip().lower(): value for name, value in reversed(columns.items())}

        def cell(name: str) -> Any:
            value = columns[name] if name in columns else loose.get(name.strip().lower())
            # A CSV holds them as JSON.
            if name == "messages" and isinstance(value, str) and value.lstrip().startswith("["):
                return json_value(value, "the column messages")
            # Hugging Face's data sets store an image or a recording as an object with the key "bytes".
            return value["bytes"] if isinstance(value, dict) and isinstance(value.get("bytes"), bytes) else value

        if self.template:
            variables = {name: cell(name) for name in (*self.template.variables, "messages")}
            messages = self.template.messages(variables, "the row")
            if self.template.variables and all(_is_empty(variables[name]) for name in self.template.variables):
                raise _empty(self.template.variables[0])
            return messages if self.chat else messages[0]["content"]
        for names in self.column_sets:
            if all(cell(name) is not None for name in names):
                for name in names:
                    if _is_empty(cell(name)):
                        raise _empty(name)
                return cell(names[0]) if len(names) == 1 else {name: cell(name) for name in names}
        if self.columns:
            raise BadInput(f"the row has no value for {quoted(next(x for x in self.columns if cell(x) is None))}")
        listed = ", ".join(map(quoted, islice(columns, _LISTED_COLUMNS))) or "its columns"
        raise BadInput(f"the row has no value for inputs, text or prompt; --column names one of {listed}")

    def _file_call(self, row: Row) -> RouteCall:
        assert row.file
        try:
            if not row.file.is_file():
                raise BadInput("it is not a plain file")
            if row.file.stat().st_size > MAX_MEDIA_BODY_BYTES:
                raise TooLarge(f"the file is larger than {MAX_MEDIA_BODY_BYTES >> 20} MiB")
            data = row.file.read_bytes()
        except OSError as error:
            raise BadInput(f"the file cannot be read: {error.strerror}") from None
        if self.parameters:
            return json_call(data, self.parameters)._replace(holds_files=True)
        return RouteCall("/", data, MEDIA_TYPES[row.file.suffix.lower()], holds_files=True)


def json_call(inputs: Any, parameters: dict[str, Any]) -> RouteCall:
    return RouteCall("/", encode({"inputs": inputs, "parameters": parameters} if parameters else {"inputs": inputs}))


def _is_empty(value: Any) -> bool:
    """Returns whether an input is empty. The model would not refuse it, but answer it like any other."""
    return not value.strip() if isinstance(value, str) else isinstance(value, bytes | list) and not value


def _empty(column: str) -> BadInput:
    return BadInput(f"the row's {quoted(column)} is empty")


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value
