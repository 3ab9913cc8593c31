"""Media types, character sets and the raw body."""

import codecs
from typing import NamedTuple

from starlette.requests import Request as HttpRequest

from tiffin.errors import BadInput, TooLarge, UnreadableType, UnwritableType, quoted

MAX_BODY_BYTES = 64 << 20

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


def require_json_accepted(header: str) -> None:
    offers = {offer.name: offer.parameters.get("q", "1") for offer in map(media_type, header.split(","))}
    # The most specific range decides.
    weight = next((offers[name] for name in ("application/json", "application/*", "*/*") if name in offers), "0")
    if header.strip() and not weight.strip("0."):
        raise UnwritableType(f"this model answers in application/json, which Accept {quoted(header)} rules out")


async def read_body(http: HttpRequest) -> bytes:
    if (encoding := http.headers.get("content-encoding", "identity")).lower() != "identity":
        raise UnreadableType(f"Content-Encoding {quoted(encoding)} is not supported; send the body uncompressed")
    too_large = TooLarge(f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
    if int(http.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


def decode_text(body: bytes, charset: str | None) -> str:
    charset = next((name for mark, name in _BYTE_ORDER_MARKS if body.startswith(mark)), charset or "utf-8")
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
