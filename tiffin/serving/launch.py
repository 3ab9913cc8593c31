"""Runs `tiffin serve` from any folder, by replacing this process with `bentoml serve`."""

import io
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from dotenv.parser import parse_stream

from tiffin.config.settings import START_DIR_VARIABLE, read_settings
from tiffin.errors import BadInput, StartupError
from tiffin.formats.text import decode_text

_PACKAGE = Path(__file__).parents[1]
_PRESETS = _PACKAGE / "env" if (_PACKAGE / "env").is_dir() else _PACKAGE.parent / "env"


def presets() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.env"))


def serve(model: str | None, task: str | None, port: int | None, host: str | None, env_file: str | None) -> NoReturn:
    from_file = read_env_file(env_file) if env_file else {}
    os.environ.update({name: value for name, value in from_file.items() if not os.environ.get(name)})
    given = {"HF_MODEL_ID": model, "HF_MODEL_DIR": model and "", "HF_TASK": task, "PORT": port}
    os.environ.update({name: str(value) for name, value in given.items() if value is not None})
    os.environ[START_DIR_VARIABLE] = os.getcwd()
    read_settings()
    _give_bentoml_a_home()
    options = [*(["--port", str(port)] if port else []), *(["--host", host] if host else [])]
    # Workers import from their working directory first, and this one holds no Python.
    os.chdir(_PRESETS)
    os.execv(sys.executable, [sys.executable, "-m", "bentoml", "serve", "tiffin.service:Front", *options])


def _give_bentoml_a_home() -> None:
    """BentoML keeps nothing in its home that we need, but it cannot start unless it can write there."""
    home = os.path.expanduser("~/bentoml")
    if "BENTOML_HOME" not in os.environ and not os.access(
        home if os.path.isdir(home) else os.path.dirname(home), os.W_OK
    ):
        os.environ["BENTOML_HOME"] = tempfile.mkdtemp(prefix="tiffin-")


def read_env_file(name: str) -> dict[str, str]:
    """Reads the file, or else the preset of that name. Nothing in it is expanded."""
    path = _PRESETS / f"{name}.env" if name in presets() and not os.path.isfile(name) else Path(name).expanduser()
    try:
        text = decode_text(path.read_bytes(), None, f"--env-file {name}", hint="")
    except OSError as error:
        raise StartupError(f"--env-file {name}: {error.strerror}; the presets are {', '.join(presets())}") from None
    except BadInput as error:
        raise StartupError(str(error)) from None
    variables = {}
    for binding in parse_stream(io.StringIO(text, newline=None)):
        key, value, line = binding.key, binding.value, binding.original
        if key is None and not binding.error:
            continue
        if not key or value is None or "\0" in value or not re.fullmatch(r"[A-Za-z_]\w*", key):
            number = line.line + line.string[: len(line.string) - len(line.string.lstrip())].count("\n")
            # The line is not quoted, because it may hold a token.
            raise StartupError(f"line {number} of {name} is not NAME=value")
        variables[key] = value
    if path.parent == _PRESETS and "TIFFIN_PROMPTS" in variables:  # That file ships with the preset.
        variables["TIFFIN_PROMPTS"] = str(_PRESETS.parent / variables["TIFFIN_PROMPTS"])
    return variables
