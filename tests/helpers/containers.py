"""Starts a built bento as its image would."""

import os
import re
import sys
from pathlib import Path

from benchmarks.servers import Server


def only_bento(home, name):
    [manifest] = home.glob(f"bentos/{name}/*/bento.yaml")
    return manifest.parent


def container(bento, env, *arguments, venv=Path(sys.prefix), prefix=()):
    """Starts the bento through its entrypoint, with the variables of its Dockerfile."""
    stated = dict(re.findall(r"^ARG (\w+)=(\S+)$", (bento / "env/docker/Dockerfile").read_text(), re.MULTILINE))
    image = {**stated, "BENTO_PATH": str(bento), "BENTOML_CONTAINERIZED": "true", "BENTOML_HOST": "127.0.0.1"}
    image |= {"PATH": f"{venv / 'bin'}:{os.defpath}", "PYTHONPATH": ""}
    return Server(image | env, (*prefix, "bash", str(bento / "env/docker/entrypoint.sh"), *arguments), cwd=bento)
