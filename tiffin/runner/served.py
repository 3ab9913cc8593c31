"""Wraps a handler for the routes: it refuses other tasks, and answers /tokenize."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tiffin.errors import BadInput, TooLarge
from tiffin.messages import Request
from tiffin.runner.handler import Handler, Item

if TYPE_CHECKING:
    from tiffin.runner.generation import Assignment

_MAX_CHARACTERS_TO_TOKENIZE = 1 << 20
# This says where each kind of vector is served, for a caller who has asked for another kind.
_WAYS_TO_VECTORS = {
    "sentence-embeddings": "one dense vector for an input: use /embed, /v1/embeddings or POST /, or LLM.embed",
    "sparse-embeddings": "sparse vectors: use /embed_sparse or POST /, or LLM.embed_sparse",
    "multi-vector-embeddings": "a vector for each token: use POST / or LLM.encode, or rank with /v1/rerank",
}


class _Listed(NamedTuple):
    tokens: list[list[dict[str, Any]]]


class ServedHandler:
    def __init__(self, handler: Handler[Any], task: str) -> None:
        self._handler = handler
        self._task = task
        self.costs = handler.costs

    def prepare(self, request: Request) -> tuple[Iterable[Item], Any]:
        if request.task == "tokenize":
            if sum(map(len, request.inputs)) > _MAX_CHARACTERS_TO_TOKENIZE:
                raise TooLarge(f"at most {_MAX_CHARACTERS_TO_TOKENIZE} characters are tokenized at a time")
            return (), _Listed([self._handler.tokenize(text, request.parameters) for text in request.inputs])
        self._require_task(request)
        request.task = request.task or self._task
        return self._handler.prepare(request)

    def assign(self, request: Request) -> "Assignment | None":
        if request.task == "tokenize":
            return None
        self._require_task(request)
        return self._handler.assign(request)

    def _require_task(self, request: Request) -> None:
        if not request.task or self._handler.answers(request.task):
            return
        ways = [way for task, way in _WAYS_TO_VECTORS.items() if task in self._handler.tasks]
        hint = f". This model gives {ways[0]}" if ways and request.task in _WAYS_TO_VECTORS else ""
        raise BadInput(
            f"this model runs {self._task}, and this route needs one that runs with HF_TASK={request.task}; "
            f'if the server has several, name it in "model"{hint}'
        )

    def compute(self, items: Sequence[Item]) -> Sequence[Any]:
        return self._handler.compute(items)

    def finish(self, state: Any, outputs: list[Any]) -> Any:
        return state.tokens if isinstance(state, _Listed) else self._handler.finish(state, outputs)
