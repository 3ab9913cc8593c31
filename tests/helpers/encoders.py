"""This builds tiny encoders whose sizes suit our own kernels."""

from copy import deepcopy

import pytest
import torch
import transformers

from tests.helpers import tiny_models
from tests.helpers.families import ENCODER_OPTIONS
from tests.support import TEXTS

INPUTS = [*TEXTS[:3], "a [PAD] b", "x y z " * 60]  # The last is longer than MPNet's table of distances.


def saved(folder, class_name, **changes):
    is_new = not hasattr(transformers, class_name) or class_name.startswith("Gemma3") or "is_causal" in changes
    if is_new and transformers.__version__.startswith("4."):
        pytest.skip("this model, or one of its options, came with transformers 5")
    tokenizer = tiny_models.tokenizer(types=class_name.startswith(("Bert", "Electra", "Nomic")))
    tokenizer.mask_token = "[UNK]"
    sizes = {"hidden_size": 48, "num_attention_heads": 3, "embedding_size": 48, "max_position_embeddings": 200}
    own = next((options for family, options in ENCODER_OPTIONS.items() if class_name.startswith(family)), {})
    tiny_models.save(folder, class_name, tokenizer, **sizes | deepcopy(own) | changes)
    model = getattr(transformers, class_name).from_pretrained(folder)
    for parameter in model.parameters():  # Ones and zeros would hide a mistake in reading them.
        parameter.data += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
    model.save_pretrained(folder)
    return str(folder)
