"""The playground is used in a real browser."""

import json
import os
import re
import subprocess
import sys

import httpx
import pytest
from selenium.webdriver import ActionChains, Keys
from transformers import pipeline

from tests.helpers import sentence_models
from tests.helpers.browser import MARKUP, Page
from tests.helpers.completions import user
from tests.helpers.files import MEDIA
from tests.helpers.in_process import front
from tests.helpers.jobs import echo_model
from tests.helpers.servers import KEY, call, frozen, get, serving
from tests.support import DETR, GPT2, MARCO, MINILM, NER, SQUAD, SST2, Loaded, close_to, eventually
from tiffin import samples

QUOTES = 'It\'s "lovely", $(touch pwned) `touch pwned` \\ 東京\nand !!'


def run_snippets(page, folder, **env):
    """Returns what the page's curl and its Python print."""
    commands = (["bash", "-c", page.texts("#curl")[0]], [sys.executable, "-c", page.texts("#python")[0]])
    return [subprocess.check_output(each, cwd=folder, env=os.environ | env, text=True) for each in commands]


def test_only_a_browser_gets_a_page_at_the_root(classifier):
    html = {"Accept": "text/html, */*"}
    page = httpx.get(classifier.url, headers=html | {"User-Agent": "Mozilla/5.0"})
    assert page.text == httpx.get(classifier.url + "/ui/", follow_redirects=True).text
    assert "default-src 'self'" in page.headers["Content-Security-Policy"]
    for probe in ({}, html | {"User-Agent": "Java/17"}, {"User-Agent": "Mozilla/5.0"}):
        assert httpx.get(classifier.url, headers=probe).text == "Ok"
    for name in ("__init__.py", "..%2Fapp.py", "playground.html"):
        assert httpx.get(f"{classifier.url}/ui/{name}").status_code == 404


def test_scores_are_bars_and_the_snippets_repeat_the_request(browser, classifier, tmp_path):
    page = Page(browser, classifier, "/")
    page.fill("[name=inputs]", QUOTES)
    page.set_parameters('{"top_k": null, "truncation": true}')
    assert page.send() == ""
    wanted = pipeline("text-classification", SST2, device="cpu")(QUOTES, top_k=None)
    assert page.texts(".bars span") == [each["label"] for each in wanted]
    assert list(map(float, page.texts(".bars b"))) == close_to([each["score"] for each in wanted])
    widths = [each.size["width"] for each in page.all(".bars i")]
    assert widths[0] / sum(widths) == pytest.approx(wanted[0]["score"], abs=0.01)

    by_curl, by_python = run_snippets(page, tmp_path)
    assert json.loads(by_curl) == json.loads(by_python.replace("'", '"')) == close_to(wanted)
    assert not list(tmp_path.iterdir())
    fetched = browser.execute_script("return performance.getEntriesByType('resource').map((each) => each.name)")
    assert fetched and all(url.startswith(classifier.url) for url in fetched) and page.complaints() == []


def test_a_mistake_is_shown_in_the_answers_place(browser, classifier):
    page = Page(browser, classifier)
    assert page.send() == "" and page.all(".bars")
    page.set_parameters('{"<b>": 1}')
    eventually(lambda: "function_to_apply" in page.texts("#names")[0])
    assert page.send().startswith("400: unknown parameter '<b>'") and not page.all(".bars, #error *")
    page.fill("#more", "{")
    assert "not valid JSON" in page.send()


def test_the_keyboard_is_enough_on_a_phone(browser, classifier):
    page = Page(browser, classifier, width=360)
    page.one("#send")
    ActionChains(browser).send_keys(Keys.TAB * 2, "Awful " + "x" * 300, Keys.TAB * 2, Keys.ENTER).perform()
    assert page.answered() == "" and page.texts(".bars span")
    assert "Awful xxx" in page.texts("#curl")[0] and browser.switch_to.active_element == page.one("#send")
    assert browser.execute_script("return [innerWidth, document.documentElement.scrollWidth]") == [360, 360]
    names = [each.accessible_name for each in page.all("main :is(button, textarea)") if each.is_displayed()]
    assert names and all(names)


def test_a_burst_shows_batching(browser, classifier):
    page = Page(browser, classifier)
    page.one("#burst")
    eventually(lambda: browser.execute_script("return document.querySelector('#charts i').style.height"))
    page.one("#burst").click()
    said = eventually(lambda: "passes" in (text := page.texts("#burst-result")[0]) and text)
    assert said.startswith("60 requests") and int(re.search(r"up to (\d+)", said)[1]) > 1
    eventually(lambda: all(float(x) > least for x, least in zip(page.texts("#charts b"), (1, 0, 0), strict=True)))


def test_a_request_and_a_burst_can_be_stopped(browser, classifier):
    page = Page(browser, classifier)
    assert page.send() == ""
    with frozen(classifier):
        page.one("#send").click()
        page.one("#stop").click()
        assert page.answered() == "" and page.texts("#answer, #served") == ["", "Stopped."]
        page.one("#burst").click()
        page.one("#burst").click()
        eventually(lambda: page.texts("#burst, #burst-result") == ["Send a burst", ""])
    assert page.send() == "" and page.texts(".bars span") == ["POSITIVE"]


def test_entities_are_highlighted_and_markup_stays_text(browser, loaded):
    text = f"🙂🙂 Tom saw {MARKUP} in New York."
    with front(loaded(NER)) as server:
        page = Page(browser, server)
        page.fill("[name=inputs]", text)
        assert page.send() == ""
    marks = [(each.get_property("textContent"), each.get_attribute("data-label")) for each in page.all("mark")]
    assert (marks[0], marks[-1]) == (("Tom", "PER"), ("New York", "LOC"))
    assert page.texts("#answer .text") == [text] and not page.all("main img, main script")


@pytest.mark.slow
def test_an_answer_is_highlighted_in_its_context(browser, loaded):
    with front(loaded(SQUAD)) as server:
        page = Page(browser, server)
        assert page.send() == ""
    assert (page.texts("mark"), page.texts("#answer .text")) == (["nectar"], ["Bees collect nectar."])


def test_boxes_are_drawn_where_the_model_says(browser, loaded):
    (wanted,) = pipeline("object-detection", DETR, device="cpu")(str(samples.FILES["image"].path))
    with front(loaded(DETR)) as server:
        page = Page(browser, server)
        assert page.send() == ""
        box, picture = page.one(".boxes div"), page.one(".boxes img").rect
    left, top = box.rect["x"] - picture["x"], box.rect["y"] - picture["y"]
    drawn = [left, top, left + box.rect["width"], top + box.rect["height"]]
    assert (box.text, drawn) == (wanted["label"], pytest.approx(list(wanted["box"].values()), abs=2))


def test_an_upload_gets_a_transcript(browser, transcriber, tmp_path):
    (file := tmp_path / '-it\'s, "a"; b.mp3').write_bytes((MEDIA / "station.mp3").read_bytes())
    wanted = call(transcriber, file.read_bytes()).json["text"].strip()
    page = Page(browser, transcriber)
    page.one("[name=file]").send_keys(str(file))
    assert page.send() == "" and page.texts("#answer .text") == [wanted]
    assert all(wanted[:20] in printed for printed in run_snippets(page, tmp_path))
    page.set_parameters('{"return_timestamps": true}')
    assert page.send() == "" and page.texts("#answer small")[0].startswith("0")
    assert all("timestamp" in printed for printed in run_snippets(page, tmp_path))
    assert page.one(".preview audio").get_property("duration") > 1 and page.complaints() == []


def test_images_and_sound_are_shown(browser, loaded, tiny):
    with front(loaded(tiny("stable_diffusion"))) as server:
        page = Page(browser, server)
        page.set_parameters('{"num_inference_steps": 2, "width": 40, "height": 24}')
        assert page.send() == ""
        assert eventually(lambda: page.one("#answer img").get_property("naturalWidth")) == 40
    with front(loaded(tiny("vits"))) as server:
        page = Page(browser, server)
        assert page.send() == "" and eventually(lambda: page.one("#answer audio").get_property("duration")) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "shown"),
    [
        ("segformer", ".gallery img"),
        ("clip", ".bars"),
        ("vilt", ".bars"),
        ("blip_captions", ".text"),
        ("swin2sr", "img"),
        ("tapas", ".text"),
        ((MINILM, "sentence-similarity"), ".bars"),
        ((GPT2,), ".text span"),
    ],
    ids=str,
)
def test_other_tasks_are_drawn(browser, loaded, tiny, model, shown):
    with front(loaded(tiny(model)) if isinstance(model, str) else loaded(*model)) as server:
        page = Page(browser, server)
        assert page.send() == "" and page.all(f"#answer {shown}")


def test_custom_code_gets_the_body_as_typed_and_its_answer_stays_text(browser, tmp_path):
    with front(Loaded(echo_model(tmp_path))) as server:
        page = Page(browser, server)
        page.fill("[name=body]", "[1]")
        assert page.send() == "The body must be a JSON object, in braces."
        page.fill("[name=body]", json.dumps({"inputs": 2**53 + 1}))
        assert page.send() == "" and all(str(2**53 + 1) in text for text in page.texts("#curl, #python"))
        page.fill("[name=body]", json.dumps({"inputs": MARKUP}))
        assert page.send() == ""
    assert json.loads(page.texts("#answer pre")[0]) == {"echo": MARKUP} and not page.all("main img, main script")


def test_the_page_follows_a_restart_with_another_model(browser, loaded):
    with front(loaded(SST2)) as server:
        page = Page(browser, server)
        page.one("#send")
    eventually(lambda: page.texts("#away") == ["The server does not answer."])
    with front(loaded(MINILM), int(server.url.rpartition(":")[2])):
        eventually(lambda: "sentence-embeddings" in "".join(page.texts("#about")))


@pytest.mark.parametrize("name", ["splade", "pylate", "saved_clip"])
def test_each_kind_of_vector_is_drawn(browser, tmp_path, name):
    model = Loaded(sentence_models.build(name, tmp_path), tiffin_engine="torch")
    wanted = model.ask("Tea, please")["embeddings"]
    with front(model) as server:
        page = Page(browser, server)
        page.fill("[name=inputs]", "Tea, please")
        assert page.send() == ""
        if name == "splade":
            largest = max(zip(wanted["values"], wanted["indices"], strict=True))[1]
            assert page.texts(".bars span")[0] == f"Dimension {largest}"
        elif name == "pylate":
            assert (len(page.all(".tokens div")), len(page.all(".tokens i"))) == (len(wanted), 16 * len(wanted))
        else:
            page.one("[name=file]").send_keys(str(samples.FILES["image"].path))
            assert page.send() == "" and len(page.all(".vector i")) == 8 and "clock.png" in page.texts("#curl")[0]
        assert page.complaints() == []


def test_it_asks_for_the_key_and_serves_each_of_several_models(browser, several, smol_reference, tmp_path):
    page = Page(browser, several, "/ui/")
    page.give_key("wrong")
    eventually(lambda: page.texts("#about") == ["That key was refused."])
    page.give_key(KEY)
    assert page.send() == "" and page.texts("#answer p")[0].startswith("384 numbers")
    assert KEY not in browser.page_source
    assert all("embeddings" in printed for printed in run_snippets(page, tmp_path, TIFFIN_API_KEY=KEY))

    page.choose_model("reranker")
    page.one("[name=query]")
    assert page.send() == "" and page.texts(".bars span") == ["Pandas eat bamboo.", "The zoo opened in 1932."]

    page.choose_model("chat")
    turns = []
    for message in (f"Repeat this: {MARKUP}", "And the capital of Italy?"):
        for name, value in {"message": message, "temperature": "0", "max_tokens": "24"}.items():
            page.fill(f"[name={name}]", value)
        page.one("[name=message]").send_keys(Keys.CONTROL, Keys.ENTER)
        assert page.answered() == ""
        turns += user(message)
        turns.append({"role": "assistant", "content": smol_reference.text(turns, 24)})
    assert page.texts(".turn") == [turn["content"] for turn in turns] and not page.all("main img, main script")
    assert len(browser.execute_script("return [...document.querySelector('.turn span').childNodes].map(() => 0)")) > 3
    assert all("data: [DONE]" in printed for printed in run_snippets(page, tmp_path, TIFFIN_API_KEY=KEY))


@pytest.mark.slow
def test_a_name_is_one_highlight(visit, loaded):
    text = "Zoë Müller and Søren 🎉 met Chloé at Nestlé."
    tag = pipeline("token-classification", NER, device="cpu")
    wanted = tag(text, aggregation_strategy="first")
    with front(loaded(NER)) as server:
        page = visit(server)
        page.fill("[name=inputs]", text)
        assert page.send() == ""
        assert page.texts("mark") == [text[each["start"] : each["end"]] for each in wanted] and len(wanted) == 4
        assert page.texts(".bars span") == [f"{each['word']} · {each['entity_group']}" for each in wanted]
        page.fill("[name=aggregation_strategy]", "none")
        assert page.send() == "" and page.texts("mark") == [text[each["start"] : each["end"]] for each in tag(text)]


def posts(page):
    """Returns how many requests for the model have been answered since the page opened."""
    fetched = page.driver.execute_script("return performance.getEntriesByType('resource').map((each) => each.name)")
    return sum(url.endswith("/predict") for url in fetched)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "names"), [(NER, ["inputs"]), (SQUAD, ["question", "context"]), (MARCO, ["texts"])])
def test_a_blank_input_is_asked_for(visit, loaded, model, names):
    with front(loaded(model)) as server:
        page = visit(server)
        assert page.send() == ""
        for name in names:
            page.fill(f"[name={name}]", " \n")
            assert page.send() == f"Write something in “{name}” first." and page.in_view("#error")
            assert page.texts("#answer, #served") == ["", ""]
            assert page.driver.switch_to.active_element == page.one(f"[name={name}]")
            page.fill(f"[name={name}]", "Tea")
        assert posts(page) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("server", "wanted", "other"), [("image_classifier", "an image", "audio"), ("transcriber", "a recording", "image")]
)
def test_a_file_of_another_kind_is_named(request, visit, tmp_path, server, wanted, other):
    page = visit(request.getfixturevalue(server))
    for name in ("notes.txt", "notes.json", "notes"):
        (tmp_path / name).write_text("Buy milk, and eggs!")
    for file in (tmp_path / "notes.txt", tmp_path / "notes.json", samples.FILES[other].path):
        page.one("[name=file]").send_keys(str(file))
        assert page.texts(".preview") == [page.send()] == [f"{file.name} is not {wanted}."] and page.in_view("#error")
    (tmp_path / "none.png").touch()
    page.one("[name=file]").send_keys(str(tmp_path / "none.png"))
    assert page.send() == "none.png is empty." and posts(page) == 0

    # Where the name says nothing, the server looks inside.
    page.one("[name=file]").send_keys(str(tmp_path / "notes"))
    assert page.send().startswith("400") and "base64" not in page.texts("#error")[0]
    (tmp_path / "good").write_bytes(samples.FILES["image" if other == "audio" else "audio"].path.read_bytes())
    page.one("[name=file]").send_keys(str(tmp_path / "good"))
    assert page.send() == ""


@pytest.mark.slow
def test_the_last_answer_goes_while_the_next_is_awaited(visit, transcriber):
    page = visit(transcriber)
    assert page.send() == ""
    (first,) = page.texts("#answer .text")
    page.one("[name=file]").send_keys(str(MEDIA / "station.mp3"))
    with frozen(transcriber):
        page.one("#send").click()
        assert page.texts("#answer, #served") == ["", "Waiting for the answer…"] and not page.all("#raw:not([hidden])")
        assert page.in_view("#served") and page.in_view("#stop")
    assert page.answered() == "" and page.texts("#answer .text") != [first] and page.in_view("#answer")


@pytest.fixture(scope="module")
def unbatched():
    with serving(SST2, TIFFIN_MAX_BATCH_SIZE="1") as server:
        yield server


@pytest.mark.slow
def test_a_burst_that_is_not_batched_claims_no_gain(visit, unbatched):
    page = visit(unbatched)
    page.one("#burst").click()
    said = eventually(lambda: "requests" in (text := page.texts("#burst-result")[0]) and text)
    assert said.endswith(get(unbatched, "/stats").json["summary"]) and "TIFFIN_MAX_BATCH_SIZE" in said
    assert " ms" not in said


@pytest.mark.slow
def test_the_model_the_drafts_and_the_chat_are_kept(visit, several):
    page = visit(several)
    page.give_key(KEY)
    page.fill("[name=inputs]", "A draft to embed")
    page.choose_model("chat")
    drafts = {"[name=system]": "Be brief.", "[name=max_tokens]": "6", "[name=temperature]": "0"}
    for selector, text in drafts.items():
        page.fill(selector, text)
    assert page.send() == ""
    drafts["[name=message]"] = "And anoth"
    page.fill("[name=message]", "And anoth")
    page.set_parameters('{"seed": 7}')
    turns = page.texts(".turn")

    def assert_kept():
        assert {selector: page.value(selector) for selector in drafts} == drafts and page.value("#models") == "chat"
        assert page.texts(".turn") == turns and page.all("#more")[0].get_property("value") == '{"seed": 7}'

    for go_back in (page.driver.back, lambda: page.one("nav a").click()):
        page.one("header a").click()
        page.one(".opblock")
        go_back()
        assert_kept()
    page.driver.refresh()
    assert_kept()
    page.choose_model("embedder")
    assert page.value("[name=inputs]") == "A draft to embed" and not page.all(".turn")
    assert page.send() == ""
    page.choose_model("chat")
    assert_kept()
    assert page.send() == "" and turns[0] in page.texts("#curl")[0]
    turns = page.texts(".turn")
    assert len(turns) == 4

    # The first page in the tab's history has not seen the last turn.
    page.driver.back()
    page.one(".opblock")
    page.driver.back()
    eventually(lambda: page.texts(".turn") == turns)
    page.one("#restart").click()
    page.driver.refresh()
    assert page.one("#send") and not page.all(".turn")


@pytest.mark.slow
def test_a_burst_quotes_the_stats_of_its_own_model(browser, tmp_path):
    (models := tmp_path / "models.yaml").write_text(
        f"a: {MINILM}\nb: {{HF_MODEL_ID: {SST2}, TIFFIN_MAX_BATCH_SIZE: 1}}"
    )
    with serving("", TIFFIN_MODELS=str(models)) as server:
        page = Page(browser, server)
        page.one("#send")
        page.choose_model("b")
        page.one("#burst").click()
        said = eventually(lambda: "requests" in (text := page.texts("#burst-result")[0]) and text)
        assert said.endswith(get(server, "/models/b/stats").json["summary"]) and "Nothing is batched" in said
