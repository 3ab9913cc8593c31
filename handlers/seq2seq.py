"""Serves summarization, translation and text2text-generation, which transformers 5 dropped."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, ClassVar, NamedTuple

from tiffin.engines.model import ModelSource
from tiffin.engines.tokenization.layouts import require_vocabulary
from tiffin.engines.tokenization.parts import load_part
from tiffin.engines.tokenization.tokens import too_long
from tiffin.errors import BadInput, quoted
from tiffin.hub.files import read_json
from tiffin.messages import Request
from tiffin.runner.handler import Item

from ._generation import GenerateParameters
from ._inputs import Given, each_input, in_groups, string
from ._intercepted import InterceptedHandler, Notes
from ._parameters import Truncation

_LIMIT_WITHOUT_POSITIONS = 2048  # T5 takes any length, but its memory grows with the square of the length.
_LONG_T5_LIMIT = 16384
_MAX_CHARACTERS_PER_TOKEN = 64
_LANGUAGES = re.compile(r"translation_(\w+?)_to_(\w+)")
# A paragraph ends at a blank line, or at a line break after a sentence.
_PARAGRAPH_BREAK = re.compile(r"((?:(?<=[.!?\u2026\u3002\uff01\uff1f])|\r?\n[ \t]*)\r?\n\s*)")


class Seq2SeqParameters(GenerateParameters):
    truncation: Truncation | None = None
    clean_up_tokenization_spaces: bool = False
    return_text: bool = True
    src_lang: str | None = None
    tgt_lang: str | None = None


class Seq2SeqState(NamedTuple):
    single: bool
    breaks: list[list[str]]  # This keeps the whitespace between each input's paragraphs.


class Seq2Seq(InterceptedHandler[Seq2SeqState]):
    tasks: ClassVar = {
        "summarization": "The council voted on Monday to build a bridge. Work starts in May and will take three years.",
        "translation": "The train leaves at nine.",
        "text2text-generation": "translate English to French: The house is small.",
    }
    parameters = Seq2SeqParameters

    def load(self, source: ModelSource) -> None:
        from tiffin.engines.pipelines.generation import GenerationBatching
        from tiffin.engines.torch.pretrained import load_model

        self._model = load_model(source, ["AutoModelForSeq2SeqLM"])
        self._tokenizer = load_part(source, "tokenizer")
        require_vocabulary(self._tokenizer, source.folder)
        self.batching = batching = GenerationBatching(self._model, self._tokenizer, source=source)
        self._tuned = batching.tuned
        config = self._model.config
        own = getattr(config, "max_encoder_position_embeddings", None) or self.batching.positions
        self._limit = own or (_LONG_T5_LIMIT if config.model_type == "longt5" else _LIMIT_WITHOUT_POSITIONS)
        stored = read_json(source.folder_with("config.json") / "config.json", {})
        self._by_task = stored.get("task_specific_params") or {}
        self._translates = source.task.startswith("translation")
        self._field = "translation_text" if self._translates else "generated_text"
        self._field = "summary_text" if source.task == "summarization" else self._field
        named = _LANGUAGES.fullmatch(source.task)
        default = [getattr(self._tokenizer, name, None) for name in ("src_lang", "tgt_lang")]
        self._languages = named.groups() if named else default

    def example(self, task: str) -> Any:
        return self.tasks.get(task, self.tasks["translation"])

    def answers(self, task: str) -> bool:
        return task == self.source.task

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), **self._tuned.describe(), "max_input_length": self._limit}

    def prepare(self, request: Request) -> tuple[Iterable[Item], Seq2SeqState]:
        given, single = each_input(request, ["text"], Seq2SeqParameters)
        for value, where, _ in given:
            string(value, where)
        state = Seq2SeqState(single, [])
        return self._items(given, state), state

    def _items(self, given: list[Given[Seq2SeqParameters]], state: Seq2SeqState) -> Iterator[Item]:
        for text, where, parameters in given:
            # Translators are trained on sentences, and silently drop the later paragraphs of a long text.
            apart = self._translates and (parameters.num_return_sequences or 1) == 1
            parts = _PARAGRAPH_BREAK.split(text.strip()) if apart else [text]
            state.breaks.append(parts[1::2])
            for paragraph in parts[::2]:
                yield self.start(partial(self._generated, paragraph, where, parameters))

    def _generated(self, text: str, where: str, parameters: Seq2SeqParameters, notes: Notes) -> list[str]:
        default = dict(self._task_options(parameters))
        text = (default.pop("prefix", None) or getattr(self._model.config, "prefix", None) or "") + text
        limit = self._limit
        if parameters.truncation not in (None, False, "do_not_truncate"):
            limit = min(limit, self._tokenizer.model_max_length)

        read = text[: limit * _MAX_CHARACTERS_PER_TOKEN]
        inputs = self._encoded(read, limit + 1, parameters)
        if inputs["input_ids"].shape[1] > limit or len(read) < len(text):
            cuts = self.source.settings.tiffin_auto_truncate if parameters.truncation is None else parameters.truncation
            if cuts in (False, "do_not_truncate"):
                length = self._encoded(read, len(read) + limit, parameters)["input_ids"].shape[1]
                raise BadInput(f"{where}: {too_long(limit, length, len(read) == len(text))}")
            inputs, notes.truncated = self._encoded(read, limit, parameters), True
        inputs.pop("token_type_ids", None)
        on_device = {
            name: each.to(self._model.device) if hasattr(each, "to") else each for name, each in inputs.items()
        }

        notes.seed = parameters.seed
        output = self._model.generate(**{**on_device, **parameters.generate_options(self._model, default)})
        tidy = parameters.clean_up_tokenization_spaces
        return self._tokenizer.batch_decode(output, skip_special_tokens=True, clean_up_tokenization_spaces=tidy)

    def _task_options(self, parameters: Seq2SeqParameters) -> dict[str, Any]:
        """Returns the task's entry in the model's `task_specific_params`, such as T5's prefix, lengths and beams."""
        pairs = [name for name in self._by_task if _LANGUAGES.fullmatch(name)]
        if not self._translates or not pairs:
            return self._by_task.get(self.source.task, {})
        source, target = parameters.src_lang or self._languages[0], parameters.tgt_lang or self._languages[1]
        for name in pairs:
            own_source, _, own_target = name.removeprefix("translation_").partition("_to_")
            if source in (None, own_source) and target in (None, own_target):
                return self._by_task[name]
        if parameters.src_lang or parameters.tgt_lang:
            raise BadInput(f"src_lang and tgt_lang must name one of this model's pairs: {', '.join(pairs)}")
        return {}

    def _encoded(self, text: str, limit: int, parameters: Seq2SeqParameters) -> dict[str, Any]:
        tokenizer, options = self._tokenizer, {"return_tensors": "pt", "truncation": True, "max_length": limit}
        if not self._translates or not hasattr(tokenizer, "_build_translation_inputs"):
            return dict(tokenizer(text, **options))
        source, target = parameters.src_lang or self._languages[0], parameters.tgt_lang or self._languages[1]
        for name, code in (("src_lang", source), ("tgt_lang", target)):
            if not code:
                raise BadInput(f"this model knows many languages, so the parameter {quoted(name)} is required")
            tokens = tokenizer.convert_tokens_to_ids([code, f"__{code}__"])
            if set(tokens) <= {tokenizer.unk_token_id, None}:
                raise BadInput(f"{name} {quoted(code)} is not one of this model's language codes")
        return dict(tokenizer._build_translation_inputs(text, src_lang=source, tgt_lang=target, **options))

    def finish(self, state: Seq2SeqState, outputs: list[list[str]]) -> Any:
        groups = in_groups(outputs, (len(breaks) + 1 for breaks in state.breaks))
        results = []
        for breaks, (texts, *later) in zip(state.breaks, groups, strict=True):
            tail = "".join(gap + paragraph[0] for gap, paragraph in zip(breaks, later, strict=True))
            results.append([{self._field: text + tail} for text in texts])
        if state.single:
            return results[0]
        return [each[0] for each in results] if all(len(each) == 1 for each in results) else results
