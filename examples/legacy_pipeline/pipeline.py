"""A `PreTrainedPipeline`, which is the older form of a toolkit handler.

HF_MODEL_DIR=examples/legacy_pipeline bentoml serve
curl localhost:3000 -d '{"inputs": "I love this product"}'
"""

from typing import Any

from transformers import pipeline


class PreTrainedPipeline:
    def __init__(self, path: str) -> None:
        self.classify = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")

    def __call__(self, data: dict[str, Any]) -> Any:
        return {"happy": self.classify(data["inputs"], truncation=True)[0]["label"] == "POSITIVE"}
