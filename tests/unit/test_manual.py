"""The manual's reference and links are current."""

import re

import pytest

from benchmarks.servers import ROOT
from docs import reference
from tiffin.config.settings import Settings
from tiffin.runner import registry

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def test_the_settings_reference_is_current():
    page = reference.page()
    assert reference.PAGE.read_text() == page, "run `make docs`"
    unlisted = {name for name in Settings.model_fields if f"| `{name.upper()}`" not in page}
    assert unlisted == {"tiffin_run_dir", "tiffin_started_in", "tiffin_triton_failure"}  # Our own processes set these.


def test_each_task_is_in_the_manual():
    text = (ROOT / "docs/tasks.md").read_text()
    assert [task for handler in registry._handlers() for task in handler.tasks if f"`{task}`" not in text] == []


def anchors(page):
    text = re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    return {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in re.findall(r"^#+ (.*)", text, re.MULTILINE)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
