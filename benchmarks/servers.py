"""Starts a server on loopback, and stops all of its processes afterwards. The tests use it too."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

ROOT = Path(__file__).parent.parent
BENTOML = (sys.executable, "-m", "bentoml")
LOOPBACK = ("--host", "127.0.0.1", "--port", "{port}")
TIFFIN = (*BENTOML, "serve", *LOOPBACK)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Server:
    def __init__(self, env: Mapping[str, str], command: Sequence[str] = TIFFIN, cwd: Path = ROOT) -> None:
        """`{port}` in the command or in a variable stands for a free port."""
        port = str(free_port())
        self.url = f"http://127.0.0.1:{port}"
        self._folder = tempfile.TemporaryDirectory(prefix="tiffin-server-")
        self._log = Path(self._folder.name, "log")
        own = {"BENTOML_DO_NOT_TRACK": "true", "BENTOML_HOME": self._folder.name}
        own["TIFFIN_DATA_DIR"] = os.path.join(self._folder.name, "data")
        self._started = time.monotonic()
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [part.replace("{port}", port) for part in command],
                env={**os.environ, **own, **{name: value.replace("{port}", port) for name, value in env.items()}},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_until_ready(self, path: str = "/health", timeout: float = 1200) -> float:
        """Returns the seconds since the start."""
        while (waited := time.monotonic() - self._started) < timeout and self.process.poll() is None:
            with suppress(OSError), urllib.request.urlopen(self.url + path, timeout=10):
                return time.monotonic() - self._started
            time.sleep(0.05)
        raise RuntimeError(f"the server was not ready after {waited:.0f} s:\n{self.log[-3000:]}")

    def get(self, path: str) -> str:
        with urllib.request.urlopen(self.url + path, timeout=30) as response:
            return response.read().decode()

    def counter(self, name: str) -> float:
        """Returns the sum of a metric over all of its labels."""
        return sum(float(line.split()[-1]) for line in self.get("/metrics").splitlines() if line.startswith(name))

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def processes(self) -> list[tuple[str, psutil.Process]]:
        """Returns the server's processes, each with its role."""
        first = psutil.Process(self.process.pid)
        roles = {"tiffin.runner.main": "runner", "Model": "model", "Front": "front"}
        found = [("main", first)]
        for child in first.children(recursive=True):
            with suppress(psutil.NoSuchProcess):  # The child has just ended.
                found.append((next((roles[word] for word in child.cmdline() if word in roles), "other"), child))
        return found

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        descendants = []
        with suppress(psutil.Error):
            descendants = psutil.Process(self.process.pid).children(recursive=True)
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        for process in descendants:  # The supervisor gives its workers sessions of their own.
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()
        self._folder.cleanup()
