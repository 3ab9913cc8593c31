"""The contract that every task keeps: prepare one request, compute a batch, finish one request."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, Protocol, TypeVar

from tiffin.engines.model import ModelSource
from tiffin.errors import BadInput
from tiffin.messages import JSON, Request
from tiffin.runner.plan import Costs

if TYPE_CHECKING:
    from tiffin.engines.generation.engine import Engine
    from tiffin.runner.generation import Assignment

_NO_TOKENS = "this model's tokens cannot be listed: that needs a text encoder or a language model with a fast tokenizer"

State = TypeVar("State")


@dataclass(slots=True)
class Item:
    """One row of a forward pass."""

    data: Any
    size: int  # This counts tokens, or work that costs as much.
    key: Hashable = None  # Only items with equal keys are batched together.
    # `compute` may set these too.
    truncated: bool = False  # Its input was cut.
    unfinished: bool = False  # A token limit stopped its output.


Launch = Callable[[Sequence[Item]], Callable[[], Sequence[Any]]]


class Steps(Protocol):
    """The part of a Handler that the scheduler uses."""

    costs: Costs

    def prepare(self, request: Request) -> tuple[Iterable[Item], Any]: ...

    def compute(self, items: Sequence[Item]) -> Sequence[Any]: ...

    def finish(self, state: Any, outputs: list[Any]) -> Any: ...


class Handler(ABC, Generic[State]):
    """Subclass it in a module of handlers/, and the registry finds it.

    Every such module is imported at each start, so it imports torch and transformers only where it uses them.
    """

    # One loaded model can answer these tasks. Each has an example of its inputs, where "@name" stands for a file.
    tasks: ClassVar[dict[str, Any]] = {}
    aliases: ClassVar[dict[str, str]] = {}
    example_parameters: ClassVar[dict[str, Any]] = {}
    parameters: ClassVar[type[Any] | None] = None  # This pydantic class checks them, and /docs shows it.

    costs: Costs
    base_dir: Path | None = None  # The runner sets this to the folder of an adapter's base model.
    # The front reads the next four. It passes on a body's inputs, the whole decoded body, or the raw bytes.
    reads: Literal["inputs", "body", "raw"] = "inputs"
    takes_media = False
    answer_types: Sequence[str] = (JSON,)
    slow = False  # If even a short request may take long, no request counts as light.
    # This starts what `compute` does on the device, and returns a function that waits for the outputs.
    launch: Launch | None = None

    # The next three are for language models.
    engine: "Engine | None" = None
    chats = False  # This is true if the model has a chat template.
    # The runner sets this, and `compute` calls it during a long batch.
    between_tokens: Callable[[], None] | None = None

    @classmethod
    def suits(cls, folder: Path) -> bool:
        """Says whether this handler can run the model, where several handlers have one task."""
        return True

    def answers(self, task: str) -> bool:
        return task in self.tasks

    def example(self, task: str) -> Any:
        return self.tasks.get(task) or next(iter(self.tasks.values()), "a text")

    def example_request(self, task: str) -> dict[str, Any]:
        parameters = {"parameters": self.example_parameters} if self.example_parameters else {}
        return {"inputs": self.example(task), **parameters}

    def assign(self, request: Request) -> "Assignment | None":
        """Returns work for the engine, or None if the request goes through `prepare`, `compute` and `finish`."""
        return None

    def tokenize(self, text: str, parameters: dict[str, Any]) -> list[dict[str, Any]]:
        raise BadInput(_NO_TOKENS)

    def token_ids(self, value: Any, parameters: dict[str, Any]) -> list[int]:
        """Returns the ids of a text, or of the prompt that a conversation becomes."""
        if not isinstance(value, str):
            raise BadInput("this model has no chat template, so it takes a text and not messages")
        return [token["id"] for token in self.tokenize(value, parameters)]

    @cached_property
    def library_tokenizer(self) -> Any:
        raise BadInput(_NO_TOKENS)

    @abstractmethod
    def __init__(self, source: ModelSource) -> None:
        """Loads the model, or raises StartupError."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Returns facts for /info."""

    @abstractmethod
    def prepare(self, request: Request) -> tuple[Iterable[Item], State]:
        """Validates a request, raising BadInput, and returns its items and whatever `finish` needs.

        Items are drawn as there is room for them, so a generator keeps a long list from holding up others.
        """

    @abstractmethod
    def compute(self, items: Sequence[Item]) -> Sequence[Any]:
        """Returns one output for each item, which must not depend on the other items.

        If an output is an Item, that item is computed next. If it is an exception, only its own request fails.
        """

    @abstractmethod
    def finish(self, state: State, outputs: list[Any]) -> Any:
        """Makes the result from the outputs of one request's items, which come in their order."""
