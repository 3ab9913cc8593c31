"""The manual says what the product does."""

import json
import re

import pytest

from benchmarks.servers import ROOT
from docs import reference
from tests.manual import Reader, blocks
from tests.support import call, get
from tiffin.config.settings import Settings
from tiffin.runner import registry

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.fixture
def reader(tmp_path):
    with Reader(tmp_path) as reader:
        yield reader


@pytest.mark.slow
def test_the_readme(reader):
    reader.follow(blocks("README.md"))
    found = (reader.folder / "entities.jsonl").read_text()
    assert {"entity": "B-LOC", "word": "London"}.items() <= json.loads(found)["output"][-1].items()


@pytest.mark.slow
def test_the_page_of_clients(reader):
    reader.follow(blocks("docs/clients.md"))


@pytest.mark.slow
def test_a_task_is_added_with_one_file(reader):
    (_, handler), (_, test), *commands = blocks("CONTRIBUTING.md")[:3]
    (reader.folder / "handlers/sentences.py").write_text(handler)
    (reader.folder / "tests/test_sentences.py").write_text(test)
    assert "1 passed" in reader.run("python -m pytest tests/test_sentences.py")
    reader.follow(commands)

    body = get(reader.server, "/docs.json").json["paths"]["/"]["post"]["requestBody"]["content"]["application/json"]
    assert "threshold" in body["schema"]["properties"]["parameters"]["properties"]
    assert [each["label"] for each in call(reader.server, body["example"]).json] == ["POSITIVE", "NEGATIVE"]
    assert "as sentence-classification" in reader.run("tiffin bench localhost:3000 --clients 1 --seconds 0.1")


@pytest.mark.slow
def test_a_family_is_added_with_one_file(reader):
    (_, family), (_, row), (_, command) = blocks("CONTRIBUTING.md")[3:]
    (reader.folder / "tiffin/engines/architectures/smollm3.py").write_text(family)
    table = reader.folder / "tests/test_language_models.py"
    table.write_text(table.read_text().replace("NATIVE = {\n", "NATIVE = {\n" + row))
    printed = reader.run(command.strip() + " -v")
    assert "test_the_native_step[smollm3] PASSED" in printed and "test_described_decoders[smollm3] PASSED" in printed


def test_the_settings_reference_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run `make docs`"
    unlisted = {name for name in Settings.model_fields if f"| `{name.upper()}`" not in reference.page()}
    assert unlisted == {"tiffin_run_dir", "tiffin_started_in", "tiffin_triton_failure"}  # our own processes set these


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
