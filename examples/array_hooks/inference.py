"""The array hooks: an e5 embedder whose texts are batched across requests.

HF_MODEL_DIR=examples/array_hooks TIFFIN_PREDICT_ROUTE=/predictions/model bentoml serve
curl localhost:3000/predictions/model -d '{"texts": ["What do pandas eat?"], "prefix_type": "query"}'
"""

import json
from typing import Any

from sentence_transformers import SentenceTransformer


def model_fn(model_dir: str) -> Any:
    return SentenceTransformer("intfloat/e5-small-v2")


def warm_up(model: Any) -> None:
    model.encode(["query: hello"])


def input_array_fn(body: str, content_type: str) -> list[str]:
    request = json.loads(body)
    if request.get("prefix_type") not in ("query", "passage"):
        raise ValueError("prefix_type must be query or passage")
    return [f"{request['prefix_type']}: {text}" for text in request["texts"]]


def predict_array_fn(texts: list[str], model: Any) -> Any:
    return model.encode(texts, normalize_embeddings=True)


def output_array_fn(vectors: list[Any], content_type: str) -> dict[str, Any]:
    return {"embeddings": vectors}
