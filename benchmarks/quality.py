"""Measures how far TIFFIN_PRECISION=int8 and int4 move the answers from the libraries' float32."""

import argparse
import math
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from itertools import islice
from typing import Any

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer

from benchmarks import workloads
from benchmarks.in_process import InProcessModel
from benchmarks.tables import row
from tiffin.messages import Blob, Request, TokenIds
from tiffin.samples.texts import distinct_texts, prose

_PRECISIONS = ("int8", "int4")
_TEXTS = 1000
_WINDOWS = 16
_WINDOW = 256


def _answers(model: str, precision: str, requests: list[Request]) -> Any:
    return InProcessModel(model, {"hf_device": "cpu", "tiffin_precision": precision}).answer(requests)


def cosines(model: str, count: int, precisions: Sequence[str] = _PRECISIONS) -> list[Any]:
    texts = list(islice(distinct_texts(0), count))
    theirs = SentenceTransformer(model, device="cpu").encode(texts, normalize_embeddings=True)
    ours = (_answers(model, each, [Request(texts, {"normalize": True})])[0]["embeddings"] for each in precisions)
    return [(each * theirs).sum(axis=1) for each in ours]


def equal_labels(model: str, count: int, precisions: Sequence[str] = _PRECISIONS) -> list[float]:
    texts = list(islice(distinct_texts(0), count))
    theirs = np.array(
        [each["label"] for each in transformers.pipeline("text-classification", model, device="cpu")(texts)]
    )
    ours = (_answers(model, each, [Request(texts)])[0] for each in precisions)
    return [float(np.mean(theirs == [each["label"] for each in own])) for own in ours]


def _ranked(texts: list[str]) -> tuple[list[Request], Callable[[Any], list[Any]]]:
    requests = [Request({"query": " ".join(texts[at].split()[:4]), "texts": texts[at : at + 10]}) for at in range(100)]
    return requests, lambda answer: [each["index"] for each in answer]


def _tagged(texts: list[str]) -> tuple[list[Request], Callable[[Any], list[Any]]]:
    return list(map(Request, texts[:500])), lambda answer: [(each["entity"], each["start"]) for each in answer]


def _translated(texts: list[str]) -> tuple[list[Request], Callable[[Any], list[Any]]]:
    return list(map(Request, texts[:50])), lambda answer: str(*answer[0].values()).split()


def _transcribed(_: list[str]) -> tuple[list[Request], Callable[[Any], list[Any]]]:
    clips = islice(workloads.bodies("automatic-speech-recognition", 0, {}), 20)
    return [Request(Blob(clip, "audio/wav")) for clip in clips], lambda answer: answer["text"].split()


# Each model has its requests, with a way to list the parts of an answer, and the name of those parts.
_OTHERS = {
    "cross-encoder/ms-marco-MiniLM-L6-v2": (_ranked, "places in a ranking of ten"),
    "dslim/bert-base-NER": (_tagged, "tagged tokens"),
    "google-t5/t5-small": (_translated, "words"),
    "openai/whisper-tiny": (_transcribed, "words"),
}


def kept_parts(model: str) -> list[float]:
    """Returns the share of our float32 answers that each precision keeps, in the same order."""

    def parts(precision: str) -> list[list[Any]]:
        requests, listed = _OTHERS[model][0](list(islice(distinct_texts(0), _TEXTS)))
        return list(map(listed, _answers(model, precision, requests)))

    def share(found: list[list[Any]]) -> float:
        pairs = list(zip(wanted, found, strict=True))
        kept = sum(block.size for pair in pairs for block in SequenceMatcher(None, *pair).get_matching_blocks())
        return kept / sum(max(map(len, pair)) for pair in pairs)

    wanted = parts("float32")
    return [share(parts(each)) for each in _PRECISIONS]


def perplexities(model: str, precisions: Sequence[str] = _PRECISIONS) -> tuple[float, list[float]]:
    """Returns the library's perplexity in float32, and ours in each precision."""
    texts, reference = _windows(model), transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        theirs = math.exp(np.mean([float(reference(x, labels=x).loss) for x in torch.tensor(texts)[:, None]]))
    return theirs, [_perplexity(model, each, texts, 1) for each in precisions]


def gguf_perplexities(file: str, model: str, program: str) -> tuple[float, float]:
    """Returns llama.cpp's perplexity and ours. Its program scores the second half of each window, and adds no BOS."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as text:
        print(prose(), file=text, flush=True)
        options = ["-m", file, "-f", text.name, "-c", str(_WINDOW), "--chunks", str(_WINDOWS), "--no-escape"]
        printed = subprocess.check_output([program, *options], stderr=subprocess.STDOUT, text=True)
    theirs = float(printed.partition("PPL = ")[2].split()[0])
    return theirs, _perplexity(file, "auto", _windows(model), _WINDOW // 2 + 1)


def _windows(model: str) -> list[list[int]]:
    ids = transformers.AutoTokenizer.from_pretrained(model).encode(prose(), verbose=False)
    return [ids[start : start + _WINDOW] for start in range(0, len(ids), _WINDOW)][:_WINDOWS]


def _perplexity(model: str, precision: str, texts: list[list[int]], first: int) -> float:
    parameters = {"max_new_tokens": 1, "details": True, "decoder_input_details": True}
    answers = _answers(model, precision, [Request(TokenIds(x), dict(parameters), detailed=True) for x in texts])
    return math.exp(-np.mean([token.logprob for (choice,) in answers for token in choice.prompt[first:]]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("--embedders", nargs="*", default=["sentence-transformers/all-MiniLM-L6-v2"])
    parser.add_argument(
        "--classifiers", nargs="*", default=["distilbert/distilbert-base-uncased-finetuned-sst-2-english"]
    )
    parser.add_argument("--generators", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct"])
    parser.add_argument("--others", nargs="*", choices=list(_OTHERS), default=list(_OTHERS))
    parser.add_argument("--gguf", nargs="+", default=[], metavar="FILE", help="of the first generator; only these run")
    parser.add_argument("--llama-perplexity", default="llama-perplexity", metavar="PROGRAM")
    arguments = parser.parse_args()
    if arguments.gguf:
        row("File", "Perplexity", "llama.cpp's", header=True)
        for file in arguments.gguf:
            theirs, own = gguf_perplexities(file, arguments.generators[0], arguments.llama_perplexity)
            row(file, f"{own:.2f}", f"{theirs:.2f}")
        return
    row("Model", *_PRECISIONS, header=True)
    for model in arguments.embedders:
        row(model, *(f"Mean cosine {each.mean():.4f}; the least {each.min():.4f}" for each in cosines(model, _TEXTS)))
    for model in arguments.classifiers:
        row(model, *(f"{share:.1%} equal labels" for share in equal_labels(model, _TEXTS)))
    for model in arguments.others:
        row(model, *(f"{share:.1%} equal {_OTHERS[model][1]}" for share in kept_parts(model)))
    for model in arguments.generators:
        theirs, ours = perplexities(model)
        row(model, *(f"Perplexity {each:.2f} against {theirs:.2f}: {each / theirs - 1:+.1%}" for each in ours))


if __name__ == "__main__":
    main()
