"""Generates the tables of settings.md from the settings class. `make docs` runs it, and a test checks the result."""

import ast
import inspect
from itertools import pairwise
from pathlib import Path

from pydantic import AliasChoices
from pydantic.fields import FieldInfo

from tiffin.config.settings import Settings
from tiffin.config.variables import SettingsGroup

PAGE = Path(__file__).with_name("settings.md")

_START, _END = (
    "<!-- Written by `make docs`, from tiffin/config/variables.py. -->\n",
    "<!-- End of what it writes. -->\n",
)


def page() -> str:
    text = PAGE.read_text()
    tables = "".join(_table(group) for group in Settings.__bases__ if issubclass(group, SettingsGroup))
    return f"{text[: text.index(_START)]}{_START}{tables}\n{text[text.index(_END) :]}"


def _table(group: type[SettingsGroup]) -> str:
    meanings = _docstrings(group)
    rows = (
        f"| {_names(name, field)} | {_default(field)} | {' '.join(meanings[name].split())} |\n"
        for name, field in group.model_fields.items()
    )
    return f"\n## {group.__doc__}\n\n| Variable | Default | Meaning |\n|---|---|---|\n{''.join(rows)}"


def _docstrings(group: type[SettingsGroup]) -> dict[str, str]:
    """Reads each field's docstring. pydantic can do that, but would parse the source whenever a process starts."""
    (definition,) = ast.parse(inspect.getsource(group)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): ast.literal_eval(after.value)
        for field, after in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def _names(name: str, field: FieldInfo) -> str:
    names = field.validation_alias.choices if isinstance(field.validation_alias, AliasChoices) else [name]
    return ", ".join(f"`{str(each).upper()}`" for each in names)


def _default(field: FieldInfo) -> str:
    value = field.default
    if value in (None, "", ()):
        return ""
    return f"`{value:g}`" if isinstance(value, int | float) else f"`{value}`"


if __name__ == "__main__":
    PAGE.write_text(page())
