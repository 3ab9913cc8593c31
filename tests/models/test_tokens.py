"""We truncate texts and add special tokens as transformers' tokenizers do."""

from types import SimpleNamespace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.support import MINILM
from tiffin.engines.tokenization.layouts import fastest_split, read_layout
from tiffin.engines.tokenization.tokens import Tokenizer, TokenOptions
from tiffin.errors import BadInput
from tiffin.messages import TokenIds

words = st.lists(st.sampled_from(["a", "tiffin", "Größe", "[SEP]", "</s>", "東", "!", "\n", "x" * 90]), max_size=12)
texts = st.builds(lambda some, times: " ".join(some * times) + ".", words, st.sampled_from([1, 1, 3, 200]))


@pytest.fixture(scope="module", params=[MINILM, "FacebookAI/roberta-base", "distilbert/distilgpt2"])
def tokenizers(request):
    reference = AutoTokenizer.from_pretrained(request.param)
    layout = read_layout(SimpleNamespace(config=None), reference, 512)
    return Tokenizer(fastest_split(reference), layout, 512), reference


@given(
    first=texts,
    second=st.none() | texts,
    limit=st.integers(6, 60),
    strategy=st.sampled_from(["longest_first", "only_first", "only_second"]),
    side=st.sampled_from(["left", "right"]),
    specials=st.booleans(),
)
def test_ids_equal_the_references(tokenizers, first, second, limit, strategy, side, specials):
    ours, reference = tokenizers
    reference.truncation_side = side
    text = (first, second) if second else first
    options = TokenOptions(strategy, limit, side, add_special_tokens=specials)
    # The reference takes quadratic time to cut two long texts.
    assume(not second or min(len(first), len(second)) <= 6000)
    try:
        wanted = reference(first, second, truncation=strategy, max_length=limit, add_special_tokens=specials)
    except Exception as error:  # The tokenizers library raises no narrower class.
        assert "Truncation error" in str(error)
        with pytest.raises(BadInput):
            ours.encode(text, options)
        return
    tokens = ours.encode(text, options)
    assert tokens.ids == wanted["input_ids"]
    if "token_type_ids" in reference.model_input_names:
        assert tokens.types == wanted["token_type_ids"]
    assert tokens.truncated == (len(reference(first, second, add_special_tokens=specials)["input_ids"]) > limit)


@settings(max_examples=15)
@given(st.lists(texts, min_size=2, max_size=5), st.booleans())
def test_texts_that_are_split_in_parallel_get_the_references_ids(tokenizers, inputs, specials_as_text):
    ours, reference = tokenizers
    reference.truncation_side = "right"
    options = TokenOptions(max_length=40, truncation_side="right", split_special_tokens=specials_as_text, prompt="Q: ")
    wanted = reference(
        ["Q: " + each for each in inputs], truncation=True, max_length=40, split_special_tokens=specials_as_text
    )
    assert [each.ids for each in ours.encode_all(inputs, options)] == wanted["input_ids"]


def test_a_huge_text_is_read_only_as_far_as_needed(tokenizers):
    ours, reference = tokenizers
    read = []
    split = fastest_split(reference)
    counting = Tokenizer(lambda text, flag: read.append(len(text)) or split(text, flag), ours.layout, 512)
    tokens = counting.encode("great film " * 5_000_000, TokenOptions(truncation_side="right"))
    assert (len(tokens.ids), tokens.truncated) == (512, True)
    assert sum(read) < 20_000


@pytest.mark.parametrize("specials", [True, False])
def test_given_ids_are_framed_once(tokenizers, specials):
    ours, reference = tokenizers
    given = TokenIds(reference("Green tea", add_special_tokens=specials)["input_ids"])
    assert ours.encode(given, TokenOptions()).ids == reference("Green tea")["input_ids"]
