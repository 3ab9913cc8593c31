"""Stop strings are found in streamed text."""

from hypothesis import given
from hypothesis import strategies as st

from tiffin.engines.generation.text import StopMatcher


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_a_stop_is_found_however_the_text_is_cut(pieces, stops):
    whole, matcher, clear, found = "".join(pieces), StopMatcher(stops), "", None
    for piece in pieces:
        text, found = matcher.feed(piece)
        clear += text
        if found:
            break
    ends = [end for end in range(len(whole) + 1) if whole[:end].endswith(tuple(stops))]
    assert clear + (found or matcher.held) == whole[: ends[0] if ends else None]
    assert bool(found) == bool(ends)
