"""Tokens become the text that their tokenizer gives."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers.language import byte_tokenizer, llama_tokenizer
from tiffin.engines.generation.sequence_state import Options, Prompt, SequenceState
from tiffin.engines.generation.text import Detokenizer
from tiffin.engines.generation.vocabulary import Vocabulary

TEXT = st.text("ab \né東🙂", max_size=12)


@pytest.mark.parametrize("make", [byte_tokenizer, llama_tokenizer])
@given(prompt=TEXT, text=TEXT, special_at=st.integers(0, 20))
def test_pieces_join_to_the_text(make, prompt, text, special_at):
    tokenizer = make()
    before, ids = (tokenizer.encode(each, add_special_tokens=False) for each in ("b" + prompt, text))
    ids.insert(special_at, tokenizer.eos_token_id)
    detokenizer = Detokenizer(tokenizer.backend_tokenizer.decode, before, {tokenizer.eos_token_id})
    assert "".join(map(detokenizer.push, ids)) == text
    assert detokenizer.flush() == ""


@given(st.lists(st.integers(20, 280), min_size=1, max_size=20))
def test_broken_characters_come_out_as_the_tokenizer_writes_them(ids):
    decode = byte_tokenizer().backend_tokenizer.decode
    detokenizer = Detokenizer(decode, [], ())
    assert "".join(map(detokenizer.push, ids)) + detokenizer.flush() == decode(ids)


def generated(text, least=0, **options):
    tokenizer = byte_tokenizer()
    ids = tokenizer.encode(text)
    state = SequenceState(Prompt([20], len(ids), least), Options(**options), Vocabulary(tokenizer, len(tokenizer)))
    whole = state.push(ids[0])
    while not whole.finish:
        whole.extend(state.push(ids[state.generated]))
    return whole.text, whole.finish


def test_stop_strings():
    assert generated("1, 2, 3, 4", stop=(", 3",)) == ("1, 2", "stop")
    assert generated("1, 2, 3, 4", stop=(", 3",), include_stop=True) == ("1, 2, 3", "stop")
    assert generated("1, 2, ", stop=(", 3",)) == ("1, 2, ", "length")
    assert generated("1,2,3,4", least=2, stop=(",",)) == ("1,2", "stop")
