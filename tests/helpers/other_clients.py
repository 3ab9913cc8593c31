"""Runs a script with the packages of tests/clients.txt, which have a virtual environment of their own."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

PYTHON = Path(os.path.realpath(sys.prefix) + "-clients", "bin", "python")
# With these, no client calls its makers.
OFFLINE = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "DO_NOT_TRACK": "1"}


def run_client(script, **variables):
    """Runs the script with these environment variables, and returns the JSON on the last line that it prints."""
    assert PYTHON.exists(), "run `make .venv-clients/installed` first"
    command = [PYTHON, "-I", "-c", textwrap.dedent(script)]
    done = subprocess.run(command, env=os.environ | OFFLINE | variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])
