"""The base of tasks that are written as one caller's straight-line code, whose model calls are batched."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from traceback import walk_tb
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from tiffin.engines.model import ModelSource
from tiffin.errors import BadInput, one_line
from tiffin.media.results import plain
from tiffin.messages import Request
from tiffin.runner.handler import Handler, Item, State
from tiffin.runner.plan import slow_costs

from ._inputs import Given, each_input, unlisted
from ._parameters import Parameters

if TYPE_CHECKING:
    from tiffin.engines.pipelines.batching import Batching
    from tiffin.engines.pipelines.intercept import InterceptedCode

# These functions of transformers count a prompt's image placeholders, and look for the message to continue.
_PROMPT_CHECKS = ("validate_inputs", "render_jinja_template")


@dataclass
class Notes:
    """The facts that one input's code reports to the handler while it runs."""

    seed: int | None = None  # With a seed, the input's model calls are not batched with others.
    truncated: bool = False
    unfinished: bool = False
    images: list[Any] = field(default_factory=list)  # These are closed at the first call of the model, to free them.


class _Step(NamedTuple):
    code: "InterceptedCode"
    notes: Notes
    call: Any  # Once the code has ended, this holds its result instead.


class InterceptedHandler(Handler[State]):
    slow = True
    batching: "Batching"

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self.costs = slow_costs(source.device)
        self.load(source)

    @abstractmethod
    def load(self, source: ModelSource) -> None:
        """Loads the model and sets `batching`."""

    def describe(self) -> dict[str, Any]:
        reason = f"our own engines do not run this model for {self.source.task}"
        return {"engine": "torch", "engine_reason": reason, "batch_sharing": self.batching.level}

    def start(self, code: Callable[[Notes], Any]) -> Item:
        """Runs the code up to its first call to the model."""
        from tiffin.engines.pipelines.intercept import InterceptedCode

        intercepted, notes = InterceptedCode(code), Notes()
        with callers_fault():
            item = self._item(_Step(intercepted, notes, intercepted.advance(notes)))
        for image in notes.images:
            image.close()
        return item

    def _item(self, step: _Step) -> Item:
        if step.code.dead:
            return Item(step, 0, "ended")
        self.batching.fit(step.call)
        key = self.batching.key(step.call) if step.notes.seed is None else object()
        return Item(step, self.batching.size(step.call), key)

    def compute(self, items: Sequence[Item]) -> list[Any]:
        first = items[0].data
        if first.code.dead:
            return [self._ended(item, item.data.call) for item in items]
        with seeded(first.notes.seed):
            outputs = self.batching.run([item.data.call for item in items])
        return [self._resumed(item, output) for item, output in zip(items, outputs, strict=True)]

    def _resumed(self, item: Item, output: Any) -> Any:
        code, notes, call = item.data
        try:
            notes.unfinished |= self.batching.was_stopped(call, output)
            step = _Step(code, notes, code.advance(output))
            return self._ended(item, step.call) if code.dead else self._item(step)
        except Exception as error:
            return error

    def _ended(self, item: Item, result: Any) -> Any:
        item.truncated, item.unfinished = item.data.notes.truncated, item.data.notes.unfinished
        return result


class EachInputState(NamedTuple):
    request: Request
    single: bool


class EachInput(InterceptedHandler[EachInputState]):
    """The base of tasks that give one result for each input."""

    keys: ClassVar[tuple[str, ...]]  # An input that is an object holds its value under one of these keys.
    parameters: ClassVar[type[Parameters]] = Parameters

    @abstractmethod
    def answer(self, given: Given[Any], notes: Notes) -> Any:
        """Returns one input's result. It may call the model directly, since those calls are intercepted and batched."""

    def prepare(self, request: Request) -> tuple[Iterable[Item], EachInputState]:
        given, single = self.read(request)
        return (self.start(partial(self._plain_answer, each)) for each in given), EachInputState(request, single)

    def read(self, request: Request) -> tuple[list[Given[Any]], bool]:
        return each_input(request, self.keys, self.parameters)

    def read_listed(self, request: Request, inputs: list[Any], single: bool) -> tuple[list[Given[Any]], bool]:
        """Reads inputs that the task has already listed, because it has its own rule to tell one input from a list."""
        given, _ = each_input(replace(request, inputs=inputs), self.keys, self.parameters)
        return ([given[0]._replace(where="inputs")] if single else given), single

    def _plain_answer(self, given: Given[Any], notes: Notes) -> Any:
        return plain(self.answer(given, notes))

    def finish(self, state: EachInputState, outputs: list[Any]) -> Any:
        return unlisted(outputs, state.single)


def run_steps(pipeline: Any, make_input: Callable[[], Any], **parameters: Any) -> Any:
    """Does what calling the pipeline does, but frees a decoded image while its tensors wait for a batch."""
    before, during, after = pipeline._sanitize_parameters(**parameters)
    return pipeline.postprocess(pipeline.forward(pipeline.preprocess(make_input(), **before), **during), **after)


@contextmanager
def callers_fault() -> Iterator[None]:
    """Blames the caller only for an error from a chat template's code, or from the library's check of a prompt."""
    from jinja2 import TemplateError, TemplateSyntaxError

    try:
        yield
    except (TemplateError, TypeError, ValueError) as error:
        stack = [frame.f_code for frame, _ in walk_tb(error.__traceback__)]
        in_template = any(code.co_filename == "<template>" for code in stack)
        checked = isinstance(error, ValueError) and stack[-1].co_name in _PROMPT_CHECKS
        if isinstance(error, TemplateSyntaxError) or not (in_template or checked):
            raise
        raise BadInput(f"the model cannot take this prompt: {one_line(error, 300)}") from error


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seeds torch inside the block, and reseeds it afterwards so that later requests do not inherit the seed."""
    if seed is None:
        yield
        return

    import torch

    torch.manual_seed(seed)
    try:
        yield
    finally:
        torch.seed()
