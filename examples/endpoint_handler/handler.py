"""A toolkit handler, unchanged: it answers questions with a pipeline that only transformers 4 has.

HF_MODEL_DIR=examples/endpoint_handler bentoml serve
curl localhost:3000 -d '{"inputs": {"question": "What do bees collect?", "context": "Bees collect nectar."}}'
"""

from typing import Any

from huggingface_inference_toolkit.logging import logger
from transformers import pipeline


class EndpointHandler:
    def __init__(self, path: str) -> None:
        logger.info("Loading the model for %s", path)
        # A repository that holds its own weights passes `path` here.
        self.answer = pipeline("question-answering", "distilbert/distilbert-base-cased-distilled-squad")

    def __call__(self, data: dict[str, Any]) -> Any:
        return self.answer(**data["inputs"], **data.get("parameters", {}))
