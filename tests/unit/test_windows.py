"""A long text is cut into overlapping windows."""

from hypothesis import given
from hypothesis import strategies as st
from tiffin.handlers import _windows


@given(st.integers(0, 60), st.integers(1, 12), st.integers(0, 11))
def test_windows_cover_every_token_with_the_overlap_asked_for(count, room, overlap):
    overlap = min(overlap, room - 1)
    cuts = list(_windows.windows(range(count), room, overlap))
    assert [cut.first for cut in cuts] == list(range(0, max(count - overlap, min(count, 1)), room - overlap))
    assert all(cut.tokens == list(range(count))[cut.first : cut.first + room] for cut in cuts)
