"""A chat template as plain text with marks in it, so that serving needs neither transformers nor Jinja."""

import re
from typing import NamedTuple

# These characters are for private use, so no template has them.
PROMPT, FIRST_TEXT, SECOND_TEXT = "\ue000", "\ue001", "\ue002"
_MARK = re.compile(f"[{PROMPT}{FIRST_TEXT}{SECOND_TEXT}]")


class Filled(NamedTuple):
    opening: str  # This is all that comes before the last text.
    text: str
    ending: str


def template_key(role: str | None, prompt: str) -> str:
    """Names one rendering, because a template may branch on the role, and on whether there is a prompt."""
    return f"{role or ''}{'+prompt' * bool(prompt)}"


def fill(template: str, prompt: str, texts: list[str]) -> Filled:
    """Fills the marks. For a template of pairs, a lone text is the second of a pair whose first is empty."""
    marks = [FIRST_TEXT, SECOND_TEXT] if SECOND_TEXT in template else [FIRST_TEXT]
    values = {PROMPT: prompt, FIRST_TEXT: "", **dict(zip(marks[-len(texts) :], texts, strict=True))}
    last = max(map(template.rindex, marks))
    parts = (template[:last], template[last], template[last + 1 :])
    return Filled(*(_MARK.sub(lambda mark: values[mark[0]], part) for part in parts))
