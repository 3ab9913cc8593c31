"""The API reference is used in a real browser."""

import json
import os
import subprocess

import pytest

from tests.helpers.browser import Page
from tests.helpers.completions import user
from tests.helpers.files import MEDIA
from tests.helpers.scripted import scripted_model
from tests.helpers.servers import KEY, call, get, serving
from tests.support import MARCO, MINILM, eventually


def open_route(page, path):
    """Opens a POST route's form, and returns the selector of its part of the page."""
    part = f'.opblock-post:has([data-path="{path}"]) '
    page.one(part + ".opblock-summary-control").click()
    page.one(part + ".try-out__btn").click()
    return part


def execute(page, part):
    """Returns the status and the body that are shown."""
    page.one(part + ".execute").click()
    answer = part + ".live-responses-table tbody "
    return page.one(answer + ".response-col_status").text, page.texts(answer + ".microlight")[0]


@pytest.mark.slow
def test_the_reference_shows_the_routes_though_the_model_cannot_load(browser, tmp_path):
    with serving("", TIFFIN_MODELS=str(tmp_path / "none")) as server:
        page = Page(browser, server, "/docs")
        assert page.one(".opblock-summary") and eventually(lambda: "could not be loaded" in page.texts("#about")[0])


def test_the_reference_runs_its_example_with_the_key(browser, several):
    assert get(several, "/info?model=embedder").status == 200  # Else the page is drawn twice.
    page = Page(browser, several, "/docs")
    page.give_key(KEY)
    page.one(".opblock-summary-control").click()
    assert "sentence-embeddings" in page.one(".opblock-summary").text
    page.one(".try-out__btn").click()
    page.one(".execute").click()
    assert page.one(".live-responses-table tbody .response-col_status").text == "200"
    assert '"embeddings"' in page.one(".live-responses-table .microlight").text
    assert [each for each in page.complaints() if "401" not in each] == []


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/v1/audio/transcriptions", "/v1/audio/translations"])
def test_a_recordings_form_works_as_it_is_filled(visit, transcriber, path):
    wanted = call(transcriber, (MEDIA / "station.mp3").read_bytes()).json["text"].strip()
    page = visit(transcriber, "/docs")
    part = open_route(page, path)
    page.one(part + "[type=file]").send_keys(str(MEDIA / "station.mp3"))
    status, body = execute(page, part)
    assert status == "200" and json.loads(body)["text"][:20] == wanted[:20], body
    assert page.fits() and page.complaints() == []


@pytest.mark.slow
def test_each_chat_protocol_has_an_example_that_runs(visit, chat_server):
    page = visit(chat_server, "/docs")
    for path in ("/v1/chat/completions", "/v1/messages", "/v1/responses"):
        status, body = execute(page, open_route(page, path))
        assert status == "200" and '"role": "assistant"' in body, body

    part = '.opblock-tag-section:has([data-tag="For this model"]) .opblock-get:has([data-path="/v1/responses/{id}"]) '
    page.one(part + ".opblock-summary-control").click()
    page.one(part + ".try-out__btn").click()
    page.one(part + "input").send_keys(json.loads(body)["id"])
    assert json.loads(execute(page, part)[1]) == json.loads(body)
    assert page.fits() and page.complaints() == []


@pytest.mark.slow
def test_the_form_for_a_batchs_file_works_as_it_is_filled(visit, embedder, tmp_path):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": user("Hi")}}
    (file := tmp_path / "requests.jsonl").write_text(json.dumps(line))
    page = visit(embedder, "/docs")
    part = open_route(page, "/v1/files")
    page.one(part + "[type=file]").send_keys(str(file))
    status, body = execute(page, part)
    assert status == "200" and json.loads(body)["filename"] == file.name, body


@pytest.mark.slow
def test_the_key_is_never_shown_and_the_document_can_be_had(visit, several, tmp_path):
    assert get(several, "/info?model=embedder").status == 200
    page = visit(several, "/docs")
    page.give_key(KEY)
    part = open_route(page, "/embed")
    assert execute(page, part)[0] == "200"
    assert KEY not in page.driver.page_source and not page.all(".authorize") and page.fits()
    (curl,) = page.texts(part + ".curl")
    printed = subprocess.check_output(["bash", "-c", curl], env=os.environ | {"TIFFIN_API_KEY": KEY})
    assert len(json.loads(printed)[0]) == 384

    page.driver.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)})
    page.one("#source").click()
    saved = eventually(lambda: (tmp_path / "docs.json").exists() and (tmp_path / "docs.json").read_text())
    assert json.loads(saved) == get(several, "/docs.json").json


@pytest.mark.slow
def test_a_model_can_be_loaded_to_see_its_examples(visit, tiny_classifier):
    with serving("", TIFFIN_MODELS=f"{MINILM},{tiny_classifier}") as server:
        assert get(server, f"/info?model={MINILM}").status == 200
        page = visit(server, "/docs")
        assert page.one("#unloaded button").text == str(tiny_classifier) and page.fits()
        page.one("#unloaded button").click()
        eventually(lambda: not page.all("#unloaded button"))
        status, body = execute(page, open_route(page, f"/models{tiny_classifier}"))
        assert status == "200" and "label" in body


@pytest.mark.slow
def test_the_examples_work_before_their_models_are_loaded(visit, tmp_path):
    chats = [str(scripted_model(tmp_path / name)) for name in ("first", "second")]
    with serving("", TIFFIN_MODELS=",".join([MINILM, MARCO, *chats]), TIFFIN_ENGINE="torch") as server:
        assert get(server, f"/info?model={MINILM}").status == 200
        page = visit(server, "/docs")
        for path, key in {"/v1/chat/completions": "choices", "/v1/rerank": "results", "/v2/rerank": "results"}.items():
            status, body = execute(page, open_route(page, path))
            assert status == "200" and json.loads(body)[key], body


@pytest.mark.slow
def test_the_reference_under_a_models_path_calls_that_model(visit, several):
    assert get(several, "/info?model=reranker").status == 200
    page = visit(several, "/models/reranker/docs")
    page.give_key(KEY)
    status, body = execute(page, part := open_route(page, "/"))
    assert status == "200" and "score" in body and f"{several.url}/models/reranker/'" in page.texts(part + ".curl")[0]
    page.one("nav a").click()
    assert page.send() == "" and page.texts("#about")[0].startswith("reranker")
