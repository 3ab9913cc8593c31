"""Models with real shapes and random weights, so that nothing is downloaded."""

import functools
import itertools
import string
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
_TINY = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
_TINY |= {"num_key_value_heads": 1, "head_dim": 16, "vocab_size": 200, "max_position_embeddings": 128}


@dataclass(frozen=True)
class Shape:
    name: str
    class_name: str
    config: dict[str, Any]

    def but(self, name: str, class_name: str | None = None, **changes: Any) -> "Shape":
        return Shape(name, class_name or self.class_name, self.config | changes)


def sizes(hidden: int, inner: int, layers: int, heads: int, vocabulary: int, positions: int) -> dict[str, Any]:
    own = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    return own | {"num_attention_heads": heads, "vocab_size": vocabulary, "max_position_embeddings": positions}


_GROUPED = {"num_key_value_heads": 8, "head_dim": 128}
LLAMA = Shape("Llama-3.1-8B", "LlamaForCausalLM", sizes(4096, 14336, 32, 32, 128256, 131072) | _GROUPED)
QWEN = Shape(
    "Qwen3-0.6B",
    "Qwen3ForCausalLM",
    sizes(1024, 3072, 28, 16, 151936, 40960) | _GROUPED | {"tie_word_embeddings": True},
)
BERT = Shape("BERT-base", "BertModel", sizes(768, 3072, 12, 12, 30522, 512))


@dataclass(frozen=True)
class ModelFactory:
    folder: Path
    device: str
    tiny: bool

    def config(self, shape: Shape) -> dict[str, Any]:
        config = dict(shape.config)
        if self.tiny:
            config |= {name: size for name, size in _TINY.items() if name in config} | {"initializer_range": 0.2}
            config |= {name: 12 for name in ("sliding_window", "local_attention") if name in config}
            config |= {"num_hidden_layers": 2} if "full_attention_interval" in config else {}
        return config | {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}

    def build(self, shape: Shape, dtype: torch.dtype) -> tuple[Any, Path]:
        """Returns the model on the device, and the folder in which it is saved."""
        config = self.config(shape)
        model_class, folder = getattr(transformers, shape.class_name), self.folder / shape.name
        torch.manual_seed(0)
        with torch.device(self.device):
            model = model_class._from_config(model_class.config_class(**config), dtype=dtype).eval()
        model.save_pretrained(folder)
        word_tokenizer(config["vocab_size"], framed=shape.class_name.endswith("Model")).save_pretrained(folder)
        return model, folder


def texts(model: Any, lengths: Any, seed: int = 0) -> Iterator[str]:
    """Yields random texts in which each word is one token. None shares a prefix with another."""
    words, rng = np.array(_words(model.config.vocab_size)[len(_SPECIAL) :]), np.random.default_rng(seed)
    return (" ".join(words[rng.integers(len(words), size=length)].tolist()) for length in lengths)


@functools.cache
def _words(count: int) -> list[str]:
    spelt = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
    return [*_SPECIAL, *itertools.islice(spelt, count - len(_SPECIAL))]


def word_tokenizer(size: int, framed: bool, **special: str) -> Any:
    """Builds a tokenizer with BERT's steps, so that tokenizing costs what it really does."""
    core = tokenizers.Tokenizer(tokenizers.models.WordPiece({word: at for at, word in enumerate(_words(size))}))
    core.normalizer = tokenizers.normalizers.BertNormalizer()
    core.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    if framed:
        core.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="[PAD]", model_input_names=names, extra_special_tokens=special
    )
