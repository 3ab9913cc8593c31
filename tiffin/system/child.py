"""Starts a module's `main` in a fresh interpreter that lives no longer than its parent."""

import importlib
import os
import signal
import sys
import threading
from pathlib import Path


def command(module: str, *arguments: str) -> list[str]:
    """The parent must give the child a pipe as its standard input, and keep that pipe open."""
    # -P keeps the working directory, and any stray yaml.py in it, off the import path.
    return [sys.executable, "-P", __file__, module, *arguments]


def _exit_with_parent() -> None:
    while os.read(0, 4096):
        pass
    if os.getpgrp() == os.getpid():  # The leader of a process group takes its children along.
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


def _run(module: str, *arguments: str) -> None:
    # The supervisor signals its workers' children too, while their batches are still running.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()

    # This imports the parent's own copy of the package, and leaves the folders beside it off the path.
    sys.path.insert(0, str(Path(__file__).parents[2]))
    importlib.import_module("tiffin")
    del sys.path[0]
    importlib.import_module(module).main(*arguments)


if __name__ == "__main__":
    _run(*sys.argv[1:])
