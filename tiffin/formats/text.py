"""From bytes to text. An encoding is never guessed."""

import codecs

from tiffin.errors import BadInput, UnreadableType, quoted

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
