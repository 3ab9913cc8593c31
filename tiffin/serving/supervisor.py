"""Ends the whole server with one line and a failing exit code.

Left alone, BentoML restarts a worker that cannot load its model, for ever.
"""

import atexit
import functools
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
from pathlib import Path

from tiffin.config.catalog import read_catalog
from tiffin.config.prompts import read_templates
from tiffin.config.settings import RUN_DIR_VARIABLE, Settings, read_settings
from tiffin.config.watched_file import WatchedFile
from tiffin.errors import StartupError
from tiffin.serving.watchdog import watch_workers
from tiffin.system import logs


@functools.cache  # Both services call this, and they may share a supervisor.
def prepare(address: tuple[str, int] | None) -> None:
    """Runs in the supervisor before any worker: checks the settings and makes the run directory."""
    try:
        settings = read_settings()
        read_templates(settings.tiffin_prompts)
        read_catalog(settings)
        if address:
            _require_free(*address)
    except StartupError as error:
        raise SystemExit(_last_words(str(error))) from None
    run_dir = Path(tempfile.mkdtemp(prefix="tiffin-"))
    (run_dir / "pid").write_text(str(os.getpid()))
    (run_dir / "metrics").mkdir()
    if prompts := settings.tiffin_prompts:  # A model service with no front beside it needs a good copy too.
        WatchedFile("TIFFIN_PROMPTS", prompts, bytes, lambda _: None, run_dir)
    os.environ[RUN_DIR_VARIABLE] = str(run_dir)
    atexit.register(_finish, run_dir)
    logs.use(logs.Formatter(settings, "cli"), "bentoml", "circus")
    if settings.timeout:
        threading.Thread(target=watch_workers, args=(run_dir, settings.timeout), daemon=True).start()


def _require_free(host: str, port: int) -> None:
    """Checks the port first, because BentoML would report a taken one with a traceback."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise StartupError(f"cannot listen on {host}:{port}: {reason}; choose another with --port or --host") from None


def end_server(settings: Settings, reason: str) -> None:
    """Lets a worker end the whole server. The supervisor prints the reason last."""
    if settings.tiffin_run_dir is None:  # Another server has mounted us, and it is not ours to end.
        print(_last_words(reason), file=sys.stderr)
        return
    try:
        with (settings.tiffin_run_dir / "fatal").open("x", encoding="utf-8") as file:
            file.write(reason)
    except FileExistsError:  # Another worker was first.
        return
    os.kill(int((settings.tiffin_run_dir / "pid").read_text()), signal.SIGTERM)


def _finish(run_dir: Path) -> None:
    fatal = run_dir / "fatal"
    reason = fatal.read_text(encoding="utf-8") if fatal.exists() else None
    shutil.rmtree(run_dir, ignore_errors=True)
    if reason is not None:
        sys.stdout.flush()
        print(_last_words(reason), file=sys.stderr, flush=True)
        os._exit(1)


def _last_words(reason: str) -> str:
    return f"Tiffin cannot start: {reason}"
