"""Finds a place for compiled kernels."""

import logging
import os
import tempfile
from pathlib import Path

logger = logging.getLogger(__name__)


def machine_code_folder(folder: Path) -> Path:
    """Returns the folder or, if that cannot be written, a temporary one."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        writable = os.access(folder, os.W_OK)
    except OSError:
        writable = False
    if not writable:
        logger.warning("Cannot keep the compiled kernels in %s; set TIFFIN_CACHE_DIR to start faster", folder)
        return Path(tempfile.mkdtemp(prefix="tiffin-"))
    if not any(folder.iterdir()):
        logger.info("Compiling the kernels for this machine; later starts will reuse them")
    return folder
