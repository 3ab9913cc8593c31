"""Wraps a handler for the routes: it refuses other tasks, and turns texts into tokens and back."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tiffin.errors import BadInput, TooLarge
from tiffin.messages import Request
from tiffin.runner.handler import Handler, Item

if TYPE_CHECKING:
    from tiffin.runner.generation import Assignment

_TOKEN_TASKS = ("tokenize", "encode", "decode")
_MAX_CHARACTERS_TO_TOKENIZE = 1 << 20
_MAX_IDS_TO_DECODE = 1 << 18
# This says where each kind of vector is served, for a caller who has asked for another kind.
_WAYS_TO_VECTORS = {
    "sentence-embeddings": "one dense vector for an input: use /embed, /v1/embeddings or POST /, or LLM.embed",
    "sparse-embeddings": "sparse vectors: use /embed_sparse or POST /, or LLM.embed_sparse",
    "multi-vector-embeddings": "a vector for each token: use POST / or LLM.encode, or rank with /v1/rerank",
}


class _Listed(NamedTuple):
    result: Any


class ServedHandler:
    def __init__(self, handler: Handler[Any], task: str) -> None:
        self._handler = handler
        self._task = task
        self.costs = handler.costs

    def prepare(self, request: Request) -> tuple[Iterable[Item], Any]:
        if request.task in _TOKEN_TASKS:
            return (), _Listed(self._tokens(request))
        self._require_task(request)
        request.task = request.task or self._task
        return self._handler.prepare(request)

    def assign(self, request: Request) -> "Assignment | None":
        if request.task in _TOKEN_TASKS:
            return None
        self._require_task(request)
        return self._handler.assign(request)

    def _tokens(self, request: Request) -> Any:
        handler, inputs = self._handler, request.inputs
        if request.task == "decode":
            return _decoded(handler.library_tokenizer, inputs.ids)
        texts = inputs if request.task == "tokenize" else [inputs] if isinstance(inputs, str) else []
        if sum(map(len, texts)) > _MAX_CHARACTERS_TO_TOKENIZE:
            raise TooLarge(f"at most {_MAX_CHARACTERS_TO_TOKENIZE} characters are tokenized at a time")
        if request.task == "tokenize":
            return [handler.tokenize(text, request.parameters) for text in inputs]
        ids, spells = handler.token_ids(inputs, request.parameters), request.extras.get("spellings")
        return {"tokens": ids, "token_strs": handler.library_tokenizer.convert_ids_to_tokens(ids) if spells else None}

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
        return state.result if isinstance(state, _Listed) else self._handler.finish(state, outputs)


def _decoded(tokenizer: Any, ids: list[int]) -> str:
    if len(ids) > _MAX_IDS_TO_DECODE:
        raise TooLarge(f"at most {_MAX_IDS_TO_DECODE} tokens are decoded at a time")
    if ids and not 0 <= min(ids) <= max(ids) < len(tokenizer):
        raise BadInput(f"tokens has an id outside this model's vocabulary of {len(tokenizer)} tokens")
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)
