"""Follows a page of the manual as its reader would, in a copy of the checkout."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack

from benchmarks.servers import ROOT, Server
from tests.helpers import other_clients
from tests.support import close_to

_OTHER_CLIENT = re.compile(r"^(from|import) (agents|anthropic|cohere|litellm|llama_index|pydantic_ai)\b", re.MULTILINE)


def blocks(page):
    """Returns the page's code blocks, each with its language."""
    return re.findall(r"^```(\w+)\n(.*?)^```$", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


class Reader(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = shutil.copytree(ROOT, folder / "checkout", ignore=shutil.ignore_patterns(".*", "__pycache__"))
        (self.folder / ".venv").symlink_to(sys.prefix)
        self.server = None
        # This run's packages stand in for a new install, and the server keeps to loopback and a free port.
        self._env = {"VENV": ".venv", "MAKEFLAGS": "", "PYTHONPATH": str(self.folder), "ARGS": "--host 127.0.0.1"}
        self._env |= other_clients.OFFLINE
        self._env["PATH"] = os.pathsep.join((os.path.dirname(sys.executable), os.environ["PATH"]))

    def follow(self, page_blocks):
        """A block of JSON is what the last command printed, and a block of text is some of its lines."""
        printed = None
        for language, code in page_blocks:
            if language == "json":
                assert json.loads(printed) == close_to(json.loads(code))
            elif language == "text":
                assert code in printed
            elif language == "python":
                python = other_clients.PYTHON if _OTHER_CLIENT.search(code) else "python"
                printed = self.run(f"{python} -c {shlex.quote(code)}")
            else:
                assert language == "sh"
                for line in code.splitlines():
                    printed = self._serve(line) if "make serve" in line else self.run(line)

    def run(self, line):
        line = line.replace("localhost:3000", self.server.url.removeprefix("http://")) if self.server else line
        command = ["bash", "-c", 'curl() { command curl --fail-with-body "$@"; }; ' + line]
        done = subprocess.run(command, cwd=self.folder, env=os.environ | self._env, capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stdout[-2000:]}\n{done.stderr[-2000:]}"
        return done.stdout

    def _serve(self, line):
        self.close()
        command = ("bash", "-c", line.replace("make serve", "exec make --old-file .venv/runnable serve"))
        self.server = self.enter_context(Server(self._env | {"PORT": "{port}"}, command, self.folder))
        self.server.wait_until_ready()
