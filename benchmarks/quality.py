"""Measures how far TIFFIN_PRECISION=int8 and int4 move the answers from the libraries' float32."""

import argparse
import math
from collections.abc import Iterator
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

_PRECISIONS = ("int8", "int4")
_TEXTS = 1000
_WINDOWS = 16
_WINDOW = 256


def _answers(model: str, precision: str, requests: list[Request]) -> Any:
    return InProcessModel(model, {"hf_device": "cpu", "tiffin_precision": precision}).answer(requests)


def cosines(model: str) -> Iterator[str]:
    texts = list(islice(distinct_texts(0), _TEXTS))
    theirs = SentenceTransformer(model, device="cpu").encode(texts, normalize_embeddings=True)
    for precision in _PRECISIONS:
        found = (_answers(model, precision, [Request(texts, {"normalize": True})])[0]["embeddings"] * theirs).sum(
            axis=1
        )
        yield f"Mean cosine {found.mean():.4f}; the least {found.min():.4f}"


def equal_labels(model: str) -> Iterator[str]:
    texts = list(islice(distinct_texts(0), _TEXTS))
    theirs = transformers.pipeline("text-classification", model, device="cpu")(texts, batch_size=4)
    for precision in _PRECISIONS:
        pairs = zip(_answers(model, precision, [Request(texts)])[0], theirs, strict=True)
        yield f"{np.mean([one['label'] == other['label'] for one, other in pairs]):.1%} equal labels"


def perplexities(model: str) -> Iterator[str]:
    ids = transformers.AutoTokenizer.from_pretrained(model).encode(prose(), verbose=False)
    texts = [ids[start : start + _WINDOW] for start in range(0, len(ids), _WINDOW)][:_WINDOWS]
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        theirs = math.exp(np.mean([float(reference(x, labels=x).loss) for x in torch.tensor(texts)[:, None]]))
    parameters = {"max_new_tokens": 1, "details": True, "decoder_input_details": True}
    for precision in _PRECISIONS:
        answers = _answers(model, precision, [Request(TokenIds(x), dict(parameters), detailed=True) for x in texts])
        ours = math.exp(-np.mean([token.logprob for (choice,) in answers for token in choice.prompt[1:]]))
        yield f"Perplexity {ours:.2f} against {theirs:.2f}: {ours / theirs - 1:+.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("--embedders", nargs="*", default=["sentence-transformers/all-MiniLM-L6-v2"])
    parser.add_argument(
        "--classifiers", nargs="*", default=["distilbert/distilbert-base-uncased-finetuned-sst-2-english"]
    )
    parser.add_argument("--generators", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct"])
    arguments = parser.parse_args()
    row("Model", *_PRECISIONS, header=True)
    kinds = (
        (cosines, arguments.embedders),
        (equal_labels, arguments.classifiers),
        (perplexities, arguments.generators),
    )
    for measure, models in kinds:
        for model in models:
            row(model, *measure(model))


if __name__ == "__main__":
    main()
