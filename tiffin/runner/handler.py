"""The contract that every task keeps: prepare one request, compute a batch, finish one request."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from tiffin.engines.model import ModelSource
from tiffin.messages import Request
from tiffin.runner.plan import Costs

State = TypeVar("State")


@dataclass(slots=True)
class Item:
    """One row of a forward pass."""

    data: Any
    size: int  # in tokens
    key: Hashable = None  # only items with equal keys share a pass
    truncated: bool = False


class Handler(ABC, Generic[State]):
    """Subclass it in a module of handlers/, and the registry finds it.

    Every such module is imported at each start, so it imports torch and transformers only where it uses them.
    """

    # The tasks that one loaded model can answer, each with an example of its inputs.
    tasks: ClassVar[dict[str, Any]] = {}
    aliases: ClassVar[dict[str, str]] = {}

    costs: Costs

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
        """One output for each item, which must not depend on the other items."""

    @abstractmethod
    def finish(self, state: State, outputs: list[Any]) -> Any:
        """The result from the outputs of one request's items, in their order."""
