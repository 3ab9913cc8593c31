"""Parses the Content-Type header, and picks the answer's type from the Accept header."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tiffin.errors import UnwritableType, quoted
from tiffin.messages import ANY_TYPE, JSON

FORM_TYPE = "multipart/form-data"


class MediaType(NamedTuple):
    name: str
    parameters: Mapping[str, str]


@functools.lru_cache(64)
def media_type(header: str) -> MediaType:
    name, *rest = header.lower().split(";")
    pairs = (part.partition("=") for part in rest)
    return MediaType(name.strip(), {key.strip(): value.strip().strip("\"'") for key, _, value in pairs})


def answer_type(header: str, offered: Sequence[str], default: str = "") -> str:
    """Returns the offered type that Accept prefers. A tie goes to `default`, and then to the first type offered."""
    # This is a shortcut for nearly all requests.
    if header in ("", ANY_TYPE) and not default and ANY_TYPE not in offered:
        return offered[0]
    ranges = [media_type(part) for part in header.split(",") if part.strip()] or [MediaType(ANY_TYPE, {})]
    preferences: dict[str, tuple[float, int]] = {}
    for position, (name, parameters) in enumerate(ranges):
        # A type that is named beats one that only a wildcard matches.
        preferences.setdefault(name, (_weight(parameters.get("q", "1")), -position - name.count("*") * len(ranges)))
    default = media_type(default).name
    if ANY_TYPE in offered:
        offered = [name for name in (default, JSON, *preferences) if name and "*" not in name]

    def preference(name: str) -> tuple[float, int, bool]:
        narrowest = (
            preferences[each] for each in (name, name.partition("/")[0] + "/*", ANY_TYPE) if each in preferences
        )
        return (*next(narrowest, (0.0, 0)), name == default)

    best = max(offered, key=preference)
    if not preference(best)[0]:
        raise UnwritableType(f"this model answers in {', '.join(offered)}, which Accept {quoted(header)} rules out")
    return best


def _weight(text: str) -> float:
    try:
        return max(0.0, float(text))
    except ValueError:
        return 1.0
