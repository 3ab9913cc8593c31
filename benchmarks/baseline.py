"""The Inference Toolkit's design: the reference library behind Starlette, one request at a time.

Usage: python -m benchmarks.baseline MODEL TASK PORT
"""

import sys
from collections.abc import Callable
from typing import Any

import anyio
import orjson
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route


def load(model_id: str, task: str) -> Callable[[Any], Any]:
    if not task.startswith("sentence-"):
        from transformers import pipeline

        answer = pipeline(task, model_id, dtype="float32", device="cpu")
        return lambda inputs: answer(inputs)

    from sentence_transformers import CrossEncoder, SentenceTransformer

    options = {"device": "cpu", "model_kwargs": {"dtype": "float32"}}
    if task == "sentence-ranking":
        ranker = CrossEncoder(model_id, **options)
        return lambda inputs: {"scores": ranker.predict(inputs).tolist()}
    embedder = SentenceTransformer(model_id, **options)
    return lambda inputs: {"embeddings": embedder.encode(inputs).tolist()}


def main(model_id: str, task: str, port: str) -> None:
    answer = load(model_id, task)
    one_at_a_time = anyio.CapacityLimiter(1)

    async def predict(request: Request) -> Response:
        inputs = orjson.loads(await request.body())["inputs"]
        result = await anyio.to_thread.run_sync(answer, inputs, limiter=one_at_a_time)
        return Response(orjson.dumps(result), media_type="application/json")

    async def health(_: Request) -> Response:
        return PlainTextResponse("Ok")

    app = Starlette(routes=[Route("/", predict, methods=["POST"]), Route("/health", health)])
    uvicorn.run(app, host="127.0.0.1", port=int(port))


if __name__ == "__main__":
    main(*sys.argv[1:])
