"""The manual's commands run as they are printed."""

import json

import pyarrow.parquet
import pytest

from tests.helpers.manual import Reader, blocks
from tests.helpers.servers import call, get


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
def test_the_page_of_embeddings(reader):
    (reader.folder / "photos").mkdir()
    (reader.folder / "photos/clock.png").write_bytes((reader.folder / "tiffin/samples/clock.png").read_bytes())
    reader.follow(blocks("docs/embeddings.md"))
    (row,) = pyarrow.parquet.read_table(reader.folder / "vectors.parquet").to_pylist()
    assert len(row["output"]["embeddings"]) == 768


@pytest.mark.slow
def test_a_task_is_added_with_one_file(reader):
    (_, handler), (_, test), *commands = blocks("CONTRIBUTING.md")[:3]
    (reader.folder / "handlers/sentences.py").write_text(handler)
    (reader.folder / "tests/models/test_sentences.py").write_text(test)
    assert "1 passed" in reader.run("python -m pytest tests/models/test_sentences.py")
    reader.follow(commands)

    body = get(reader.server, "/docs.json").json["paths"]["/"]["post"]["requestBody"]["content"]["application/json"]
    assert "threshold" in body["schema"]["properties"]["parameters"]["properties"]
    assert [each["label"] for each in call(reader.server, body["example"]).json] == ["POSITIVE", "NEGATIVE"]
    assert "as sentence-classification" in reader.run("tiffin bench localhost:3000 --clients 1 --seconds 0.1")


@pytest.mark.slow
def test_a_family_is_added_with_one_file(reader):
    (_, family), (_, row), (_, command) = blocks("CONTRIBUTING.md")[3:6]
    (reader.folder / "tiffin/engines/architectures/smollm3.py").write_text(family)
    table = reader.folder / "tests/helpers/families.py"
    table.write_text(table.read_text().replace("NATIVE = {\n", "NATIVE = {\n" + row))
    printed = reader.run(command.strip() + " -v")
    assert "test_the_native_step[smollm3] PASSED" in printed and "test_described_decoders[smollm3] PASSED" in printed
