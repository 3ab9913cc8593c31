"""The Inference Toolkit's design: the reference library behind Starlette, one request at a time.

Usage: python -m benchmarks.baseline MODEL TASK PORT
"""

import io
import sys
from collections.abc import Callable
from typing import Any

import anyio
import numpy as np
import orjson
import uvicorn
from PIL import Image
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route


def load(model_id: str, task: str) -> Callable[..., Any]:
    if not task.startswith("sentence-"):
        from transformers import pipeline

        answer = pipeline(task, model_id, dtype="float32", device="cpu")
        if task == "automatic-speech-recognition":  # Decoding is greedy, as in the toolkit and in Tiffin.
            return lambda inputs: answer(inputs, num_beams=1)
        return lambda inputs, **given: (
            answer(**inputs, **given) if isinstance(inputs, dict) else answer(inputs, **given)
        )

    from sentence_transformers import CrossEncoder, SentenceTransformer

    options = {"device": "cpu", "model_kwargs": {"dtype": "float32"}}
    if task == "sentence-ranking":
        ranker = CrossEncoder(model_id, **options)
        return lambda inputs: {"scores": ranker.predict(inputs).tolist()}
    embedder = SentenceTransformer(model_id, **options)
    return lambda inputs: {"embeddings": embedder.encode(inputs).tolist()}


def decode(body: bytes, content_type: str) -> tuple[Any, dict[str, Any]]:
    if content_type == "audio/wav":  # The workload's WAV is read directly, which spares the toolkit's call to ffmpeg.
        return np.frombuffer(body[44:], "<i2").astype(np.float32) / 32768, {}
    if content_type == "image/jpeg":
        return Image.open(io.BytesIO(body)).convert("RGB"), {}
    request = orjson.loads(body)
    return request["inputs"], request.get("parameters", {})


def serve(answer: Callable[..., Any], port: int, at_once: int = 1) -> None:
    places = anyio.CapacityLimiter(at_once)

    async def predict(request: Request) -> Response:
        inputs, parameters = decode(await request.body(), request.headers["content-type"])
        result = await anyio.to_thread.run_sync(lambda: answer(inputs, **parameters), limiter=places)
        return Response(orjson.dumps(result, option=orjson.OPT_SERIALIZE_NUMPY), media_type="application/json")

    async def health(_: Request) -> Response:
        return PlainTextResponse("Ok")

    app = Starlette(routes=[Route("/", predict, methods=["POST"]), Route("/health", health)])
    uvicorn.run(app, host="127.0.0.1", port=port)


if __name__ == "__main__":
    serve(load(*sys.argv[1:3]), int(sys.argv[3]))
