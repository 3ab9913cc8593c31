"""Builds the CPU and CUDA images, and runs them as users and the clouds do: make container-check"""

import argparse
import json
import math
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers

from deploy.build import ROOT, bentofile, build
from deploy.image import build_images, first_tool
from tiffin.config.settings import offline_settings
from tiffin.hub.fetch import model_folder

_BAKED = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_TEXT = "I love this product"
_NAME = "tiffin-check"
_CPU, _CUDA = f"{_NAME}:cpu", f"{_NAME}:cuda"
_ENTRYPOINT = "/home/bentoml/bento/env/docker/entrypoint.sh"
_BENTOML_USER = 1034
_VERTEX_ROUTE = "/v1/endpoints/1/deployedModels/2"


@dataclass(frozen=True)
class Case:
    name: str
    image: str = _CPU
    env: Mapping[str, str] = field(default_factory=dict)
    mount: str | None = None  # The other model is mounted here. Without it, the baked one must serve.
    arguments: Sequence[str] = ()
    port: int = 3000
    health: str = "/health"
    route: str = "/"
    read_only: bool = False
    starts: int = 1


_CASES = (
    Case("A baked model", starts=2),
    Case("A read-only root", read_only=True),
    Case("A mounted model", env={"HF_MODEL_DIR": "/model"}, mount="/model", starts=2),
    Case(
        "Vertex AI",
        env={
            "AIP_MODE": "PREDICTION",
            "AIP_HTTP_PORT": "8085",
            "AIP_HEALTH_ROUTE": _VERTEX_ROUTE,
            "AIP_PREDICT_ROUTE": f"{_VERTEX_ROUTE}:predict",
            "AIP_STORAGE_URI": "",
        },
        port=8085,
        health=_VERTEX_ROUTE,
        route=f"{_VERTEX_ROUTE}:predict",
    ),
    Case("SageMaker", f"{_CPU}-sagemaker", {}, "/opt/ml/model", ["serve"], 8080, "/ping", "/invocations"),
    Case(
        "Azure ML",
        env={"AZUREML_MODEL_DIR": "/var/azureml-app/azureml-models/mine/1", "PORT": "5001"},
        mount="/var/azureml-app/azureml-models/mine/1/model",
        port=5001,
        route="/score",
    ),
)
_CUDA_CASE = Case("The CUDA image, with no GPU", _CUDA, {"HF_MODEL_DIR": "/model"}, "/model")


def run_in(tool: str, case: Case, model: Path, command: Sequence[str]) -> str:
    """Runs the command in a new container that has no network, and returns its output."""
    volumes = {"/check": ROOT / "deploy", **({case.mount: model} if case.mount else {})}
    options = [f"--env={name}={value}" for name, value in case.env.items()]
    options += [f"--volume={source}:{place}:ro" for place, source in volumes.items()]
    options += ["--mount=type=tmpfs,destination=/tmp"] * case.read_only
    if tool != "buildah":
        options += ["--rm", "--network=none", f"--entrypoint={command[0]}", *["--read-only"] * case.read_only]
        return _output(tool, "run", *options, case.image, *command[1:])
    container = _output(tool, "from", "--pull-never", case.image)
    try:
        if case.read_only:  # buildah has no such option. The image's user could write only to these folders.
            root = _output(tool, "mount", container)
            options += [f"--volume={root}{place}:{place}:ro" for place in ("/app", "/home", "/var/tmp")]
        # With chroot isolation, buildah would share the machine's network.
        offline = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-")
        return _output(*offline, tool, "run", "--network=host", *options, container, "--", *command)
    finally:
        _output(tool, "rm", container)


def check(tool: str, case: Case, model: Path) -> bool:
    is_vertex = "AIP_MODE" in case.env
    asked = {"command": [_ENTRYPOINT, *case.arguments], "port": case.port, "health": case.health, "route": case.route}
    body = {"instances": [_TEXT]} if is_vertex else {"inputs": _TEXT}
    command = ["python", "/check/probe.py", json.dumps({**asked, "body": body}), str(case.starts)]
    starts = json.loads(run_in(tool, case, model, command))
    (wanted,) = transformers.pipeline("text-classification", str(model) if case.mount else _BAKED)(_TEXT)
    for seen in starts:
        if fault := seen.get("error") or _fault(case, seen, wanted):
            print(f"FAILED  {case.name}: {fault}\n{seen['log']}", flush=True)
            return False
    print(f"ok      {case.name}: ready in", ", then in ".join(f"{x['seconds']:.1f} s" for x in starts), flush=True)
    return True


def _fault(case: Case, seen: dict[str, Any], wanted: dict[str, Any]) -> str | None:
    (got,) = seen["answer"]["predictions"][0] if "AIP_MODE" in case.env else seen["answer"]
    is_right = got["label"] == wanted["label"] and math.isclose(got["score"], wanted["score"], rel_tol=1e-3)
    faults = {
        f"it answered {got}, and transformers {wanted}": not is_right,
        f"it ran on {seen['engine']}": seen["engine"] != "numba",
        f"it ran as user {seen['user']}": seen["user"] != (0 if case.image.endswith("sagemaker") else _BENTOML_USER),
        "its root could be written": case.read_only and seen["can_write"],
        "it compiled the kernels": case.image != _CUDA and "Compiling" in seen["log"],
        "it exported the baked model": not case.mount and "export" in seen["log"],
        "it logged a warning": "WARNING" in seen["log"] or "Traceback" in seen["log"],
        f"SIGTERM ended it with code {seen['exit_code']}": seen["exit_code"],
    }
    return next((fault for fault, is_there in faults.items() if is_there), None)


def _relabelled_model(folder: Path) -> Path:
    """Copies the baked model with other labels, so that an answer shows which of the two has served."""
    original = model_folder(offline_settings(hf_model_id=_BAKED, hf_model_dir=None))
    shutil.copytree(original, folder, copy_function=shutil.copyfile)
    (config := folder / "config.json").write_text(config.read_text().replace("POSITIVE", "GOOD"))
    return folder


def _output(*command: str) -> str:
    return subprocess.check_output(command, text=True).strip()


def _size(tool: str, image: str) -> str:
    return _output(tool, "images", "--format", "{{.Size}}", image).splitlines()[0]


def main() -> None:
    about = "Builds the CPU and CUDA images, and runs them. Other options go to the tool's `build`."
    parser = argparse.ArgumentParser(prog="python -m deploy.check", description=about, allow_abbrev=False)
    parser.add_argument("--tool", help="docker, podman or buildah (default: the first that works)")
    parser.add_argument("--base-image", help="(default: Python's, on Debian)")
    parser.add_argument("--only", choices=("cpu", "cuda"), help="check one image")
    given, options = parser.parse_known_args()
    tool, variants = given.tool or first_tool(), [given.only] if given.only else ["cpu", "cuda"]
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="tiffin-") as scratch:
        os.environ["BENTOML_HOME"] = scratch  # The user's own newest bentos stay the newest.
        for variant in variants:
            build(bentofile(variant, given.base_image), _BAKED if variant == "cpu" else None, None, exports=True)
            build_images(tool, variant, f"{_NAME}:{variant}", options)
        model, passed = _relabelled_model(Path(scratch, "model")), []
        if "cpu" in variants:
            print(f"built   The CPU image, with {_BAKED}: {_size(tool, _CPU)}", flush=True)
            passed += [check(tool, case, model) for case in _CASES]
        if "cuda" in variants:
            print(f"built   The CUDA image: {_size(tool, _CUDA)}", flush=True)
            print("ok     ", run_in(tool, _CUDA_CASE, model, ["python", "/check/triton_probe.py"]), flush=True)
            passed.append(check(tool, _CUDA_CASE, model))
    raise SystemExit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
