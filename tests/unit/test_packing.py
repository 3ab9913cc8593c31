"""Messages cross between the two services unchanged."""

import os
import pickle
from collections import OrderedDict
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiffin import errors
from tiffin.formats.packing import pack, pack_in_pieces, unpack
from tiffin.front.responses.results import to_json
from tiffin.messages import Blob, Choice, FetchedUrl, Part, Reply, Request, Token, TokenIds

leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.binary()
leaves |= st.builds(Blob, st.binary(), st.text()) | st.builds(TokenIds, st.lists(st.integers()))
values = st.recursive(
    leaves, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(st.text() | st.integers(), x), max_leaves=8
)


@given(values)
def test_a_request_comes_back_as_it_went(value):
    request = Request(value, {"a": value}, heavy=True)
    assert repr(unpack(pack(request))) == repr(request)


def test_results_make_the_same_json():
    array = np.arange(6, dtype=np.float32).reshape(2, 3) / 3
    result = [array, array[:0], array[0, 1], np.float64(0.1), np.int8(3), np.bool_(True), OrderedDict(a=array > 1)]
    assert to_json(unpack(pack(Reply(result))).result) == to_json(result)
    token = Token(1, "a", b"a", False, -1.5, (Token(2, "b", b"b", True, None),))
    choice = Choice(0, 3, 2**64 + 1, tokens=[token], parts=[Part("call", "{}", "name", "id")])
    assert repr(unpack(pack(choice))) == repr(choice)


def test_errors_and_fetched_files_keep_their_kinds():
    url = FetchedUrl("http://files/a.png")
    url.data = b"png"
    busy, large, got = unpack(pack([errors.Unloadable("later", 4), errors.TooLarge("big"), url]))
    assert (type(busy), str(busy), busy.retry_after, type(large)) == (errors.Unloadable, "later", 4, errors.TooLarge)
    assert (type(got), got, got.data) == (FetchedUrl, url, b"png")


def test_large_bytes_are_handed_on_without_a_copy():
    pieces = list(pack_in_pieces({"requests": [(7, 1, payload := os.urandom(70_000))], "model": "a"}))
    assert any(piece is payload for piece in pieces)
    assert unpack(b"".join(pieces)) == {"requests": [[7, 1, payload]], "model": "a"}


@given(st.integers(0, 200), st.binary(min_size=1, max_size=3))
def test_a_damaged_message_raises_only_value_error(at, change):
    whole = pack(Reply([np.ones(2, np.float32), np.float32(1), 2**70, Blob(b"x")], errors.Unavailable("no")))
    with suppress(ValueError):
        unpack(whole[: at % len(whole)] + change + whole[at % len(whole) + len(change) :])
    with pytest.raises(ValueError):
        unpack(pickle.dumps(whole))
