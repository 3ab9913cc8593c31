"""The kinds of failure. The front gives each kind its HTTP status."""

from collections.abc import Iterable

from pydantic import ValidationError


class TiffinError(Exception):
    """A failure whose message is fit to show to a caller or an operator."""


class BadInput(TiffinError):
    """The caller has made a mistake."""


class TooLarge(BadInput):
    """The request is past a stated limit."""


class PastContext(BadInput):
    """A prompt does not fit in the model's context. Clients shorten the conversation when they are told so."""


class UnreadableType(BadInput):
    """The body comes in a format that we do not read."""


class UnwritableType(BadInput):
    """The caller accepts no format that we write."""


class NotFound(BadInput):
    """The caller named something that is not here."""


class Forbidden(BadInput):
    """The server does not offer this to such a caller."""


class Unavailable(TiffinError):
    """The same request may succeed later."""

    def __init__(self, message: str, retry_after: float = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Unloadable(Unavailable):
    """The model has never been loaded, and the last try failed."""


class TooLate(TiffinError):
    """The request's deadline has passed."""


class InternalError(TiffinError):
    """The fault is ours, and the log has the details."""


class StartupError(TiffinError):
    """A setting is wrong, or a model cannot be loaded. This ends the server."""


def quoted(text: object, limit: int = 40) -> str:
    """Shortens a caller's text and puts it on one line, so that an error can show it."""
    text = str(text)
    return repr(text if len(text) <= limit else text[:limit] + "...")


def one_line(error: BaseException, limit: int = 400) -> str:
    if isinstance(error, TiffinError):
        return " ".join(str(error).split())
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return text if len(text) <= limit else text[:limit] + "..."


def invalid_field(error: ValidationError, noun: str, allowed: Iterable[str]) -> BadInput:
    """Names the first wrong field without echoing its value."""
    first = error.errors()[0]
    name = quoted(first["loc"][0])
    if first["type"] == "extra_forbidden" and len(first["loc"]) == 1:
        return BadInput(f"unknown {noun} {name}; allowed: {', '.join(sorted(allowed))}")
    if first["type"] == "missing":
        return BadInput(f"the {noun} {name} is required")
    # A union reports one problem for each of its members.
    reasons = dict.fromkeys(each["msg"] for each in error.errors() if each["loc"][0] == first["loc"][0])
    return BadInput(f"bad {noun} {name}: {', or '.join(reasons)}")


def load_failure(model_name: str, error: Exception) -> str:
    reason = one_line(error)
    return reason if isinstance(error, StartupError) else f"{model_name} did not load: {reason}"
