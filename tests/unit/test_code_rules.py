"""The code keeps the rules that no linter checks."""

import ast
from collections import defaultdict

from benchmarks.servers import ROOT


def modules(*folders):
    paths = (path for folder in folders for path in sorted((ROOT / folder).rglob("*.py")))
    return {path.relative_to(ROOT).as_posix(): ast.parse(path.read_bytes()) for path in paths}


def imported_names(module):
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module or ''}.{alias.name}" for alias in node.names)


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for path, module in modules("tiffin", "handlers").items():
        for node in module.body:
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(path)
    assert {"Settings", "EncoderHandler"} <= places.keys()
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_no_test_module_is_imported():
    imports = [(path, name) for path, module in modules("tests").items() for name in imported_names(module)]
    assert ("tests/conftest.py", "tests.support.Loaded") in imports
    assert [(path, name) for path, name in imports if ".test_" in f".{name}"] == []
