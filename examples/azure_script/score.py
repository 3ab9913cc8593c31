"""An Azure ML scoring script. Tiffin runs it when AZUREML_ENTRY_SCRIPT names it."""

import json
import os
from pathlib import Path
from typing import Any

from transformers import pipeline

models: dict[str, Any] = {}


def init() -> None:
    config = next(Path(os.environ["AZUREML_MODEL_DIR"]).rglob("config.json"))
    models["sentiment"] = pipeline("text-classification", str(config.parent))


def run(data: str) -> list[str]:
    return [result["label"] for result in models["sentiment"](json.loads(data)["texts"])]
