"""Serves question-answering, which transformers 5 dropped. The scores are those of the toolkit's transformers 4.51."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from tiffin.engines.encoder import Floats
from tiffin.engines.model import Recipe
from tiffin.errors import BadInput
from tiffin.messages import Request
from tiffin.runner.handler import Item

from ._inputs import in_groups, string, strings, wrong_shape
from ._parameters import Parameters
from ._text import Reduced, softmax
from ._windows import TokenWindow, WindowHandler, read_tokens, windows

_DEFAULT_LENGTH = 384
_DEFAULT_STRIDE = 128


class AnswerParameters(Parameters):
    top_k: int = Field(1, ge=1, le=1000)
    max_answer_len: int = Field(15, ge=1)
    doc_stride: int | None = Field(None, ge=0)
    max_seq_len: int | None = Field(None, ge=1)
    # As in transformers, this applies only to tokenizers written in Python.
    max_question_len: int | None = Field(None, ge=1)
    handle_impossible_answer: bool = False
    align_to_words: bool = True
    padding: bool | str = False


class Question(NamedTuple):
    question: str
    context: str
    parameters: AnswerParameters


class WindowAnswers(NamedTuple):
    """The candidate answers in one window of a context."""

    spans: list[tuple[float, int, int]]  # Each span has a score, a start and an end.
    no_answer: float


class AnswerState(NamedTuple):
    questions: list[Question]
    window_counts: list[int]
    rows: bool


class QuestionAnswering(WindowHandler[AnswerState]):
    tasks: ClassVar = {"question-answering": {"question": "What do bees collect?", "context": "Bees collect nectar."}}
    parameters = AnswerParameters
    recipe = Recipe("transformers", "AutoModelForQuestionAnswering")

    def prepare(self, request: Request) -> tuple[Iterable[Item], AnswerState]:
        listed = isinstance(request.inputs, list)
        questions = [
            question
            for at, value in enumerate(request.inputs if listed else [request.inputs])
            for question in _questions(value, f"inputs[{at}]" if listed else "inputs", request.parameters)
        ]
        state = AnswerState(questions, [0] * len(questions), request.rows)
        return self._items(state), state

    def _items(self, state: AnswerState) -> Iterator[Item]:
        context_first = self.layout.padding_side == "left"
        for at, (question, context, parameters) in enumerate(state.questions):
            default = min(self.layout.default_limit, _DEFAULT_LENGTH)
            length = min(parameters.max_seq_len or default, self.facts.max_tokens)
            question_ids = [token.id for token in islice(read_tokens(self.tokenizer, question), length)]
            if not self.tokenizer.is_fast:
                question_ids = question_ids[: parameters.max_question_len or 64]
            room = length - len(self.layout.pair) + 2 - len(question_ids)
            if room < 1:
                raise BadInput(f"question {at} leaves no room for its context within max_seq_len={length} tokens")
            stride = min(length // 2, _DEFAULT_STRIDE) if parameters.doc_stride is None else parameters.doc_stride
            # A stride close to the window would read the context hundreds of times.
            for window in windows(read_tokens(self.tokenizer, context), room, min(stride, room * 7 // 8)):
                ids = [token.id for token in window.tokens]
                tokens, starts = self.framed(*((ids, question_ids) if context_first else (question_ids, ids)))
                marks = [place for place, token in enumerate(tokens.ids) if token == self.tokenizer.cls_token_id]
                state.window_counts[at] += 1
                yield self.item(Reduced(tokens, partial(_found, window, starts[not context_first], marks, parameters)))
            if not state.window_counts[at]:
                raise BadInput(f"the context of question {at} holds no text")

    def finish(self, state: AnswerState, outputs: list[WindowAnswers]) -> Any:
        results = list(map(_best, state.questions, in_groups(outputs, state.window_counts)))
        return results[0] if len(results) == 1 and not state.rows else results


def _questions(value: Any, where: str, given: dict[str, Any]) -> list[Question]:
    if not isinstance(value, dict) or not {"question", "context"} <= value.keys():
        raise wrong_shape(where, value, "an object with question and context")
    rest = dict(value)
    questions, contexts = rest.pop("question"), rest.pop("context")
    for name in ("id", "title", "answers"):  # A SQuAD record has these fields too, and they are not parameters.
        rest.pop(name, None)
    parameters = AnswerParameters.parse({**given, **rest})
    field = f"{where}.question"
    questions = strings(questions, field) if isinstance(questions, list) else [string(questions, field)]
    if isinstance(contexts, list):
        if len(strings(contexts, f"{where}.context")) != len(questions):
            raise BadInput(f"{where} has {len(questions)} questions but {len(contexts)} contexts")
    else:
        contexts = [string(contexts, f"{where}.context")] * len(questions)
    if not all(question.strip() for question in questions):
        raise BadInput(f"{field} is empty")
    return [Question(question, context, parameters) for question, context in zip(questions, contexts, strict=True)]


def _found(
    window: TokenWindow, first: int, marks: list[int], parameters: AnswerParameters, logits: Floats
) -> WindowAnswers:
    """Returns a window's best spans. `marks` are the positions of [CLS], whose probability stands for "no answer"."""
    count = len(window.tokens)
    marks = [place for place in marks if not first <= place < first + count]
    starts, ends = softmax(logits[[*range(first, first + count), *marks]].T)
    no_answer = float(starts[count] * ends[count]) if marks else 0.0

    lasts = np.arange(count)[:, None] + np.arange(min(parameters.max_answer_len, count))
    scores = np.where(lasts < count, starts[:count, None] * ends[np.minimum(lasts, count - 1)], -1)
    spans = []
    for place in np.argsort(-scores, axis=None, kind="stable")[: parameters.top_k]:
        row, column = divmod(int(place), scores.shape[1])
        if row + column < count:
            head, tail = window.tokens[row], window.tokens[row + column]
            span = (head.word_start, tail.word_end) if parameters.align_to_words else (head.start, tail.end)
            spans.append((float(scores[row, column]), *span))
    return WindowAnswers(spans, no_answer)


def _best(question: Question, found: list[WindowAnswers]) -> Any:
    spans = [span for window in found for span in window.spans]
    if question.parameters.handle_impossible_answer:
        spans.append((min(window.no_answer for window in found), 0, 0))
    answers = [
        {"score": score, "start": start, "end": end, "answer": question.context[start:end]}
        for score, start, end in sorted(spans, key=lambda span: -span[0])[: question.parameters.top_k]
    ]
    return answers[0] if len(answers) == 1 else answers
