"""What the ranking routes of TEI, vLLM and Cohere share."""

import uuid
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field

from tiffin.front.context import RequestContext
from tiffin.front.protocols.pooling import PoolingFields
from tiffin.messages import Json, Request

RANKING = ("sentence-ranking",)
QUERY, TEXTS = "What do pandas eat?", ["The zoo opened in 1932.", "Pandas eat bamboo."]


class _TextDocument(BaseModel):
    text: str


Documents = str | Annotated[list[str | _TextDocument], Field(min_length=1)]


class RankingFields(PoolingFields):
    passed_on: ClassVar = {"instruction", "max_tokens_per_query", "max_tokens_per_doc"}

    instruction: str | None = Field(None, description="This replaces the default in a reranker's template")
    max_tokens_per_query: int | None = Field(None, ge=0)
    max_tokens_per_doc: int | None = Field(None, ge=0)


class QueryFields(RankingFields):
    query: str
    rank_fields: list[Literal["text"]] | None = None  # Only a document's text is ranked.


async def ask_scores(context: RequestContext, body: RankingFields, request: Request) -> Any:
    """These protocols score from 0 to 1, whatever a cross-encoder's own activation is. MaxSim has no such range."""
    request.task = "sentence-ranking"
    request.parameters |= await body.truncation(context)
    if body.use_activation is False:
        request.parameters["raw_scores"] = True
    if "similarity" not in await context.description():
        request.parameters = {"activation_fn": "sigmoid", **request.parameters}
    return await context.ask(request)


async def rank_documents(
    context: RequestContext, body: QueryFields, documents: Documents, *, echoes: bool, cuts_long_input: bool
) -> Json:
    """Returns the answer that the clients of Cohere, Jina and vLLM all read. `echoes` is for `return_documents`."""
    listed = [documents] if isinstance(documents, str) else documents
    texts = [each if isinstance(each, str) else each.text for each in listed]
    parameters = {"return_documents": echoes, **body.rest}
    if parameters.get("top_n") == 0:  # In vLLM, 0 means all.
        del parameters["top_n"]
    request = Request({"query": body.query, "texts": texts}, parameters, cuts_long_input=cuts_long_input)
    results = [
        {"index": each["index"], "relevance_score": each["score"]}
        | ({"document": {"text": each["text"]}} if "text" in each else {})
        for each in await ask_scores(context, body, request)
    ]
    return {
        "id": f"rerank-{uuid.uuid4().hex}",
        "model": await context.model_name(),
        "usage": {"prompt_tokens": context.reply.tokens, "total_tokens": context.reply.tokens},
        "results": results,
    }
