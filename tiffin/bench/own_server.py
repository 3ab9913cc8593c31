"""A server that `tiffin bench` starts for itself, and that ends with the command."""

import http.client
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Any

from tiffin.bench.server import RunningServer
from tiffin.errors import StartupError
from tiffin.system import child

_HOST = "127.0.0.1"
_STOP_SECONDS = 30
_SHOWN_LINES = 5


class OwnServer(RunningServer):
    """It starts when it is first described, so that a mistake in the options or the file is named at once."""

    def __init__(self, model: str, key: str, show: Callable[[str], None], stack: ExitStack) -> None:
        """Closing `stack` stops the server."""
        with socket.create_server((_HOST, 0)) as probe:
            self._port = probe.getsockname()[1]
        super().__init__(f"{_HOST}:{self._port}", key, None)
        self._served, self._show, self._stack = model, show, stack

    def describe(self) -> dict[str, Any]:
        self._show(f"Starting {self._served} at {self.url}.")
        log = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        process = subprocess.Popen(
            child.command(__name__, self._served, str(self._port)),
            env=os.environ | {"TIFFIN_MODELS": ""},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        self._stack.callback(_stop, process)
        while not self._is_ready():  # There is no time limit, because the model may have to be downloaded.
            if process.poll() is not None:
                log.seek(0)
                lines = log.read().decode(errors="replace").strip().splitlines()
                raise StartupError("\n".join(["the server did not start:", *lines[-_SHOWN_LINES:]]))
            time.sleep(0.2)
        return super().describe()

    def _is_ready(self) -> bool:
        with closing(http.client.HTTPConnection(_HOST, self._port, timeout=5)) as connection:
            try:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
            except (OSError, http.client.HTTPException):
                return False


def _stop(process: subprocess.Popen[bytes]) -> None:
    with process:  # Leaving this closes the process's input, at which it kills whatever is left.
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)


def main(model: str, port: str) -> None:
    """Runs in a child that watches the command, since `tiffin serve` replaces its own process and so cannot."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The server would inherit an ignored signal.
    command = [sys.executable, "-P", "-m", "tiffin.cli", "serve", "--host", _HOST, "--port", port, "--", model]
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    signal.signal(signal.SIGTERM, lambda *_: server.terminate())
    server.wait()
