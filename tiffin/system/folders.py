"""Builds a cached folder once, however many workers want it at the same time."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

# Callers put this in their keys, so that no folder is removed that another release marks in another way.
BUILT = ".tiffin-built"


def is_built(folder: Path) -> bool:
    return os.path.isfile(folder / BUILT)


def build_once(folder: Path, build: Callable[[], None], is_sound: Callable[[Path], bool] = lambda _: True) -> None:
    """Calls `build` to fill the empty folder, unless an earlier call has finished and its result is still sound.

    The folder is built in its place and then marked, because a virtual environment cannot be renamed.
    """
    if is_built(folder) and is_sound(folder):  # A finished folder may be read-only, so it needs no lock.
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if is_built(folder) and is_sound(folder):
            return
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            build()
            (folder / BUILT).touch()
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
