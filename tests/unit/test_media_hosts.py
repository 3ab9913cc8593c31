"""TIFFIN_MEDIA_HOSTS allows only the hosts that it names."""

import pytest
from yarl import URL

from tiffin.front import media_urls


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://a.example/x", True),
        ("http://A.EXAMPLE:80", True),
        ("https://x.y.b.example", True),
        ("https://a.example:8443", False),
        ("https://x.a.example", False),
        ("https://b.example", False),
        ("https://notb.example", False),
        ("https://a.example.c.example", False),
        ("https://user:word@a.example", False),
        ("ftp://a.example", False),
    ],
)
def test_which_hosts_a_list_names(url, allowed):
    assert media_urls._allowed(URL(url), ["a.example", "*.b.example"]) == allowed
