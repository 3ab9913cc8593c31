"""Builds a bento for one kind of machine, with a model in it if you name one: python -m deploy.build --help"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import yaml

from tiffin.config.settings import BAKED_MODEL_DIR, BAKED_SETTINGS, Settings, offline_settings
from tiffin.engines.exports.cache import BAKED_CACHE, LIBRARIES, NAMES, release
from tiffin.engines.exports.checks import CHECKS
from tiffin.engines.gguf.folder import folder_for
from tiffin.errors import StartupError, TiffinError
from tiffin.hub.custom import find_custom_code
from tiffin.hub.fetch import base_model_folder, model_folder
from tiffin.hub.files import list_folder, model_files, read_json
from tiffin.hub.trust import BAKED_DOWNLOADS, downloaded, require_trust
from tiffin.runner.load import load_handler

ROOT = Path(__file__).parent.parent
BAKED = BAKED_MODEL_DIR.name

_KEPT_SETTINGS = {"hf_model_id", "hf_task", "hf_revision", "hf_trust_remote_code", "ignore_custom_handler"}
# torch brings CUDA with it. Google's machines mount the driver at this path.
_NVIDIA = {"NVIDIA_DRIVER_CAPABILITIES": "compute,utility", "LD_LIBRARY_PATH": "/usr/local/nvidia/lib64"}
# UV_TORCH_BACKEND has uv take that build of torch from PyTorch's own index.
_VARIABLES = {
    "cpu": {"UV_TORCH_BACKEND": "cpu"},
    "cuda": _NVIDIA,
    "cuda12": {**_NVIDIA, "UV_TORCH_BACKEND": "cu126"},
    "neuron": {},
}


def bentofile(variant: str, base_image: str | None = None, index: str | None = None) -> dict[str, Any]:
    """Returns bentofile.yaml, with the extras of pyproject.toml that a container needs."""
    file = yaml.safe_load((ROOT / "bentofile.yaml").read_text())
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    file["name"] += f"-{variant}"
    file["envs"] = [{"name": name, "value": value} for name, value in _VARIABLES[variant].items()]
    file["python"]["packages"] += [*extras["google"], *extras["tracing"]]
    file["docker"] = {"base_image": base_image} if base_image else {}
    if index:
        file["python"]["extra_index_url"] = [index]
    if variant == "neuron":
        if not base_image or not index:
            raise StartupError("a Neuron bento needs BASE_IMAGE, with AWS's runtime, and INDEX, AWS's pip index")
        file["docker"]["python_version"] = "3.11"
        file["python"]["packages"] += [*extras["neuron"], "optimum-neuron[neuronx]"]
    return file


def bake(model: str, task: str | None, folder: Path, exports: bool) -> None:
    settings = offline_settings(hf_model_id=model, hf_model_dir=None, hf_task=task, hf_device="cpu", hf_device_map=None)
    if (original := model_folder(settings)).is_file():
        original = folder_for(original, settings)
    if code := find_custom_code(original, settings):
        require_trust(code.file, original, settings)
    _copy_model(original, folder, settings)
    (folder / BAKED_DOWNLOADS).write_text(json.dumps(downloaded(list_folder(folder), original, settings)))
    if base := base_model_folder(original, settings):
        place = (folder / read_json(folder / "adapter_config.json", {})["base_model_name_or_path"]).resolve()
        if not place.is_relative_to(folder.resolve()):
            raise StartupError(f"the adapter's base model lies outside it, in {base}; merge the two first")
        _copy_model(base, place, settings)
    if exports and not code:
        load_handler(settings.model_copy(update={"hf_model_dir": folder, "tiffin_cache_dir": folder / BAKED_CACHE}))
        for path in (*(folder / BAKED_CACHE).glob("*/*.lock"), *(folder / BAKED_CACHE).glob("*")):
            if path.name not in (*NAMES, CHECKS):  # The rest, such as machine code for this CPU, is not baked.
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    stated = settings.model_dump(include=_KEPT_SETTINGS)
    stated |= {"hf_model_id": Path(model).absolute().name} if Path(model).exists() else {}
    (folder / BAKED_SETTINGS).write_text(json.dumps(stated))
    for path in folder.rglob("*"):  # The image runs as another user than the builder.
        path.chmod(0o755 if path.is_dir() else 0o644)


def _copy_model(original: Path, folder: Path, settings: Settings) -> None:
    names = [name for name in list_folder(original) if not any(part.startswith(".") for part in name.split("/"))]
    for name in names if find_custom_code(original, settings) else model_files(original, settings.hf_framework):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original / name, folder / name)


def build(file: dict[str, Any], model: str | None, task: str | None, exports: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="tiffin-") as scratch:
        context = Path(scratch)
        for name in ("/README.md", *file["include"]):
            for path in ROOT.glob(name.strip("/")):
                copy = context / path.relative_to(ROOT)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copytree(path, copy) if path.is_dir() else shutil.copy(path, copy)
        if model:
            bake(model, task, context / BAKED, exports)
            file["include"].append(f"/{BAKED}/")
            if any((context / BAKED / BAKED_CACHE).glob("*")):  # An export is valid only for these releases.
                file["python"]["packages"] += [f"{name}=={release(name)}" for name in LIBRARIES]
        (context / "bentofile.yaml").write_text(yaml.safe_dump(file))
        # The services' options are frozen into the bento, so none of the builder's settings may reach them.
        clean = {name: value for name, value in os.environ.items() if name.lower() not in Settings.model_fields}
        subprocess.run([sys.executable, "-m", "bentoml", "build"], cwd=context, env=clean, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m deploy.build", description="Builds tiffin-server-VARIANT.")
    parser.add_argument("variant", choices=_VARIABLES)
    parser.add_argument("--model", help="to put in the bento: a model on the Hub, or a folder")
    parser.add_argument("--task", help="the model's (default: inferred)")
    parser.add_argument("--base-image", help="(default: Python's, on Debian)")
    parser.add_argument("--index", help="one more pip index; its address is stored in the bento")
    given = parser.parse_args()
    try:
        build(bentofile(given.variant, given.base_image, given.index), given.model, given.task, given.variant == "cpu")
    except (TiffinError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"The bento cannot be built: {error}") from None


if __name__ == "__main__":
    main()
