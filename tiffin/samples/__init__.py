"""Sample inputs for the playground, the API reference and `tiffin bench`."""

import base64
import mimetypes
from pathlib import Path
from typing import Any, NamedTuple


class SampleFile(NamedTuple):
    path: Path
    media_type: str


FILES = {
    "image": SampleFile(Path(__file__).with_name("clock.png"), "image/png"),
    "audio": SampleFile(Path(__file__).with_name("welcome.mp3"), "audio/mpeg"),  # The voice is espeak-ng's.
}


def medium(example: dict[str, Any]) -> str:
    """Returns `image`, `audio` or `video` if an example stands for a file, as "@photo.jpg" does, or else ""."""
    inputs = example["inputs"]
    if not isinstance(inputs, str) or not inputs.startswith("@"):
        return ""
    return (mimetypes.guess_type(inputs)[0] or "application/").partition("/")[0]


def sendable(example: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the example with a sample in place of its file, or None if there is no sample of that kind."""
    if not (kind := medium(example)):
        return example
    return {**example, "inputs": base64.b64encode(FILES[kind].path.read_bytes()).decode()} if kind in FILES else None
