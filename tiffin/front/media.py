"""Media types, character sets and the raw body."""

import codecs
import io
from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple

from starlette.requests import Request as HttpRequest

from tiffin.errors import BadInput, TooLarge, UnreadableType, UnwritableType, quoted
from tiffin.messages import ANY_TYPE, JSON

MAX_BODY_BYTES = 64 << 20
MAX_MEDIA_BODY_BYTES = 256 << 20

# UTF-32's marks begin with UTF-16's, so they come first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Python's codecs that are not character sets. Some take quadratic time.
_NOT_CHARSETS = {"idna", "punycode", "raw-unicode-escape", "undefined", "unicode-escape", "utf-7"}


class MediaType(NamedTuple):
    name: str
    parameters: dict[str, str]


def media_type(header: str) -> MediaType:
    name, *rest = header.lower().split(";")
    pairs = (part.partition("=") for part in rest)
    return MediaType(name.strip(), {key.strip(): value.strip().strip("\"'") for key, _, value in pairs})


def answer_type(header: str, offered: Sequence[str], default: str = "") -> str:
    """The offered type that Accept likes best. Where it has no liking, `default` and then their order decide."""
    if header in ("", ANY_TYPE) and not default and ANY_TYPE not in offered:  # as nearly always
        return offered[0]
    ranges = [media_type(part) for part in header.split(",") if part.strip()] or [MediaType(ANY_TYPE, {})]
    wishes: dict[str, tuple[float, int]] = {}
    for position, (name, parameters) in enumerate(ranges):
        # A type that is named beats one that a wildcard lets in.
        wishes.setdefault(name, (_weight(parameters.get("q", "1")), -position - name.count("*") * len(ranges)))
    default = media_type(default).name
    if ANY_TYPE in offered:
        offered = [name for name in (default, JSON, *wishes) if name and "*" not in name]

    def wish(name: str) -> tuple[float, int, bool]:
        narrowest = (wishes[each] for each in (name, name.partition("/")[0] + "/*", ANY_TYPE) if each in wishes)
        return (*next(narrowest, (0.0, 0)), name == default)

    best = max(offered, key=wish)
    if not wish(best)[0]:
        raise UnwritableType(f"this model answers in {', '.join(offered)}, which Accept {quoted(header)} rules out")
    return best


def _weight(text: str) -> float:
    try:
        return max(0.0, float(text))
    except ValueError:
        return 1.0


async def body_chunks(http: HttpRequest, limit: int) -> AsyncGenerator[bytes, None]:
    if (encoding := http.headers.get("content-encoding", "identity")).lower() != "identity":
        raise UnreadableType(f"Content-Encoding {quoted(encoding)} is not supported; send the body uncompressed")
    too_large = TooLarge(f"the body is larger than {limit >> 20} MiB")
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    received = 0
    async for chunk in http.stream():
        received += len(chunk)
        if received > limit:
            raise too_large
        yield chunk


async def read_body(http: HttpRequest, limit: int = MAX_BODY_BYTES) -> bytes:
    body = io.BytesIO()  # gives up its bytes without a copy
    async for chunk in body_chunks(http, limit):
        body.write(chunk)
    return body.getvalue()


def marked_charset(start: bytes) -> str | None:
    return next((name for mark, name in _BYTE_ORDER_MARKS if start.startswith(mark)), None)


def decode_text(body: bytes, charset: str | None) -> str:
    charset = marked_charset(body) or charset or "utf-8"
    try:
        if codecs.lookup(charset).name in _NOT_CHARSETS:
            raise LookupError
        text = body.decode(charset)
    except UnicodeError as error:
        raise BadInput(
            f"the body is not {charset} text (byte {getattr(error, 'start', 0)}); save it as UTF-8, "
            "or name its encoding in Content-Type, as in charset=windows-1252"
        ) from None
    except (LookupError, ValueError):
        raise UnreadableType(f"the charset {quoted(charset)} is not supported; use UTF-8") from None
    if "\0" in text:
        raise BadInput("the body holds NUL characters: it is not text, or is UTF-16 with no byte order mark")
    return text
