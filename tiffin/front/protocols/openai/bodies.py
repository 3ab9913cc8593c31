"""The bodies of OpenAI's completions and chat completions, and the requests that they stand for."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from tiffin.errors import BadInput
from tiffin.front.bodies.fields import Fields
from tiffin.front.protocols.openai.routes import embedding_inputs
from tiffin.messages import Request

# The handler knows these by the same names, and checks them.
_PASSED_ON = {
    "temperature", "top_p", "n", "stop", "seed", "presence_penalty", "frequency_penalty", "logit_bias", "min_p",
    "repetition_penalty", "min_tokens", "stop_token_ids", "ignore_eos", "include_stop_str_in_output",
    "skip_special_tokens", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs",
    "continue_final_message", "cache_salt", "prompt_cache_key", "response_format",
}  # fmt: skip


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _GenerationBody(Fields):
    model_config = ConfigDict(extra="forbid")

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: dict[str, Any] | None = None
    temperature: float = Field(1, ge=0, le=2)
    top_p: Any = None
    n: int = Field(1, ge=1, le=128)
    stop: Any = None
    seed: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    logit_bias: Any = None
    # vLLM has these fields too.
    top_k: int | None = Field(None, ge=-1)
    min_p: Any = None
    repetition_penalty: Any = None
    min_tokens: int | None = Field(None, ge=0)
    stop_token_ids: Any = None
    ignore_eos: Any = None
    include_stop_str_in_output: Any = None
    skip_special_tokens: bool | None = None
    # Each of these selects a separate prefix cache.
    cache_salt: str = ""
    prompt_cache_key: str = ""
    # None of these changes an answer.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_retention: Any = None
    prediction: Any = None

    def _request(self, inputs: Any, **own: Any) -> Request:
        parameters = {name: getattr(self, name, None) for name in _PASSED_ON}
        parameters["top_k"] = max(self.top_k or 0, 0)
        return Request(inputs, parameters | own, "text-generation", detailed=True, model_defaults=False)


class CompletionBody(_GenerationBody):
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
        return self._request(
            embedding_inputs(self.prompt, "prompt"),
            max_new_tokens=self.max_tokens,
            return_full_text=self.echo,
            details=scored,
            decoder_input_details=scored and self.echo,
            top_n_tokens=self.logprobs,
        )


class ChatBody(_GenerationBody):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: Any = None
    modalities: list[Literal["text"]] = Field([])
    chat_template_kwargs: Any = None
    continue_final_message: bool = False

    def request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise BadInput("top_logprobs needs logprobs: true")
        limit = self.max_completion_tokens or self.max_tokens
        return self._request(self.messages, max_new_tokens=limit, details=self.logprobs, top_n_tokens=self.top_logprobs)
