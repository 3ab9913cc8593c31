"""These build tiny language models, and give transformers' own answers for them."""

import functools
import uuid

import tokenizers
import torch
import transformers
import transformers as t
from tokenizers import decoders

from tests.helpers import tiny_models
from tests.support import SMOL


class Reference:
    def __init__(self, name):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        if getattr(self.model.config, "attn_logit_softcapping", None):
            self.model.set_attn_implementation("eager")  # The others leave a soft cap out.

    def ids(self, prompt):
        if isinstance(prompt, str):
            return self.tokenizer(prompt)["input_ids"]
        if isinstance(prompt[0], dict):
            return self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True)["input_ids"]
        return prompt

    def tokens(self, prompt, count, **options):
        ids = torch.tensor([self.ids(prompt)])
        options = {"do_sample": False, "max_new_tokens": count, "attention_mask": torch.ones_like(ids), **options}
        return self.model.generate(ids, **options)[0, ids.shape[1] :].tolist()

    def text(self, prompt, count, **options):
        return self.tokenizer.decode(self.tokens(prompt, count, **options), skip_special_tokens=True)

    @torch.no_grad()
    def logprobs(self, ids):
        return self.model(torch.tensor([ids])).logits[0].log_softmax(-1)


@functools.cache
def byte_tokenizer():
    """Returns a tokenizer that can encode any text with 301 tokens."""
    words = ["the quick brown fox jumps over the lazy dog"]
    return transformers.AutoTokenizer.from_pretrained(SMOL).train_new_from_iterator([words], 301)


def tiny_language_model(folder, class_name, dtype=torch.float32, tokenizer=None, **changes):
    tokenizer = tokenizer or byte_tokenizer()
    sizes = {"hidden_size": 64, "intermediate_size": 72, "num_key_value_heads": 2, "head_dim": 16}
    ends = {"bos_token_id": 1, "eos_token_id": tokenizer.eos_token_id}
    config = {name: value for name, value in {**sizes, **ends, **changes}.items() if value != "unset"}
    # Otherwise a start would skip the check, and torch, if an earlier test or run had loaded the same model.
    config["unlike_any_other"] = uuid.uuid4().hex
    tiny_models.save(folder, class_name, tokenizer, **config)
    add_noise(getattr(transformers, class_name).from_pretrained(folder)).to(dtype).save_pretrained(folder)
    return folder


def add_noise(model):
    """Norms start as ones, biases as zeros and recurrent states fade at once, which would hide mistakes in each."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter) - 6 * name.endswith("A_log")
    return model


@functools.cache
def llama_tokenizer():
    """Like Llama 2's, it marks spaces, falls back to bytes, and drops a space at the very start."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    core = tokenizers.Tokenizer(model)
    core.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return t.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>")
