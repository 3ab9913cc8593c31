"""Kills a worker whose event loop has stopped. BentoML then replaces it or, in a container, exits."""

import asyncio
import logging
import os
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tiffin.config.settings import Settings

logger = logging.getLogger(__name__)

_LEAST_SECONDS = 10  # Reading the largest body may keep the front's loop busy for a few seconds.


async def keep_beating(settings: Settings) -> None:
    """Runs in a worker. If the supervisor is killed, the worker stops as it would at a SIGTERM."""
    if not settings.tiffin_run_dir:
        return
    supervisor = int((settings.tiffin_run_dir / "pid").read_text())
    while os.getppid() == supervisor:
        if settings.timeout:
            with suppress(OSError):
                (settings.tiffin_run_dir / f"{os.getpid()}.beat").touch()
        await asyncio.sleep(1)
    logger.error("The supervisor has gone, so this worker stops")
    os.kill(os.getpid(), signal.SIGTERM)


def watch_workers(run_dir: Path, timeout: float) -> None:
    """Runs on a thread of the supervisor. Ticks are counted, not time, so that a paused machine is no hang."""
    beats: dict[Path, int] = {}
    silent: Counter[Path] = Counter()
    while True:
        time.sleep(1)
        with suppress(OSError, psutil.Error):
            for path in run_dir.glob("*.beat"):
                last, beats[path] = beats.get(path), path.stat().st_mtime_ns
                silent[path] = silent[path] + 1 if beats[path] == last else 0
                if silent[path] >= max(timeout, _LEAST_SECONDS):
                    path.unlink()
                    worker = psutil.Process(int(path.stem))
                    if worker.ppid() == os.getpid() and worker.status() != psutil.STATUS_ZOMBIE:
                        logger.error("Worker %d has not responded for %d s (TIMEOUT)", worker.pid, silent[path])
                        worker.kill()
