"""Copies a model from Google Cloud Storage."""

import hashlib
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tiffin.errors import StartupError, one_line, quoted
from tiffin.system.folders import BUILT, build_once

logger = logging.getLogger(__name__)

_PARALLEL_FILES = 8


def copied_from_storage(uri: str, cache_dir: Path) -> Path:
    """Returns a local copy of what is under gs://bucket/prefix now. A new copy is made only when the files change."""
    address = re.fullmatch(r"gs://([^/]+)/?(.*?)/*", uri)
    if not address:
        raise StartupError(f"AIP_STORAGE_URI={quoted(uri, 200)} is not of the form gs://bucket/folder")
    try:
        from google.cloud import storage
    except ImportError:
        raise StartupError("AIP_STORAGE_URI needs Google's client: install the extra `google`") from None
    prefix = address[2] and f"{address[2]}/"  # Without the slash, "model" would match "model-old" too.
    try:
        listed = storage.Client().list_blobs(address[1], prefix=prefix)
        files = {blob.name.removeprefix(prefix): blob for blob in listed if not blob.name.endswith("/")}
        if not files:
            raise StartupError(f"AIP_STORAGE_URI={uri} holds no files")
        state = [(name, blob.generation, blob.crc32c) for name, blob in sorted(files.items())]
        folder = cache_dir / "storage" / hashlib.sha256(repr((uri, state, BUILT)).encode()).hexdigest()[:32]
        build_once(folder, lambda: _copy(uri, files, folder))
    except StartupError:
        raise
    except Exception as error:  # The client's HTTP, authentication and API errors share no base class.
        raise StartupError(f"cannot copy AIP_STORAGE_URI={uri}: {one_line(error, 300)}") from None
    return folder


def _copy(uri: str, files: dict[str, Any], folder: Path) -> None:
    def download(name: str) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        files[name].download_to_filename(str(folder / name))

    for name in files:
        if name.startswith("/") or ".." in name.split("/"):
            raise StartupError(f"AIP_STORAGE_URI holds {quoted(name)}, which would lie outside the model's folder")
    logger.info("Copying %s to %s", uri, folder)
    with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
        list(pool.map(download, files.keys() - {BUILT}))
