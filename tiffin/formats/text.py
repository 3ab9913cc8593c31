"""Decodes bytes into text, and splits text into lines. An encoding is never guessed."""

import codecs
import io
from collections.abc import Iterable, Iterator
from functools import lru_cache

import webencodings

from tiffin.errors import BadInput, TooLarge, UnreadableType, quoted
from tiffin.messages import MAX_BODY_BYTES

PIECE = 1 << 16

# These codecs of Python's are not character sets, and some take quadratic time.
_NOT_CHARSETS = {"idna", "punycode", "raw-unicode-escape", "undefined", "unicode-escape", "utf-7"}
_CHARSET_HINT = ", or name its encoding in Content-Type, as in charset=windows-1252"


def decode_text(data: bytes, charset: str | None, what: str = "the body", hint: str = _CHARSET_HINT) -> str:
    return "".join(decode_pieces([data], charset, what, hint))


def decode_pieces(pieces: Iterable[bytes], charset: str | None, what: str, hint: str) -> Iterator[str]:
    """Decodes pieces of bytes. A byte order mark outranks the charset, as in the WHATWG's standard."""
    encoding, line = _encoding(charset or "utf-8"), 1
    try:
        for at, text in enumerate(webencodings.iter_decode(pieces, encoding, "strict")[0]):
            if not at and "\0" in text:  # Far into a file, a stray one is only a character.
                raise BadInput(f"{what} holds NUL characters, so it is not text as we read it; save it as UTF-8{hint}")
            yield text
            line += text.count("\n")
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        name = encoding.name if error.encoding == "charmap" else error.encoding
        raise BadInput(f"{what} is not {name} text (line {line}); save it as UTF-8{hint}") from None
    except UnicodeError:
        raise BadInput(f"{what} is not {encoding.name} text; save it as UTF-8{hint}") from None


@lru_cache(64)
def _encoding(charset: str) -> webencodings.Encoding:
    """Looks up a charset by Python's names, of which there are more than the WHATWG's."""
    try:
        codec = codecs.lookup(charset)
        if codec.name in _NOT_CHARSETS:
            raise LookupError
        "a".encode(charset)  # This refuses codecs such as base64.
    except (LookupError, ValueError):
        raise UnreadableType(f"the charset {quoted(charset)} is not supported; use UTF-8") from None
    # Python's incremental UTF-16 decoder would insist on a byte order mark.
    return webencodings.Encoding(codec.name, codecs.lookup("utf-16-le") if codec.name == "utf-16" else codec)


def lines_of(text: str | Iterable[str]) -> Iterator[str]:
    """Yields the lines with their ends. Too long a line is shortened, but not enough to pass `require_whole`."""
    pieces = (text[at : at + PIECE] for at in range(0, len(text), PIECE)) if isinstance(text, str) else text
    for line in _joined(pieces):
        yield line.removeprefix("\ufeff")  # Files that were joined keep their byte order marks.


def _joined(pieces: Iterable[str]) -> Iterator[str]:
    begun: list[str] = []
    size, held = 0, ""
    for piece in pieces:
        piece = held + piece
        held = "\r" * piece.endswith("\r")  # Its line feed may begin the next piece.
        # Unlike splitlines(), this does not break at characters that may stand inside a text.
        for part in io.StringIO(piece.removesuffix(held), newline=""):
            if part[-1] in "\r\n":
                if begun:
                    part, begun, size = "".join([*begun, part]), [], 0
                yield part
            elif size <= MAX_BODY_BYTES:
                begun.append(part)
                size += len(part)
    if begun or held:
        part, begun = "".join([*begun, held]), []
        yield part


def numbered_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yields the lines that are not blank, each with its number and without its end."""
    return ((number, line.rstrip("\r\n")) for number, line in enumerate(lines, 1) if line and not line.isspace())


def require_whole(line: str, place: str) -> str:
    if len(line) >= MAX_BODY_BYTES:
        raise TooLarge(f"{place} is longer than {MAX_BODY_BYTES >> 20} MiB")
    return line
