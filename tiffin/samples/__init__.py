"""Inputs for whoever has brought none: in the playground, the API's document and `tiffin bench`."""

import base64
import mimetypes
from pathlib import Path
from typing import Any, NamedTuple


class SampleFile(NamedTuple):
    path: Path
    media_type: str


FILES = {
    "image": SampleFile(Path(__file__).with_name("clock.png"), "image/png"),
    "audio": SampleFile(Path(__file__).with_name("welcome.mp3"), "audio/mpeg"),  # spoken by espeak-ng
}


def medium(example: dict[str, Any]) -> str:
    """`image`, `audio` or `video` if a handler's example stands for a file, as "@photo.jpg" does. Otherwise empty."""
    inputs = example["inputs"]
    if not isinstance(inputs, str) or not inputs.startswith("@"):
        return ""
    return (mimetypes.guess_type(inputs)[0] or "application/").partition("/")[0]


def sendable(example: dict[str, Any]) -> dict[str, Any] | None:
    """The example with a sample in its file's place, if there is one of that kind."""
    if not (kind := medium(example)):
        return example
    return {**example, "inputs": base64.b64encode(FILES[kind].path.read_bytes()).decode()} if kind in FILES else None
