"""The contract that every task keeps: prepare one request, compute a batch, finish one request."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, Protocol, TypeVar

from tiffin.engines.model import ModelSource
from tiffin.errors import BadInput
from tiffin.messages import JSON, Request
from tiffin.runner.plan import Costs

if TYPE_CHECKING:
    from tiffin.engines.generation.engine import Engine
    from tiffin.runner.generation import Assignment

State = TypeVar("State")


@dataclass(slots=True)
class Item:
    """One row of a forward pass."""

    data: Any
    size: int  # in tokens, or what costs as much
    key: Hashable = None  # only items with equal keys share a pass
    # `compute` may set these too.
    truncated: bool = False  # its input was cut
    unfinished: bool = False  # a token limit stopped its output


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

    # The tasks that one loaded model can answer, each with an example of its inputs. "@name" stands for a file.
    tasks: ClassVar[dict[str, Any]] = {}
    aliases: ClassVar[dict[str, str]] = {}
    example_parameters: ClassVar[dict[str, Any]] = {}
    parameters: ClassVar[type[Any] | None] = None  # the pydantic class that checks them, which /docs shows

    costs: Costs
    base_dir: Path | None = None  # of an adapter's base model; the runner sets it
    # What the front must know. It passes on a body's inputs, the whole decoded body, or the raw bytes.
    reads: Literal["inputs", "body", "raw"] = "inputs"
    takes_media = False
    answer_types: Sequence[str] = (JSON,)
    slow = False  # a short request may take long, so none is light
    # Starts what `compute` does on the device, and returns a function that waits for the outputs.
    launch: Launch | None = None

    # For language models.
    engine: "Engine | None" = None
    chats = False  # it has a chat template
    between_tokens: Callable[[], None] | None = None  # set by the runner, for `compute` to call in a long pass

    @classmethod
    def suits(cls, folder: Path) -> bool:
        """Decides between handlers of one task."""
        return True

    def answers(self, task: str) -> bool:
        return task in self.tasks

    def example(self, task: str) -> Any:
        return self.tasks.get(task) or next(iter(self.tasks.values()), "a text")

    def example_request(self, task: str) -> dict[str, Any]:
        parameters = {"parameters": self.example_parameters} if self.example_parameters else {}
        return {"inputs": self.example(task), **parameters}

    def assign(self, request: Request) -> "Assignment | None":
        """Work for the engine, or None if the request goes through `prepare`, `compute` and `finish`."""
        return None

    def tokenize(self, text: str, parameters: dict[str, Any]) -> list[dict[str, Any]]:
        raise BadInput("this model's tokens cannot be listed: that needs a text encoder with a fast tokenizer")

    @abstractmethod
    def __init__(self, source: ModelSource) -> None:
        """Loads the model, or raises StartupError."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Facts for /info."""

    @abstractmethod
    def prepare(self, request: Request) -> tuple[Iterable[Item], State]:
        """Validates a request, raising BadInput, and returns its items and whatever `finish` needs.

        Items are drawn as there is room for them, so a generator keeps a long list from holding up others.
        """

    @abstractmethod
    def compute(self, items: Sequence[Item]) -> Sequence[Any]:
        """One output for each item, which must not depend on the other items.

        An Item in an output's place is computed next, in its stead. An exception there fails only its own request.
        """

    @abstractmethod
    def finish(self, state: State, outputs: list[Any]) -> Any:
        """The result from the outputs of one request's items, in their order."""
