"""What the front, the model service and the runner say to each other."""

from dataclasses import dataclass, field
from typing import Any

from tiffin.errors import TiffinError

PICKLE_TYPE = "application/vnd.bentoml+pickle"
# Light calls that the front keeps in flight for each model worker. Later requests wait and travel together, which
# saves a call's overhead for each of them. Several are needed, or the dispatcher would have nothing to merge.
CALLS_PER_WORKER = 12


@dataclass(slots=True)
class Request:
    """One caller's work, free of any protocol."""

    inputs: Any
    parameters: dict[str, Any] = field(default_factory=dict)
    task: str | None = None  # None is the task that the model was loaded for
    rows: bool = False  # the inputs are a file's rows, so two of them are never a pair
    heavy: bool = False  # set at admission: it takes turns with other heavy ones, and keeps out of light ones' way


@dataclass(slots=True)
class TokenIds:
    """An input that the caller has tokenized."""

    ids: list[int]


@dataclass(slots=True)
class Reply:
    """A result or an error. Errors travel as values, so that one cannot fail a whole batch."""

    result: Any = None
    error: TiffinError | None = None
    tokens: int = 0
    truncated: int = 0  # how many of the request's items were cut
    output_bytes: int = 0
    batch_size: int = 0  # the largest forward pass that held one of its items
    compute_seconds: float = 0.0  # all the passes that held one


@dataclass(slots=True)
class ForwardPass:
    items: int
    requests: int
    tokens: int
    padding: int
    seconds: float


@dataclass(slots=True)
class Status:
    """The model service's account of itself."""

    model_id: str
    workers: int
    max_batch_size: int
    max_wait_ms: float
    loaded: dict[str, Any] | None = None  # the runner's description; None while it loads
