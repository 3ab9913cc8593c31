"""This builds tiny encoders whose sizes suit our own kernels."""

import torch
import transformers

from tests.helpers import tiny_models
from tests.support import TEXTS

INPUTS = [*TEXTS[:3], "a [PAD] b", "x y z " * 60]  # The last is longer than MPNet's table of distances.


def saved(folder, class_name, **changes):
    tokenizer = tiny_models.tokenizer()
    if not class_name.startswith(("Bert", "Electra")):
        tokenizer = tiny_models.tokenizer(types=False)
    sizes = {"hidden_size": 48, "num_attention_heads": 3, "embedding_size": 48, "max_position_embeddings": 200}
    tiny_models.save(folder, class_name, tokenizer, **sizes | changes)
    model = getattr(transformers, class_name).from_pretrained(folder)
    for parameter in model.parameters():  # Ones and zeros would hide a mistake in reading them.
        parameter.data += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
    model.save_pretrained(folder)
    return str(folder)
