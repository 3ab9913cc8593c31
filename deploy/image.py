"""Builds a bento's container images with Docker, Podman or buildah: python -m deploy.image --help"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

TOOLS = ("docker", "podman", "buildah")

_INSTALL = "uv --directory $INSTALL_ROOT pip install -r $BENTO_PATH/env/python/requirements.txt"
_UNCACHED = f"{_INSTALL} --no-cache"
_FALLBACK = f"{{ echo 'Trying torch from the default index, with CUDA'; env -u UV_TORCH_BACKEND {_UNCACHED}; }}"
# BentoML has no step after it copies the source. Without these, each new container would compile both again.
_LAST_STEPS = """
USER root
RUN cd src && python -m compileall -q service.py tiffin handlers{kernels}
USER bentoml
# BentoML cannot start unless it can write to its home, and the root may be read-only.
ENV BENTOML_HOME=/tmp/bentoml
"""
_KERNELS = " && python -m tiffin.engines.cpu.precompiled"
# SageMaker expects root, and sets SAGEMAKER_BIND_TO_PORT only for an image with this label.
_FOR_SAGEMAKER = """FROM {image}
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
USER root
"""


def first_tool() -> str:
    """Returns the first tool that works, since Docker's client may be installed with no engine."""
    for tool in filter(shutil.which, TOOLS):
        if not subprocess.run([tool, "info"], capture_output=True).returncode:
            return tool
    raise SystemExit("Building an image needs Docker, Podman or buildah")


def dockerfile(bento: Path, variant: str) -> str:
    """Returns the Dockerfile that BentoML wrote, with our steps."""
    before, found, after = (bento / "env/docker/Dockerfile").read_text().partition(_INSTALL)
    if not found:
        raise SystemExit("BentoML's Dockerfile no longer installs packages as deploy/image.py expects")
    install = f"{_UNCACHED} || {_FALLBACK}" if variant == "cpu" else _UNCACHED
    return before + install + after + _LAST_STEPS.format(kernels=_KERNELS if variant == "cpu" else "")


def build_images(tool: str, variant: str, image: str, options: Sequence[str] = ()) -> None:
    """Builds the image of the variant's newest bento, and the same image as SageMaker wants it."""
    find = [sys.executable, "-m", "bentoml", "get", f"tiffin-server-{variant}:latest", "-o", "path"]
    bento = Path(subprocess.check_output(find, text=True).strip())
    with tempfile.TemporaryDirectory(prefix="tiffin-") as empty:
        builds = {image: (dockerfile(bento, variant), bento)}
        builds[f"{image}-sagemaker"] = (_FOR_SAGEMAKER.format(image=image), Path(empty))
        for tag, (text, context) in builds.items():
            (file := Path(empty, "Dockerfile")).write_text(text)
            # SageMaker and Azure ML read Docker's format, and Podman and buildah would write OCI's.
            own = ["--format", "docker"] * (tool != "docker")
            command = [tool, "build", "--platform", "linux/amd64", *own, *options]
            subprocess.run([*command, "-f", file, "-t", tag, context], check=True)


def main() -> None:
    about = "Builds tiffin:VARIANT and tiffin:VARIANT-sagemaker. Other options go to the tool's `build`."
    parser = argparse.ArgumentParser(prog="python -m deploy.image", description=about, allow_abbrev=False)
    parser.add_argument("variant", help="that of a bento from deploy.build")
    parser.add_argument("--tool", help=f"(default: the first of {', '.join(TOOLS)} that works)")
    given, options = parser.parse_known_args()
    try:
        build_images(given.tool or first_tool(), given.variant, f"tiffin:{given.variant}", options)
    except subprocess.CalledProcessError as error:
        raise SystemExit(f"The image cannot be built: {error}") from None


if __name__ == "__main__":
    main()
