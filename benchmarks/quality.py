"""Measures how far TIFFIN_PRECISION=int8 moves the answers from the libraries' float32."""

import argparse
import math
from itertools import islice
from typing import Any

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer

from benchmarks.in_process import InProcessModel
from benchmarks.tables import row
from tiffin.messages import Request, TokenIds
from tiffin.samples.texts import distinct_texts, prose

_INT8 = {"hf_device": "cpu", "tiffin_precision": "int8"}
_WINDOW = 256


def cosines(model: str, count: int) -> Any:
    texts = list(islice(distinct_texts(0), count))
    ours = InProcessModel(model, _INT8).answer([Request(texts, {"normalize": True})])[0]["embeddings"]
    return (ours * SentenceTransformer(model, device="cpu").encode(texts, normalize_embeddings=True)).sum(axis=1)


def equal_labels(model: str, count: int) -> float:
    texts = list(islice(distinct_texts(0), count))
    theirs = transformers.pipeline("text-classification", model, device="cpu")(texts)
    ours = InProcessModel(model, _INT8).answer([Request(texts)])[0]
    return float(np.mean([one["label"] == other["label"] for one, other in zip(ours, theirs, strict=True)]))


def perplexities(model: str, windows: int) -> tuple[float, float]:
    """Returns our perplexity with int8, and the library's in float32."""
    ids = transformers.AutoTokenizer.from_pretrained(model).encode(prose(), verbose=False)
    texts = [ids[start : start + _WINDOW] for start in range(0, len(ids), _WINDOW)][:windows]
    parameters = {"max_new_tokens": 1, "details": True, "decoder_input_details": True}
    answers = InProcessModel(model, _INT8).answer(
        [Request(TokenIds(text), dict(parameters), detailed=True) for text in texts]
    )
    ours = -np.mean([token.logprob for (choice,) in answers for token in choice.prompt[1:]])
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        theirs = np.mean([float(reference(x, labels=x).loss) for x in torch.tensor(texts)[:, None]])
    return math.exp(ours), math.exp(theirs)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("--embedders", nargs="*", default=["sentence-transformers/all-MiniLM-L6-v2"])
    parser.add_argument(
        "--classifiers", nargs="*", default=["distilbert/distilbert-base-uncased-finetuned-sst-2-english"]
    )
    parser.add_argument("--generators", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct"])
    arguments = parser.parse_args()
    row("Model", "With int8", header=True)
    for model in arguments.embedders:
        found = cosines(model, 2000)
        row(model, f"cosine {found.mean():.4f} on average, and at least {found.min():.4f}, on 2,000 texts")
    for model in arguments.classifiers:
        row(model, f"{equal_labels(model, 2000):.2%} equal labels on 2,000 texts")
    for model in arguments.generators:
        ours, theirs = perplexities(model, 32)
        row(model, f"perplexity {ours:.2f} against {theirs:.2f} ({ours / theirs - 1:+.2%}) on {32 * _WINDOW:,} tokens")


if __name__ == "__main__":
    main()
