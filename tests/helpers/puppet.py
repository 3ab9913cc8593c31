"""This custom handler costs nothing, and misbehaves as its requests say."""

from pathlib import Path

HANDLER = """
import ctypes, os, pathlib, socket, subprocess, sys, time

class EndpointHandler:
    def __init__(self, path):
        self.folder = pathlib.Path(path)
        self.note("load")
        if (self.folder / "broken").exists():
            raise RuntimeError("the weights are broken")
        while (self.folder / "slow").exists():
            time.sleep(0.01)
        if (self.folder / "frozen").exists():
            ctypes.PyDLL(None).sleep(600)
        self.ballast = b"x" * (MEGABYTES << 20)

    def note(self, line):
        with open(self.folder / "calls.log", "a") as file:
            print(line, file=file)

    def __call__(self, data):
        inputs = data["inputs"]
        self.note(inputs)
        if not isinstance(inputs, str) or data.get("refuse"):
            raise ValueError(f"cannot read {inputs}")
        if data.get("crash"):
            os._exit(3)
        if data.get("crash_on_reply"):
            socket.socket.sendall = lambda *_: os._exit(3)
        if data.get("freeze"):
            ctypes.PyDLL(None).sleep(600)  # with the interpreter's lock held
        while data.get("until") and not (self.folder / data["until"]).exists():
            time.sleep(0.01)
        time.sleep(data.get("sleep", 0))
        child = data.get("child") and subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid
        return {"echo": inputs, "model": self.folder.name, "pid": child or os.getpid()}
"""
BATCHED = """
    def tiffin_batch(self, bodies):
        return [self(body) for body in bodies]
"""


def puppet(folder, batched=False, megabytes=0):
    folder.mkdir()
    (folder / "handler.py").write_text(HANDLER.replace("MEGABYTES", str(megabytes)) + BATCHED * batched)
    return folder


def calls(folder):
    """Returns the handler's loads and inputs, in order."""
    path = Path(folder, "calls.log")
    return path.read_text().splitlines() if path.exists() else []
