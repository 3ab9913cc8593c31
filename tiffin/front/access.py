"""What the routes tell the access log about a request."""

import re
from contextvars import ContextVar
from dataclasses import dataclass

# A message shows a caller's text as Python's repr does.
_QUOTED = re.compile(r"""(?<!\w)(?:'(?:[^'\\]|\\.?)*(?:'|$)|"(?=[^"]*')(?:[^"\\]|\\.?)*(?:"|$))""")
_NAMES_A_THING = re.compile(r"\b(field|parameter|model|task|prompt) $")
_NAME = re.compile(r"'[\w./:@-]*'")
_PLACES = re.compile(r"(?:[a-z_]+[ \[]\d+\]?: )*")  # One is "instances[3]: ".
_MAX_CHARACTERS = 300


@dataclass(slots=True)
class AccessNote:
    route: str = ""  # This is the path without a model's prefix.
    is_work: bool = False  # The route gives a model work.
    model: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    reason: str = ""


note: ContextVar[AccessNote | None] = ContextVar("access_note", default=None)


def own_note() -> AccessNote:
    """Returns the request's note. A batch job's row has no access line, so nobody reads its note."""
    return note.get() or AccessNote()


def without_inputs(reason: str) -> str:
    """Leaves out what may be a caller's text: quoted values, and what a library or custom code says after a colon."""

    def masked(found: re.Match[str]) -> str:
        is_name = _NAME.fullmatch(found[0]) and _NAMES_A_THING.search(found.string, 0, found.start())
        return found[0] if is_name else "'...'"

    text = _QUOTED.sub(masked, reason[:_MAX_CHARACTERS])
    places = found[0] if (found := _PLACES.match(text)) else ""
    return places + text.removeprefix(places).partition(": ")[0]
