"""Serves faster-whisper or CTranslate2 behind the baseline's server, as a peer. It needs a venv that has them.

Usage: python -m benchmarks.ctranslate CONVERTED_FOLDER TASK PORT
"""

import os
import sys
from collections.abc import Callable
from typing import Any

import ctranslate2
from faster_whisper import WhisperModel
from tokenizers import Tokenizer

from benchmarks.baseline import serve

_WORKERS = os.cpu_count() or 1  # Each worker has one thread.


def transcriber(folder: str) -> Callable[..., Any]:
    model = WhisperModel(folder, "cpu", compute_type="float32", cpu_threads=1, num_workers=_WORKERS)
    # Without the language, it would encode each clip a second time to detect one.
    greedy = {"beam_size": 1, "temperature": 0, "without_timestamps": True, "language": "en"}
    return lambda samples: {"text": "".join(each.text for each in model.transcribe(samples, **greedy)[0])}


def translator(folder: str) -> Callable[..., Any]:
    """Returns a translator with t5-small's own options for English to German."""
    model = ctranslate2.Translator(folder, compute_type="float32", inter_threads=_WORKERS, intra_threads=1)
    tokenizer = Tokenizer.from_file(os.path.join(folder, "tokenizer.json"))

    def translate(text: str) -> Any:
        source = tokenizer.encode(f"translate English to German: {text}").tokens
        best = model.translate_batch([source], beam_size=4, max_decoding_length=300)[0].hypotheses[0]
        return [{"translation_text": tokenizer.decode([tokenizer.token_to_id(token) or 0 for token in best])}]

    return translate


if __name__ == "__main__":
    converted, task, port = sys.argv[1:]
    serve((translator if task.startswith("translation") else transcriber)(converted), int(port), _WORKERS)
