"""Runs inside a container for deploy/check.py. It starts the server, asks it once, stops it, and prints what it saw."""

import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from typing import Any

_PATIENCE_SECONDS = 300
_ADDRESS = "127.0.0.2"  # Like a published port, this reaches only a server that listens on all addresses.


def start_and_ask(command: list[str], port: int, health: str, route: str, body: Any) -> dict[str, Any]:
    url, started = f"http://{_ADDRESS}:{port}", time.monotonic()
    seen: dict[str, Any] = {"user": os.getuid(), "can_write": os.access(os.environ["BENTO_PATH"], os.W_OK)}
    with tempfile.TemporaryFile("a+") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while server.poll() is None and time.monotonic() < started + _PATIENCE_SECONDS:
                with suppress(OSError), urllib.request.urlopen(url + health):
                    seen["seconds"] = time.monotonic() - started
                    break
                time.sleep(0.05)
            request = urllib.request.Request(url + route, json.dumps(body).encode())
            request.add_header("Content-Type", "application/json")
            seen["answer"] = json.load(urllib.request.urlopen(request))
            seen["engine"] = json.load(urllib.request.urlopen(url + "/info"))["engine"]
        except OSError as error:
            seen["error"] = str(error)
        server.terminate()
        seen["exit_code"] = server.wait(_PATIENCE_SECONDS)
        log.seek(0)
        return seen | {"log": log.read()}


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    print(json.dumps([start_and_ask(**given) for _ in range(int(sys.argv[2]))]))
