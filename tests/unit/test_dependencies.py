"""The wheel and the bento declare all that we import."""

import ast
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions, version

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.servers import ROOT
from deploy.build import bentofile
from tiffin.errors import StartupError


def test_the_bento_and_the_wheel_have_the_same_dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert yaml.safe_load((ROOT / "bentofile.yaml").read_text())["python"]["packages"] == project["dependencies"]
    neuron = bentofile("neuron", "an-image", "an-index")["python"]["packages"]
    extras = project["optional-dependencies"]
    assert set(neuron) >= {*project["dependencies"], *extras["neuron"], *extras["google"]}
    with pytest.raises(StartupError, match="BASE_IMAGE"):
        bentofile("neuron")


def test_every_package_that_we_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (each for name, some in project["optional-dependencies"].items() if name != "dev" for each in some)
    declared = {canonicalize_name(Requirement(each).name) for each in (*project["dependencies"], *extras)}
    imported = set()
    for path in (ROOT / "service.py", *(ROOT / "tiffin").rglob("*.py"), *(ROOT / "handlers").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    providers = packages_distributions()
    outside = imported - sys.stdlib_module_names - {"tiffin"}
    assert "torch" in outside
    assert not {name for name in outside if not declared & set(map(canonicalize_name, providers.get(name, [name])))}
    assert f"bentoml=={version('bentoml')}" in project["dependencies"]


def test_windows_gets_one_line_that_points_elsewhere():
    program = "import pathlib, sys; sys.platform = 'win32'; import tiffin.cli"
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "WSL" in line and "container" in line
