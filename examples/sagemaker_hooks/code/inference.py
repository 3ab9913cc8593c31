"""SageMaker's hooks: lines of text in, and a label for each line out.

HF_MODEL_DIR=examples/sagemaker_hooks bentoml serve
curl localhost:3000 -H 'Content-Type: text/plain' -H 'Accept: text/plain' -d 'I love this product'
"""

import json
from typing import Any

from transformers import pipeline


def model_fn(model_dir: str) -> Any:
    return pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")


def input_fn(body: str, content_type: str) -> list[str]:
    if content_type != "text/plain":
        raise ValueError("send text/plain")
    return body.splitlines()


def predict_fn(lines: list[str], model: Any) -> list[str]:
    return [each["label"] for each in model(lines, truncation=True)]


def output_fn(labels: list[str], accept: str) -> str:
    return "\n".join(labels) if accept == "text/plain" else json.dumps(labels)
