"""A toolkit handler that opts in to batching by adding `tiffin_batch`.

HF_MODEL_DIR=examples/batched_handler bentoml serve
curl localhost:3000 -d '{"inputs": "I love this product", "threshold": 0.9}'
"""

from typing import Any

from transformers import pipeline


class EndpointHandler:
    def __init__(self, path: str) -> None:
        self.classify = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")

    def __call__(self, data: dict[str, Any]) -> Any:
        return self.tiffin_batch([data])[0]

    def tiffin_batch(self, bodies: list[dict[str, Any]]) -> list[Any]:
        """Returns one result for each caller's body, in their order."""
        found = self.classify([body["inputs"] for body in bodies], batch_size=len(bodies), truncation=True)
        return [
            {"label": each["label"] if each["score"] >= body.get("threshold", 0) else "UNSURE"}
            for body, each in zip(bodies, found, strict=True)
        ]
