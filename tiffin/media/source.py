"""Gets a file's bytes from a body, from base64 or from what the front has fetched. It opens no path or URL."""

import binascii
import re
from typing import Any

from tiffin.errors import BadInput
from tiffin.messages import Blob, FetchedUrl

_DATA_URI = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_TO_STANDARD = bytes.maketrans(b"-_", b"+/")  # This translates base64's URL-safe alphabet.


def is_data_uri(text: str) -> bool:
    return bool(_DATA_URI.match(text))


def file_bytes(value: Any, where: str) -> bytes:
    if isinstance(value, Blob | FetchedUrl | bytes):
        return value if isinstance(value, bytes) else value.data
    if not isinstance(value, str):
        raise BadInput(f"{where} must be a file: send its bytes as the body, or a base64 string")
    prefix = _DATA_URI.match(value)
    try:
        text = value[prefix.end() if prefix else 0 :].encode("ascii").translate(_TO_STANDARD, b" \t\r\n").rstrip(b"=")
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except ValueError:
        raise BadInput(
            f"{where} is not base64. Paths and URLs are never opened, unless TIFFIN_MEDIA_HOSTS lists the host: "
            "send the file itself"
        ) from None
