"""`tiffin batch` answers rows with a real runner."""

import shutil

import pyarrow.parquet as pq
import pytest
import transformers
from sentence_transformers import CrossEncoder

from benchmarks.servers import ROOT
from tests.helpers.completions import user
from tests.helpers.jobs import jsonl, read_jsonl, request_line, table
from tests.support import MARCO, RESNET, SMOL, SST2, close_to


def test_a_spreadsheet_through_a_classifier(batch, tmp_path):
    texts = ["I love it", '=HYPERLINK("x") is awful', "long " * 600]
    rows = "".join(f'-{at};"{text.replace(chr(34), 2 * chr(34))}"\r\n' for at, text in enumerate(texts, 1))
    (tmp_path / "in.csv").write_text(f"Reviews\r\n@id;Text\r\n{rows}4;a;b\r\n", encoding="utf-8-sig")
    code, said = batch("in.csv", "out.csv", "--parameters", '{"truncation": true}', model=SST2)
    *good, bad = table(tmp_path / "out.csv")
    wanted = transformers.pipeline("text-classification", SST2, device="cpu")(texts, truncation=True)
    assert [{"label": x["output.label"], "score": float(x["output.score"])} for x in good] == close_to(wanted)
    assert [(x["@id"], x["Text"][:3], x["truncated"]) for x in good] == [
        ("-1", "I l", ""),
        ("-2", "'=H", ""),
        ("-3", "lon", "input"),
    ]
    assert "line 6 of the CSV has 3 cells" in bad["error"]
    assert code == 1 and "4 rows: 3 answered, 1 failed, 1 truncated" in said


@pytest.mark.slow
def test_a_folder_of_images(batch, tmp_path):
    (folder := tmp_path / "photos" / "old").mkdir(parents=True)
    photo = next((ROOT / "tests/recorded/media").glob("*.jpg"))
    shutil.copy(photo, folder / "A.JPG")
    for name in ("broken.png", "notes.txt", "._A.JPG"):
        (folder.parent / name).write_text("x")
    code, said = batch("photos", "out.parquet", "--parameters", '{"top_k": 2}', model=RESNET)
    broken, good = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert (code, broken["file"], good["file"], "Leaving out 1 files" in said) == (1, "broken.png", "old/A.JPG", True)
    assert good["output"] == close_to(transformers.pipeline(model=RESNET, device="cpu")(str(photo), top_k=2))
    assert "image" in broken["error"]


@pytest.mark.slow
def test_openais_lines_and_a_template(batch, tmp_path, smol_reference):
    chat = {"messages": user("Name a river."), "temperature": 0, "max_tokens": 6}
    lines = [
        request_line("a", "/v1/chat/completions", **chat),
        request_line("b", "/v1/chat/completions", stream=True, **chat),
    ]
    (tmp_path / "in.jsonl").write_text(jsonl([*lines, request_line("c", "/v1/other")]) + "{oops\n")
    assert batch("in.jsonl", "out.jsonl", model=SMOL)[0] == 1
    good, *bad = read_jsonl((tmp_path / "out.jsonl").read_text())
    wanted = smol_reference.text(chat["messages"], 6)
    assert (good["custom_id"], good["error"], good["response"]["status_code"]) == ("a", None, 200)
    assert good["response"]["body"]["choices"][0]["message"]["content"] == wanted
    for line, cause in zip(bad, ("cannot stream", "/v1/other", "line 4"), strict=True):
        assert (line["response"]["status_code"], line["response"]["body"], cause in line["error"]) == (400, None, True)

    (tmp_path / "in.csv").write_text("id,the thing\n1,river\n")
    options = ["--template", "Name a {the thing}.", "--chat", "--parameters", '{"max_new_tokens": 6}']
    assert batch("in.csv", "out.csv", *options, model=SMOL)[0] == 0
    assert table(tmp_path / "out.csv")[0]["output.generated_text"] == wanted


@pytest.mark.slow
def test_vllms_score_and_rerank_lines(batch, tmp_path):
    texts = ["Tea is a drink.", "Owls fly."]
    lines = [
        request_line("s", "/score", text_1="tea", text_2=texts),
        request_line("r", "/v2/rerank", query="tea", documents=texts),
    ]
    (tmp_path / "in.jsonl").write_text(jsonl(lines))
    assert batch("in.jsonl", "out.jsonl", model=MARCO)[0] == 0
    scored, ranked = (each["response"]["body"] for each in read_jsonl((tmp_path / "out.jsonl").read_text()))
    wanted = close_to(
        CrossEncoder(MARCO, device="cpu").predict([["tea", x] for x in texts], convert_to_tensor=True).sigmoid()
    )
    assert [x["score"] for x in scored["data"]] == wanted == [x["relevance_score"] for x in ranked["results"]]


def test_a_row_that_kills_the_model_fails_alone(batch, tmp_path):
    (tmp_path / "in.txt").write_text("a\ncrash\nbad\nb\n")
    assert batch("in.txt", "out.jsonl")[0] == 1
    a, crash, bad, b = read_jsonl((tmp_path / "out.jsonl").read_text())
    assert (a["output"], b["output"], "died" in crash["error"], bad["output"]) == (
        {"echo": "a"},
        {"echo": "b"},
        True,
        None,
    )
