"""Keeps the front's prompt templates in step with their file."""

import json
import socket
import subprocess
from functools import partial
from pathlib import Path

from starlette.applications import Starlette

from tiffin.config.prompts import PromptTemplate, read_templates
from tiffin.config.watched_file import WatchedFile
from tiffin.errors import StartupError
from tiffin.system import child

Templates = dict[str, PromptTemplate]

_PATIENCE_SECONDS = 60


def follow_prompts(app: Starlette, path: Path, run_dir: Path | None) -> WatchedFile[Templates]:
    adopt = partial(setattr, app.state, "templates")
    return WatchedFile("TIFFIN_PROMPTS", path, partial(read_templates, path), adopt, run_dir, _check_configs)


def _check_configs(templates: Templates) -> None:
    """Refuses the parameters that would stop a language model from loading."""
    if not (configs := {name: each.default_config for name, each in templates.items() if each.default_config}):
        return
    ours, theirs = socket.socketpair()
    command = child.command("tiffin.runner.prompt_check", str(theirs.fileno()))
    with ours, theirs, subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()]):
        theirs.close()
        ours.settimeout(_PATIENCE_SECONDS)
        ours.sendall(json.dumps(configs, default=str).encode() + b"\n")
        with ours.makefile() as answers:
            answer = answers.readline()
    if fault := json.loads(answer) if answer else "the process that checks default_config gave no answer":
        raise StartupError(fault)
