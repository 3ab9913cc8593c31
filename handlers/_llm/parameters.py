"""The parameters of a language model: transformers' options, TGI's, and those that OpenAI's routes need."""

import re
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from tiffin.errors import BadInput

from .._generation import GenerateParameters

_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_REGEX_SIGNS = re.compile(r"[\\.+*?()|\[\]{}^$]")


def _listed(value: Any) -> Any:
    values = value if isinstance(value, list) else [value]
    return [each for each in values if each != ""]


_Stops = Annotated[list[Annotated[str, Field(max_length=1000)]], BeforeValidator(_listed), Field(max_length=64)]


class Function(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def arguments_schema(self) -> dict[str, Any]:
        """Returns the schema of the function's arguments.

        A plain list of arguments allows no others, since the caller's function would fail on a made-up one.
        """
        schema = self.parameters or {"properties": {}}
        listed, required = schema.get("properties"), schema.get("required", [])
        is_plain = isinstance(listed, dict) and isinstance(required, list) and schema.keys() <= _PLAIN_KEYWORDS
        closed = is_plain and all(str(name) in schema["properties"] for name in required)
        return {"type": "object", **schema} | ({"additionalProperties": False} if closed else {})


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class Grammar(BaseModel):
    type: Literal["json", "json_schema", "regex"]
    value: dict[str, Any] | str

    @property
    def json_schema(self) -> Any:
        value: Any = self.value
        with suppress(orjson.JSONDecodeError):
            value = orjson.loads(value) if isinstance(value, str) else value
        return value.get("schema", value) if self.type == "json_schema" and isinstance(value, dict) else value


class _NamedSchema(BaseModel):
    json_schema: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: _NamedSchema | None = None
    value: dict[str, Any] | str | None = None  # InferenceClient puts a schema or a pattern here.
    bare_schema: dict[str, Any] | None = Field(None, alias="schema")  # Clients of llama.cpp put a schema here.

    def grammar(self) -> Grammar | None:
        if self.type in ("text", "regex"):
            return None if self.type == "text" else Grammar(type="regex", value=self.value or {})
        given = (self.json_schema.json_schema if self.json_schema else None, self.value, self.bare_schema)
        schema = next((each for each in given if each is not None), None)
        return Grammar(type="json", value={"type": "object"} if schema is None else schema)


class StructuredOutputs(BaseModel):
    """This is vLLM's way to constrain an answer."""

    model_config = ConfigDict(extra="forbid")

    schema_: dict[str, Any] | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1)
    json_object: bool | None = None
    disable_any_whitespace: bool | None = None  # Our JSON never has free white space.

    def grammar(self) -> Grammar:
        choices = "|".join(_REGEX_SIGNS.sub(r"\\\g<0>", each) for each in self.choice) if self.choice else None
        found = [Grammar(type="regex", value=each) for each in (self.regex, choices) if each is not None]
        schemas = (self.schema_, {"type": "object"} if self.json_object else None)
        found += [Grammar(type="json", value=each) for each in schemas if each is not None]
        if len(found) != 1:
            raise BadInput("structured_outputs needs exactly one of json, regex, choice and json_object")
        return found[0]


class LanguageParameters(GenerateParameters):
    synonyms: ClassVar = {
        "max_tokens": "max_new_tokens",
        "max_completion_tokens": "max_new_tokens",
        "min_tokens": "min_new_tokens",
        "n": "num_return_sequences",
    }
    groups: ClassVar = (*GenerateParameters.groups, "tokenizer_encode_kwargs")

    # These lengths have no fixed maximum, because the model's context limits them.
    max_new_tokens: int | None = Field(None, ge=0)
    min_new_tokens: int | None = Field(None, ge=0)
    max_length: int | None = Field(None, ge=2)
    min_length: int | None = Field(None, ge=0)
    num_return_sequences: int | None = Field(None, ge=1, le=128)

    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] | None = None
    grammar: Grammar | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    best_of: Literal[1] = 1
    watermark: Literal[False] = False

    stop: _Stops = Field([])
    # These two are transformers' names. Unlike `stop`, they leave the stop string in the text.
    stop_sequence: _Stops = Field([])
    stop_strings: _Stops = Field([])
    include_stop_str_in_output: bool | None = None
    stop_token_ids: list[Annotated[int, Field(ge=0)]] = Field([], max_length=10_000)
    ignore_eos: bool = False

    cache_salt: str = Field("", max_length=1024)
    prompt_cache_key: str = Field("", max_length=1024)

    prefix: str = ""
    add_special_tokens: bool = True
    truncate: int | None = Field(None, ge=1)
    truncation: bool | Literal["longest_first", "only_first", "do_not_truncate"] = False
    handle_long_generation: Literal["hole"] | None = None
    padding: bool | Literal["longest", "do_not_pad"] = False

    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    enable_thinking: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    thinking_token_budget: int | None = Field(None, ge=0)
    verbosity: Literal["low", "medium", "high"] | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    documents: list[dict[str, Any]] | None = None
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True

    return_full_text: bool | None = None
    return_text: bool | None = None
    return_tensors: bool = False
    skip_special_tokens: bool = True
    # This is ignored, as in transformers 5, because it corrupts the text of these models.
    clean_up_tokenization_spaces: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int = Field(0, ge=0, le=20)

    @property
    def enforced(self) -> Grammar | None:
        """Returns the schema or pattern that the text must follow, under TGI's name, OpenAI's or vLLM's."""
        formats = (each.grammar() for each in (self.response_format, self.structured_outputs) if each)
        if len(given := [each for each in (self.grammar, *formats) if each]) > 1:
            raise BadInput("grammar, response_format and structured_outputs cannot be combined")
        return given[0] if given else None
