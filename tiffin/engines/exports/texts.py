"""The part of an export that turns text into tokens. Reading it needs no torch, and rarely needs transformers."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from tokenizers import Tokenizer as RustTokenizer

from tiffin.engines.encoder import TokenEncoder
from tiffin.engines.model import Facts, ModelSource
from tiffin.engines.tokenization.layouts import rust_copy
from tiffin.engines.tokenization.parts import class_path, load_part
from tiffin.engines.tokenization.tokens import RustSplit, Split, Tokenizer, TokenLayout, library_split

FACTS = "facts.json"
_RUST_TOKENIZER = "tokenizer.json"
_LIBRARY_TOKENIZER = "tokenizer"
_LAYOUT = TypeAdapter(TokenLayout)


def write_text_side(encoder: TokenEncoder, library_tokenizer: Any, folder: Path) -> None:
    facts = replace(encoder.facts, tokenizer_class=class_path(library_tokenizer))
    stored = {"facts": asdict(facts), "layout": asdict(encoder.tokenizer.layout)}
    (folder / FACTS).write_text(json.dumps(stored))
    if backend := rust_copy(library_tokenizer):
        backend.save(str(folder / _RUST_TOKENIZER))
    else:
        library_tokenizer.save_pretrained(folder / _LIBRARY_TOKENIZER)


def read_text_side(folder: Path, source: ModelSource) -> tuple[Facts, Tokenizer]:
    stored = json.loads((folder / FACTS).read_text())
    facts, layout = TypeAdapter(Facts).validate_python(stored["facts"]), _LAYOUT.validate_python(stored["layout"])
    return facts, Tokenizer(_split(folder, source, facts.tokenizer_class), layout, facts.max_tokens)


def _split(folder: Path, source: ModelSource, known_class: str | None) -> Split:
    if not (folder / _LIBRARY_TOKENIZER).is_dir():
        return RustSplit(RustTokenizer.from_file(str(folder / _RUST_TOKENIZER)))
    saved = replace(source, folder=folder / _LIBRARY_TOKENIZER, base=None)
    return library_split(load_part(saved, "tokenizer", known_class))
