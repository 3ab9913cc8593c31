"""Trained language models give transformers' text."""

import pytest

from tests.helpers.completions import choices, completion, user
from tests.helpers.language import Reference
from tests.support import SMOL, Loaded

TOPICS = [
    "tea", "rain", "owls", "Rome", "chess", "bread", "tides", "jazz", "maps", "salt", "wool", "Mars", "ferns", "glass",
    "rivers", "clocks", "bees",
]  # fmt: skip


def test_a_real_model_alone_among_sixteen_after_preemption_and_on_a_prefix_hit(smol_reference):
    chats = [user(f"Tell me about {topic}." + " Be brief." * (at % 5)) for at, topic in enumerate(TOPICS)]
    wanted = {at: smol_reference.text(chats[at], 24) for at in (0, 8, 16)}
    model = Loaded(SMOL, tiffin_kv_cache_mb=36)
    (alone,) = choices(model, [completion(chats[0], 24, details=True)])
    assert (alone.text, alone.cached_tokens) == (wanted[0], 0)

    together = choices(model, [completion(chat, 24, details=True) for chat in chats])
    assert {at: together[at].text for at in wanted} == wanted
    assert together[0].cached_tokens == 32 and together[0].tokens == alone.tokens  # They agree to the last bit.
    assert max(each.items for each in model.passes) > 8 and model.handler.engine.report().preemptions
    assert [each.text for each in choices(model, [completion(chat, 24) for chat in chats[::-1]])] == [
        each.text for each in together[::-1]
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
def test_a_long_prompt_and_a_long_answer(name):
    model, reference = Loaded(name), Reference(name)
    prompt = " ".join(f"{at}. A note on {TOPICS[at % 17]}." for at in range(90))
    (choice,) = choices(model, [completion(prompt, 150, do_sample=False)])
    assert choice.ids == reference.tokens(prompt, 150)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen/Qwen2.5-0.5B-Instruct", "TinyLlama/TinyLlama-1.1B-Chat-v1.0"])
def test_the_models_that_users_start_with(name):
    try:
        reference = Reference(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded here")
    chat = user("Name three rivers.")
    assert choices(Loaded(name), [completion(chat, 24, do_sample=False)])[0].ids == reference.tokens(chat, 24)
