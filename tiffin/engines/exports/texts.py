"""The part of an export that turns text into tokens. Reading it needs no torch, and rarely needs transformers."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from tokenizers import Tokenizer as RustTokenizer

from tiffin.engines.encoder import TokenEncoder
from tiffin.engines.model import Facts, ModelSource, from_pretrained_options
from tiffin.engines.tokenization.layouts import rust_copy
from tiffin.engines.tokenization.tokens import RustSplit, Split, Tokenizer, TokenLayout, library_split

FACTS = "facts.json"
_RUST_TOKENIZER = "tokenizer.json"
_LIBRARY_TOKENIZER = "tokenizer"
_LAYOUT = TypeAdapter(TokenLayout)


def write_text_side(encoder: TokenEncoder, library_tokenizer: Any, folder: Path) -> None:
    stored = {"facts": asdict(encoder.facts), "layout": asdict(encoder.tokenizer.layout)}
    (folder / FACTS).write_text(json.dumps(stored))
    if backend := rust_copy(library_tokenizer):
        backend.save(str(folder / _RUST_TOKENIZER))
    else:
        library_tokenizer.save_pretrained(folder / _LIBRARY_TOKENIZER)


def read_text_side(folder: Path, source: ModelSource) -> tuple[Facts, Tokenizer]:
    stored = json.loads((folder / FACTS).read_text())
    facts = Facts(**stored["facts"])
    return facts, Tokenizer(_split(folder, source), _LAYOUT.validate_python(stored["layout"]), facts.max_tokens)


def _split(folder: Path, source: ModelSource) -> Split:
    if not (folder / _LIBRARY_TOKENIZER).is_dir():
        return RustSplit(RustTokenizer.from_file(str(folder / _RUST_TOKENIZER)))

    from transformers import AutoTokenizer

    return library_split(AutoTokenizer.from_pretrained(folder / _LIBRARY_TOKENIZER, **from_pretrained_options(source)))
