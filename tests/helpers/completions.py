"""These make requests for a language model in this process."""

import random

from tiffin.messages import Request, TokenIds


def user(text):
    return [{"role": "user", "content": text}]


def completion(prompt, count, **parameters):
    """Returns a request whose result is a list of Choices."""
    inputs = TokenIds(prompt) if isinstance(prompt, list) and isinstance(prompt[0], int) else prompt
    return Request(inputs, {"max_new_tokens": count, **parameters}, detailed=True)


def choices(model, requests):
    replies = model.replies(requests)
    assert [reply.error for reply in replies] == [None] * len(replies)
    return [reply.result[0] for reply in replies]


def prompts(*lengths):
    rng = random.Random(0)
    return [[rng.randrange(20, 280) for _ in range(length)] for length in lengths]
