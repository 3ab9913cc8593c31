"""Serves text-generation. The engine generates most texts; beam search and the like go to the library's `generate`."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import asdict, replace
from functools import partial
from typing import Any, ClassVar

from tiffin.engines.model import ModelSource
from tiffin.errors import BadInput, TooLarge
from tiffin.messages import Choice, Request, TokenIds
from tiffin.runner.generation import Assignment
from tiffin.runner.handler import Item

from ._generation import MAX_NEW_TOKENS
from ._inputs import spread, wrong_shape
from ._intercepted import Notes, callers_fault
from ._llm import tgi
from ._llm.chat import for_template, is_chat
from ._llm.handler import GenerationRequest, LanguageHandler, library_option
from ._llm.parameters import LanguageParameters
from ._llm.template import ChatTemplate

_ENGINE_ONLY = (
    "ignore_eos", "presence_penalty", "frequency_penalty", "logit_bias", "grammar", "details", "decoder_input_details",
)  # fmt: skip
_MAX_LIBRARY_SEQUENCES = 16
_AWAITS_MODEL = "awaits the library's model"
_POLL_SECONDS = 0.001


class TextGeneration(LanguageHandler[GenerationRequest]):
    tasks: ClassVar = {"text-generation": "Once upon a time"}
    aliases: ClassVar = {"conversational": "text-generation"}
    example_parameters: ClassVar = {"max_new_tokens": 32}
    parameters = LanguageParameters

    _loading: Future[Any] | None = None

    def load(self, source: ModelSource) -> None:
        from tiffin.engines.exports.checks import CheckCache
        from tiffin.engines.tokenization.layouts import require_vocabulary
        from tiffin.engines.tokenization.parts import load_part

        checks = CheckCache(source, "decoder")
        passed = checks.read()
        tokenizer = load_part(source, "tokenizer", passed.tokenizer_class if passed else None)
        require_vocabulary(tokenizer, source.folder)
        template = ChatTemplate(tokenizer.chat_template, tokenizer.apply_chat_template)
        if passed:
            from tiffin.engines.generation.reopened import ReopenedModel

            self._reopened = ReopenedModel(source, passed)
            self.start_engine(self._reopened.path, tokenizer, template)
            return

        from tiffin.engines.generation.load import load_causal_model

        self.start_engine(load_causal_model(source, checks), tokenizer, template)
        self._batch_the_librarys_calls()
        if self.path.engine == "numba":
            checks.write(tokenizer, asdict(self.path.facts))

    def _batch_the_librarys_calls(self) -> None:
        from tiffin.engines.pipelines.generation import GenerationBatching

        pads = self.path.batching == "any" and not getattr(self.path.batcher, "rotary_switch", 0)
        self.batching = GenerationBatching(self.path.model, self.tokenizer, pads)

    def example(self, task: str) -> Any:
        return [{"role": "user", "content": "Tell me a joke."}] if self.chats else self.tasks[task]

    def assign(self, request: Request) -> Assignment | None:
        state = self._read(request)
        if library_option(state.settings):
            return None
        assignment = self.assignment(state)
        if request.detailed:
            return assignment
        if not request.stream:
            return replace(assignment, result=partial(tgi.records, state))
        parameters = state.parameters
        if parameters.max_new_tokens == 0:
            raise BadInput("a stream needs max_new_tokens of at least 1")
        if not state.single or state.draws > 1 or parameters.decoder_input_details or parameters.return_tensors:
            raise BadInput("a stream takes one input and one sequence, and no decoder_input_details or return_tensors")
        return replace(assignment, event=tgi.Events(state))

    def _read(self, request: Request) -> GenerationRequest:
        inputs, given = spread(request, "text_inputs")
        parameters = LanguageParameters.parse(given)
        single = not isinstance(inputs, list) or is_chat(inputs)
        name = "inputs" if not request.detailed else "messages" if is_chat(inputs) else "prompt"
        lone = single or (request.detailed and len(inputs) == 1)
        placed = [(name if lone else f"{name}[{at}]", each) for at, each in enumerate([inputs] if single else inputs)]
        for where, each in placed:
            if not isinstance(each, str | TokenIds) and not is_chat(each):
                raise wrong_shape(where, each, "a string or a list of messages")
        # TGI returns only the new text by default, and InferenceClient counts on that.
        like_tgi = request.stream or (request.compat and not self.source.settings.api_inference_compat)
        echoes = parameters.return_full_text
        echoes = not (like_tgi or request.detailed) if echoes is None else echoes
        return GenerationRequest(request, parameters, self.settings(request, parameters), placed, single, echoes)

    def encode(self, value: Any, where: str, parameters: LanguageParameters) -> tuple[list[int], dict[str, Any]]:
        if isinstance(value, TokenIds):
            self.require_known(where, value.ids)
            return value.ids, {}
        if isinstance(value, str):
            text, framed = parameters.prefix + value, parameters.add_special_tokens
        else:
            messages, options = for_template(value, parameters, self.template, where)
            with callers_fault():
                text, framed = self.tokenizer.apply_chat_template(messages, tokenize=False, **options), False
        if parameters.truncate or parameters.handle_long_generation:
            text = text[-self.max_characters :]
        elif parameters.truncation not in (False, "do_not_truncate"):
            text = text[: self.max_characters]
        self.require_short(len(text), where)
        ids = self.tokenizer(text, add_special_tokens=framed)["input_ids"]
        # A token may have been added to the tokenizer but not to the model.
        self.require_known(where, max(ids, default=0))
        return ids, {}

    def prepare(self, request: Request) -> tuple[Iterable[Item], GenerationRequest]:
        state = self._read(request)
        parameters, option = state.parameters, library_option(state.settings)
        others = [name for name in _ENGINE_ONLY if getattr(parameters, name)] + ["stream"] * request.stream
        others += ["response_format"] * bool(parameters.enforced)
        others += ["thinking_token_budget"] * (parameters.thinking_token_budget is not None)
        if others := others + ["tool_choice"] * (parameters.tool_choice not in ("none", "auto")):
            whose = "" if getattr(parameters, option) else "the model's own "
            raise BadInput(f"{whose}{option} cannot be combined with {others[0]}")
        if state.draws > _MAX_LIBRARY_SEQUENCES:
            raise BadInput(f"with {option}, num_return_sequences may be at most {_MAX_LIBRARY_SEQUENCES}")
        searches = (partial(self._search, state, at) for at in range(len(state.inputs)))
        return (self.start(each) if self.path.model else Item(each, 1, _AWAITS_MODEL) for each in searches), state

    def compute(self, items: Sequence[Item]) -> list[Any]:
        if items[0].key != _AWAITS_MODEL:
            return super().compute(items)
        if not self.path.model:
            self._await_library_model()
        return [self._started(item.data) for item in items]

    def _await_library_model(self) -> None:
        """Loads it on another thread, because that takes seconds, in which the streams must go on."""
        self._loading = self._loading or ThreadPoolExecutor(1).submit(self._reopened.load_library_model)
        while self.between_tokens and wait([self._loading], _POLL_SECONDS).not_done:
            self.between_tokens()
        loading, self._loading = self._loading, None
        self.path.model = loading.result()
        self.step_during_passes_of(self.path.model)
        self._batch_the_librarys_calls()

    def _started(self, search: Callable[[Notes], Any]) -> Item | Exception:
        try:
            return self.start(search)
        except Exception as error:
            return error

    def _search(self, state: GenerationRequest, at: int, notes: Notes) -> list[Choice]:
        import torch

        from tiffin.engines.generation.sequence_state import SequenceState

        where, value = state.inputs[at]
        (prompt, notes.truncated), options = self.prompt(state, value, where), self.options(state)
        notes.seed = state.parameters.seed
        settings = {name: each for name, each in state.settings.items() if name not in ("max_length", "min_length")}
        settings |= {"max_new_tokens": min(prompt.max_tokens, MAX_NEW_TOKENS), "min_new_tokens": prompt.min_tokens}
        settings |= {"eos_token_id": list(options.end_ids) or None, "use_cache": True}
        needed = max(settings.get("num_beams", 1), state.draws) * (len(prompt.ids) + settings["max_new_tokens"])
        if needed > self.path.cache_tokens:
            raise TooLarge(
                f"{where} would take {needed} tokens in all its beams; the cache holds {self.path.cache_tokens}"
            )
        ids = torch.tensor([prompt.ids], device=self.path.model.device)
        rows = self.path.model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)
        choices = []
        for draw, row in enumerate(rows[:, len(prompt.ids) :].tolist()):
            sequence = SequenceState(
                replace(prompt, max_tokens=len(row)), options, self.vocabulary, at * state.draws + draw
            )
            choices.append(whole := sequence.push(row[0]))
            while not whole.finish:
                whole.extend(sequence.push(row[sequence.generated]))
        return choices

    def finish(self, state: GenerationRequest, outputs: list[Any]) -> Any:
        choices = [choice for some in outputs for choice in some]
        return choices if state.request.detailed else tgi.records(state, choices)
