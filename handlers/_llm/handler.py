"""The base of handlers with a generation engine, which turns a request's parameters into sequences."""

import json
import math
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from tiffin.config.prompts import read_templates
from tiffin.config.watched_file import last_good
from tiffin.errors import BadInput, PastContext, StartupError, quoted
from tiffin.messages import Reply, Request
from tiffin.runner.generation import Assignment
from tiffin.runner.handler import Item, State
from tiffin.runner.prompt_check import config_fault

from .._generation import DEFAULT_NEW_TOKENS, GenerateParameters
from .._intercepted import InterceptedHandler
from .._tokens import listed_tokens
from .chat import continues, is_chat
from .parameters import LanguageParameters, Tool
from .template import ChatTemplate

if TYPE_CHECKING:
    from tiffin.engines.generation.answers.markup import Start
    from tiffin.engines.generation.answers.parser import AnswerRules
    from tiffin.engines.generation.grammar import Guide
    from tiffin.engines.generation.path import GenerationPath
    from tiffin.engines.generation.sequence_state import Options, Prompt, SequenceState


# Only the library's `generate` has these options. Each maps to the value that turns it off.
_LIBRARY_ONLY = {
    "num_beams": 1, "encoder_repetition_penalty": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0, "bad_words_ids": [], "suppress_tokens": [], "forced_bos_token_id": None,
    "forced_eos_token_id": None, "max_time": None,
}  # fmt: skip
_SAMPLING_FILTERS = ("temperature", "top_k", "top_p", "min_p", "typical_p")
_LIBRARY_TOP_K = 50
_LIBRARY_MAX_LENGTH = 20  # A configuration has this max_length when nobody has set one.
_MAX_CHARACTERS_PER_TOKEN = 32
_MAX_STALL_SECONDS = 0.1
_PROMPT_END_TOKENS = 16  # These are enough to show whether a template has opened the reasoning.


@dataclass
class GenerationRequest:
    request: Request
    parameters: LanguageParameters
    settings: dict[str, Any]  # These are the options of `generate`. The caller's override the model's.
    inputs: list[tuple[str, Any]]  # Each input is paired with its place in the body, for error messages.
    single: bool = False
    echoes: bool = False

    @property
    def draws(self) -> int:
        return self.settings.get("num_return_sequences", 1)

    @property
    def parses_answer(self) -> bool:
        is_conversation = all(is_chat(value) for _, value in self.inputs)
        return self.request.detailed and self.request.reads_tool_calls and is_conversation


class LanguageHandler(InterceptedHandler[State]):
    _in_library_pass = False
    _engine_ran = 0.0

    def start_engine(self, path: "GenerationPath", tokenizer: Any, template: ChatTemplate) -> None:
        from tiffin.engines.generation.engine import Engine
        from tiffin.engines.generation.vocabulary import Vocabulary

        facts, settings = path.facts, self.source.settings
        self.path, self.tokenizer, self.template, self.chats = path, tokenizer, template, bool(template.source)
        self.library_tokenizer = tokenizer
        self.engine = Engine(path.batcher, self.source.max_batch_size, settings.tiffin_max_wait_ms / 1000)
        self.vocabulary = Vocabulary(tokenizer, facts.vocabulary_size)
        self.max_characters = _MAX_CHARACTERS_PER_TOKEN * path.context
        own = {name: facts.generation_config.get(name) for name in GenerateParameters.model_fields}
        stated = {name: value for name, value in {**own, **facts.task_defaults}.items() if value is not None}
        self.defaults = {"top_k": _LIBRARY_TOP_K, **stated}
        if self.defaults.get("max_length") == _LIBRARY_MAX_LENGTH:
            del self.defaults["max_length"]
        if path.model:
            self.step_during_passes_of(path.model)
        # Media placeholders are never generated: if its cohort were prefilled again, one would be read as an image.
        self._placeholder_bias = {each: -math.inf for each in facts.placeholders if each < self.vocabulary.size}
        if prompts := settings.tiffin_prompts:  # The file itself may have been spoilt since the server started.
            templates = read_templates(prompts, last_good("TIFFIN_PROMPTS", settings.tiffin_run_dir))
            if fault := config_fault({name: each.default_config for name, each in templates.items()}):
                raise StartupError(fault)

    def step_during_passes_of(self, model: Any) -> None:
        from torch.nn import ModuleList

        model.register_forward_pre_hook(self._before_forward)
        stacks = (each for each in model.modules() if isinstance(each, ModuleList))
        for layer in (layer for stack in stacks for layer in stack):
            layer.register_forward_pre_hook(self._before_layer)

    def describe(self) -> dict[str, Any]:
        path = self.path
        return {
            "engine": path.engine,
            **({"precision": str(path.model.dtype).removeprefix("torch.")} if path.engine == "triton" else {}),
            "generation_path": path.name,
            "engine_reason": path.reason,
            "batch_sharing": path.batching,
            "max_total_tokens": path.context,
            "kv_cache_tokens": path.cache_tokens,
        }

    def compute(self, items: Sequence[Item]) -> list[Any]:
        with self._library_pass(True):
            return super().compute(items)

    def _before_forward(self, *_: Any) -> None:
        """Runs an engine step before each of the library's forward passes, so that a beam search stalls no stream."""
        if self._in_library_pass and self.between_tokens:
            with self._library_pass(False):
                self.between_tokens()
            self._engine_ran = time.monotonic()

    def _before_layer(self, *_: Any) -> None:
        """Lets the engine step between layers too, because the library prefills a long prompt in one pass."""
        if self._in_library_pass and time.monotonic() > self._engine_ran + _MAX_STALL_SECONDS:
            self._before_forward()

    @contextmanager
    def _library_pass(self, inside: bool) -> Iterator[None]:
        self._in_library_pass = inside
        try:
            yield
        finally:
            self._in_library_pass = not inside

    @abstractmethod
    def encode(self, value: Any, where: str, parameters: LanguageParameters) -> tuple[list[int], dict[str, Any]]:
        """Returns a prompt's token ids, and the processor's other tensors."""

    def token_ids(self, value: Any, parameters: dict[str, Any]) -> list[int]:
        if not (self.engine and is_chat(value)):
            return super().token_ids(value, parameters)
        return self.encode(value, "messages", LanguageParameters.parse(parameters))[0]

    def tokenize(self, text: str, parameters: dict[str, Any]) -> list[dict[str, Any]]:
        if not (self.engine and self.tokenizer.is_fast):
            return super().tokenize(text, parameters)
        framed = LanguageParameters.parse(parameters).add_special_tokens
        return listed_tokens(text, self.tokenizer(text, add_special_tokens=framed, verbose=False).encodings[0])

    def settings(self, request: Request, parameters: LanguageParameters) -> dict[str, Any]:
        given = parameters.given(*GenerateParameters.model_fields.keys() - {"seed"})
        named = {**given, "stop_token_ids": parameters.stop_token_ids, "logit_bias": list(parameters.logit_bias or ())}
        for name, value in named.items():
            if name.endswith(("_id", "_ids", "_bias", "suppress_tokens")):
                self.require_known(name, value)
        defaults = dict(self.defaults) if request.model_defaults else {}
        if "max_length" in given:
            defaults.pop("max_new_tokens", None)
        # A filter turns sampling on, as in TGI. Otherwise transformers would ignore it.
        if any(name in given for name in _SAMPLING_FILTERS):
            defaults["do_sample"] = True
        settings = {**defaults, **given}
        if settings.get("temperature", 1) < 1e-4:
            settings |= {"do_sample": False, "temperature": 1.0}
        return settings

    def require_known(self, name: str, ids: Any) -> None:
        for each in ids if isinstance(ids, list) else [ids]:
            if isinstance(each, list):
                self.require_known(name, each)
            elif not 0 <= each < self.vocabulary.size:
                raise BadInput(f"{name} has an id outside this model's vocabulary of {self.vocabulary.size} tokens")

    def require_short(self, characters: int, where: str) -> None:
        """Refuses a text that is far too long for the context, before any time is spent on tokenizing it."""
        if characters > self.max_characters:
            context = f"the model's context of {self.path.context} tokens"
            raise PastContext(f"{where} has {characters} characters, which is past {context}")

    def assignment(self, state: GenerationRequest) -> Assignment:
        """Returns the engine's work for a request. Its result is a list of Choices, and its events are their pieces."""
        reply, streams = Reply(), state.request.stream
        if state.parameters.thinking_token_budget is not None and not state.parses_answer:
            raise BadInput("thinking_token_budget works only on the chat routes, which tell reasoning from the answer")
        options = self.options(state)
        return Assignment(
            self._sequences(state, options, reply),
            None if streams else list,
            (lambda piece: piece) if streams else None,
            reply,
            state.request.background,
            options.guide,
        )

    def _sequences(self, state: GenerationRequest, options: "Options", reply: Reply) -> Iterator["SequenceState"]:
        from tiffin.engines.generation.sequence_state import SequenceState

        for at, (where, value) in enumerate(state.inputs):
            prompt, cut = self.prompt(state, value, where)
            reply.truncated += cut
            reply.tokens += len(prompt.ids)
            for draw in range(state.draws):
                yield SequenceState(prompt, options, self.vocabulary, at * state.draws + draw, draw)

    def prompt(self, state: GenerationRequest, value: Any, where: str) -> tuple["Prompt", bool]:
        """Returns the prompt for one input, and whether it was truncated."""
        from tiffin.engines.generation.sequence_state import Prompt

        parameters, settings = state.parameters, state.settings
        context = min(self.path.context, state.request.max_context or self.path.context)
        ids, media = self.encode(value, where, parameters)
        whole = len(ids)
        if parameters.truncation not in (False, "do_not_truncate"):
            ids = ids[: min(parameters.max_length or context, context - 1)]
        if parameters.handle_long_generation:
            ids = ids[-max(1, context - settings.get("max_new_tokens", DEFAULT_NEW_TOKENS)) :]
        ids = ids[-(parameters.truncate or whole) :]
        if not ids and self.tokenizer.bos_token_id is None:
            raise BadInput(f"{where} is empty, and this model has no token to start from")
        ids = ids or [self.tokenizer.bos_token_id]
        if len(ids) >= context:
            raise PastContext(f"{where} has {len(ids)} tokens, and the model's context holds {context} with the answer")

        least = max(settings.get("min_new_tokens", 0), settings.get("min_length", 0) - len(ids))
        most = settings.get("max_new_tokens")
        if most is not None and least > most and not state.request.model_defaults:
            raise BadInput("min_tokens is more than max_tokens")
        if most is None and (total := settings.get("max_length", 0)) > len(ids):
            most = total - len(ids)
        if most is None and parameters.max_length:
            raise BadInput(f"{where} has {len(ids)} tokens, so max_length={total} leaves no room; set max_new_tokens")
        if most is None:
            most = max(DEFAULT_NEW_TOKENS, least) if state.request.model_defaults else context
        if not most and not state.echoes and not parameters.decoder_input_details:
            raise BadInput("the limit on new tokens must be at least 1, unless the prompt is echoed")
        echo = "" if not state.echoes else value if isinstance(value, str) else self.vocabulary.decode(ids)
        placed = self.path.place_images(ids, media)
        start = self._start(value, ids, parameters) if state.parses_answer else "answer"
        return Prompt(ids, min(most, context - len(ids)), least, echo, media, placed, start), len(ids) < whole

    def _start(self, messages: list[Any], ids: list[int], parameters: LanguageParameters) -> "Start":
        continued = str(messages[-1].get("content")) if continues(messages, parameters) else None
        return self.template.markup.start(self.vocabulary.decode(ids[-_PROMPT_END_TOKENS:]), continued)

    def options(self, state: GenerationRequest) -> "Options":
        from tiffin.engines.generation.batcher import Sampling
        from tiffin.engines.generation.sequence_state import Options

        request, parameters, settings = state.request, state.parameters, state.settings
        values = {**settings, **parameters.given("presence_penalty", "frequency_penalty", "logit_bias")}
        values["logit_bias"] = {**values.get("logit_bias", {}), **self._placeholder_bias}
        values["temperature"] = settings.get("temperature", 1.0) if settings.get("do_sample") else 0.0
        ends = _ids(settings.get("eos_token_id", self.defaults.get("eos_token_id")))
        # Chat models often name their end-of-turn token only in the tokenizer.
        if not ends or not request.model_defaults:
            ends += _ids(self.tokenizer.eos_token_id)
        ends = [*([] if parameters.ignore_eos else ends), *parameters.stop_token_ids]
        library_stops = [*parameters.stop_sequence, *parameters.stop_strings]
        keeps_stop = parameters.include_stop_str_in_output
        scored = parameters.details or parameters.decoder_input_details or (request.stream and not request.detailed)
        return Options(
            Sampling(**{each.name: values[each.name] for each in fields(Sampling) if each.name in values}),
            seed=parameters.seed,
            end_ids=tuple(each for each in ends if 0 <= each < self.vocabulary.size),
            shows_end=bool(keeps_stop) or request.model_defaults,
            stop=(*parameters.stop, *library_stops),
            include_stop=bool(library_stops and not parameters.stop) if keeps_stop is None else keeps_stop,
            skip_special_tokens=parameters.skip_special_tokens,
            logprobs=parameters.top_n_tokens if scored else None,
            prompt_logprobs=parameters.decoder_input_details,
            guide=self._guide(parameters),
            answer=self._answer_rules(parameters) if state.parses_answer else None,
            cache_salt=json.dumps([parameters.cache_salt, parameters.prompt_cache_key]),
        )

    def _answer_rules(self, parameters: LanguageParameters) -> "AnswerRules":
        from tiffin.engines.generation.answers.parser import AnswerRules

        own = getattr(self.tokenizer, "response_template", None)
        # Some templates have no switch, so reasoning that was turned off is also ended as soon as it begins.
        is_off = parameters.enable_thinking is False or parameters.reasoning_effort == "none"
        return AnswerRules(
            self.template.markup,
            _callable_tools(parameters),
            max_calls=None if parameters.parallel_tool_calls else 1,
            max_reasoning_tokens=0 if is_off else parameters.thinking_token_budget,
            response_template=own if own and not self.template.has_known_calls else None,
        )

    def _guide(self, parameters: LanguageParameters) -> "Future[Guide] | None":
        from tiffin.engines.generation.grammar import Guide, json_grammar, regex_grammar

        grammar, tools = parameters.enforced, _callable_tools(parameters)
        strict = {tool.function.name for tool in parameters.tools if tool.function.strict}
        if parameters.tool_choice not in ("none", "auto"):
            return Guide.compile_calls(None, tools, strict, self.vocabulary)
        if grammar is None:
            return None
        if grammar.type == "regex" and isinstance(grammar.value, str):
            return Guide.compile(regex_grammar(grammar.value), self.vocabulary)
        if grammar.type == "regex" or not isinstance(grammar.json_schema, dict):
            raise BadInput("a schema must be a JSON object, and a regex a string")
        if tools:
            return Guide.compile_calls(grammar.json_schema, tools, strict, self.vocabulary)
        return Guide.compile(json_grammar(grammar.json_schema, {}), self.vocabulary)


def library_option(settings: dict[str, Any]) -> str:
    """Names the first option that the engine lacks, if there is one."""
    return next((name for name, off in _LIBRARY_ONLY.items() if settings.get(name, off) != off), "")


def _ids(value: int | Iterable[int] | None) -> list[int]:
    return [] if value is None else [value] if isinstance(value, int) else list(value)


def _callable_tools(parameters: LanguageParameters) -> dict[str, dict[str, Any]]:
    """Returns the argument schemas of the tools that the model may call, by the tools' names."""
    choice = parameters.tool_choice
    tools = {tool.function.name: tool.function.arguments_schema for tool in parameters.tools}
    if isinstance(choice, Tool):
        if (name := choice.function.name) not in tools:
            raise BadInput(f"tool_choice names {quoted(name)}, which is not among the tools")
        return {name: tools[name]}
    if choice == "required" and not tools:
        raise BadInput("tool_choice is required, but there are no tools")
    return {} if choice == "none" else tools
