"""Builds a GGUF file's tokenizer with transformers' converter, and mends where that differs from llama.cpp."""

from pathlib import Path
from typing import Any

from tokenizers import decoders, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tiffin.engines.gguf.config import Metadata
from tiffin.errors import StartupError, quoted

# These are llama.cpp's names for the ways to split a text.
_LIKE_GPT2 = {"gpt-2", "phi-2", "mpt", "olmo", "jais"}
_DIGITS_APART = {"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"}
# These take a word whole if the vocabulary has it, and begin a text with a token unless the file says otherwise.
_LIKE_LLAMA3 = {"llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "tekken", "pixtral"}
_SPACE = "\u2581"


def read_tokenizer(file: Path, metadata: Metadata) -> Any:
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    is_bytes, split = own["model"] == "gpt2", own.get("pre")
    if split not in {*_converters_splits(), *_LIKE_GPT2, *_DIGITS_APART} and is_bytes:
        raise StartupError(f"Tiffin does not know how its tokenizer splits a text (tokenizer.ggml.pre={quoted(split)})")
    converted = AutoTokenizer.from_pretrained(file.parent, gguf_file=file.name)
    core = converted.backend_tokenizer
    if not is_bytes:
        _mark_spaces(core, own.get("add_space_prefix", True))
    elif split in _DIGITS_APART:
        core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    elif split in _LIKE_LLAMA3:
        core.model.ignore_merges = True
    if own.get("add_bos_token", not is_bytes or split in _LIKE_LLAMA3):
        core.post_processor = processors.TemplateProcessing(
            [converted.bos_token, "$A"], special_tokens=[(converted.bos_token, converted.bos_token_id)]
        )
    tokens = {name: getattr(converted, name) for name in ("bos_token", "eos_token", "unk_token", "pad_token")}
    default, for_tools = metadata.get("tokenizer.chat_template"), metadata.get("tokenizer.chat_template.tool_use")
    templates = {"default": default, "tool_use": for_tools} if default and for_tools else default
    # A family's own class would replace these steps when it is loaded again.
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=templates, **tokens)


def _converters_splits() -> dict[str, str]:
    try:
        from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
    except ImportError:  # An older converter splits every vocabulary in one way, which gives wrong tokens.
        raise StartupError("this transformers is too old to read its tokenizer; upgrade it") from None
    return GGUF_PRE_TOKENIZER_SPLITS


def _mark_spaces(core: Any, adds_space: bool) -> None:
    """Follows SentencePiece, which adds its space even before another."""
    core.pre_tokenizer = None
    core.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * adds_space, normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * adds_space])
