"""The bodies of OpenAI's completions and chat completions, and the requests that they stand for."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from tiffin.errors import BadInput
from tiffin.front.protocols.generation import GenerationBody, allowed_tools, objects, string_at
from tiffin.front.protocols.openai.routes import embedding_inputs
from tiffin.messages import Json, Request

# The handler knows these by the same names, and checks them.
_PASSED_ON = {
    "n", "stop", "presence_penalty", "frequency_penalty", "logit_bias", "min_tokens", "stop_token_ids", "ignore_eos",
    "include_stop_str_in_output", "skip_special_tokens", "prompt_cache_key", "response_format", "structured_outputs",
}  # fmt: skip
_PASSED_ON_FOR_CHAT = {
    "tools", "tool_choice", "parallel_tool_calls", "continue_final_message", "add_generation_prompt",
    "reasoning_effort", "thinking_token_budget", "verbosity",
}  # fmt: skip


class OpenAiBody(GenerationBody):
    prompt_cache_key: str = ""  # This selects a separate prefix cache.
    # None of these changes an answer.
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_retention: Any = None
    prompt_cache_options: Any = None

    @property
    def has_own_cache(self) -> bool:
        return bool(self.cache_salt or self.prompt_cache_key)


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _ChoicesBody(OpenAiBody):
    stream_options: _StreamOptions = _StreamOptions()
    response_format: dict[str, Any] | None = None
    n: int = Field(1, ge=1, le=128)
    stop: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    logit_bias: Any = None
    # vLLM has these fields too.
    min_tokens: int | None = Field(None, ge=0)
    stop_token_ids: Any = None
    ignore_eos: Any = None
    include_stop_str_in_output: Any = None
    skip_special_tokens: bool | None = None
    structured_outputs: dict[str, Any] | None = None
    # Neither of these changes an answer.
    store: Any = None
    prediction: Any = None

    def _passed_on(self, names: set[str]) -> Json:
        return {name: getattr(self, name) for name in names}


class CompletionBody(_ChoicesBody):
    prompt: Any
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)
    best_of: int | None = None
    suffix: Literal[""] = ""

    def request(self) -> Request:
        if self.best_of not in (None, self.n):
            raise BadInput("best_of is not supported, unless it equals n")
        scored = self.logprobs is not None
        return self.request_for(
            embedding_inputs(self.prompt, "prompt"),
            max_new_tokens=self.max_tokens,
            return_full_text=self.echo,
            details=scored,
            decoder_input_details=scored and self.echo,
            top_n_tokens=self.logprobs,
            **self._passed_on(_PASSED_ON),
        )


class ChatBody(_ChoicesBody):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: Any = None
    reasoning_effort: Any = None
    verbosity: Any = None
    modalities: list[Literal["text"]] = Field([])
    # vLLM has these fields too.
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    thinking_token_budget: Any = None
    include_reasoning: bool = True

    def request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise BadInput("top_logprobs needs logprobs: true")
        parameters = self._passed_on(_PASSED_ON | _PASSED_ON_FOR_CHAT)
        if isinstance(self.tool_choice, dict) and self.tool_choice.get("type") == "allowed_tools":
            parameters |= self._allowed(self.tool_choice.get("allowed_tools"))
        limit = self.max_completion_tokens or self.max_tokens
        return self.request_for(
            self.messages, max_new_tokens=limit, details=self.logprobs, top_n_tokens=self.top_logprobs, **parameters
        )

    def _allowed(self, choice: Any) -> Json:
        if not isinstance(choice, dict):
            raise BadInput("tool_choice.allowed_tools must be an object with a mode and tools")
        tools = _functions(self.tools or [], "tools")
        names = [each["function"]["name"] for each in _functions(choice.get("tools"), "allowed_tools.tools")]
        return {"tools": allowed_tools(tools, names), "tool_choice": choice.get("mode")}


def _functions(tools: Any, where: str) -> list[Json]:
    for place, tool in objects(tools, where):
        if not isinstance(tool.get("function"), dict):
            raise BadInput(f"{place} must have a function")
        string_at(tool["function"], "name", f"{place}.function")
    return tools
