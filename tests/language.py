"""transformers' own answers for language models, and ways to ask ours."""

import functools

import torch
import transformers

from tests import tiny_models
from tests.support import SMOL
from tiffin.messages import Request, TokenIds


class Reference:
    def __init__(self, name):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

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


def user(text):
    return [{"role": "user", "content": text}]


def completion(prompt, count, **parameters):
    """A request whose result is its Choices."""
    inputs = TokenIds(prompt) if isinstance(prompt, list) and isinstance(prompt[0], int) else prompt
    return Request(inputs, {"max_new_tokens": count, **parameters}, detailed=True)


def choices(model, requests):
    replies = model.replies(requests)
    assert [reply.error for reply in replies] == [None] * len(replies)
    return [reply.result[0] for reply in replies]


@functools.cache
def byte_tokenizer():
    """Any text, in few tokens more than its bytes."""
    words = ["the quick brown fox jumps over the lazy dog"]
    return transformers.AutoTokenizer.from_pretrained(SMOL).train_new_from_iterator([words], 301)


def tiny_language_model(folder, class_name, dtype=torch.float32, tokenizer=None, **changes):
    tokenizer = tokenizer or byte_tokenizer()
    sizes = {"hidden_size": 64, "intermediate_size": 72, "num_key_value_heads": 2, "head_dim": 16}
    ends = {"bos_token_id": 1, "eos_token_id": tokenizer.eos_token_id}
    config = {name: value for name, value in {**sizes, **ends, **changes}.items() if value != "unset"}
    tiny_models.save(folder, class_name, tokenizer, **config)
    # Norms start as ones and biases as zeros, which would hide a mistake in reading them.
    model = getattr(transformers, class_name).from_pretrained(folder)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    return folder
