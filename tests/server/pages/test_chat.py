"""The playground's chat is used in a real browser."""

import json
import shlex

import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

from tests.helpers.completions import user
from tests.helpers.in_process import front
from tests.helpers.servers import call, frozen
from tests.helpers.vision_language import tiny_vision_language_model
from tests.support import Loaded, eventually

pytestmark = pytest.mark.slow


def fill(page, **values):
    for name, value in values.items():
        page.fill(f"[name={name}]", str(value))


def sent(page):
    """Returns the body of the last request, from its curl."""
    return json.loads(shlex.split(page.texts("#curl")[0])[-1])


def test_a_system_prompt_leads_the_chat(visit, chat_server, smol_reference):
    page = visit(chat_server)
    fill(page, system="You are a pirate.", message="Who are you?", temperature=0, max_tokens=12)
    assert page.send() == "" and page.in_view(".chat") and page.fits()
    wanted = smol_reference.text([{"role": "system", "content": "You are a pirate."}, *user("Who are you?")], 12)
    assert page.texts(".turn") == ["Who are you?", wanted] and wanted != smol_reference.text(user("Who are you?"), 12)
    assert page.send() == "Write something in “message” first." and len(page.texts(".turn")) == 2


def test_a_refusal_is_in_view_and_costs_no_draft(visit, chat_server):
    page = visit(chat_server)
    fill(page, message="A long story. " * 100, max_tokens=1)
    assert page.send() == ""
    page.one("#tools summary").click()  # The form is now taller than either screen.
    page.set_parameters("{}")
    fill(page, message="Hello", temperature=5)
    assert "temperature" in page.send() and page.in_view("#error")
    assert page.value("[name=message]") == "Hello" and len(page.texts(".turn")) == 2
    fill(page, temperature=1, tools="[")
    assert "tools is not valid JSON" in page.send() and page.in_view("#error")


def test_each_of_several_answers_has_a_bubble_and_one_goes_on(visit, chat_server):
    page = visit(chat_server)
    fill(page, temperature=1.5, max_tokens=8)
    page.set_parameters('{"n": 2, "seed": 3}')
    assert page.send() == ""
    whole = call(chat_server, sent(page) | {"stream": False}, "/v1/chat/completions").json
    first, second = (choice["message"]["content"] for choice in whole["choices"])
    assert page.texts(".choice .turn") == [first, second] and first != second
    page.all(".pick")[1].click()
    fill(page, message="Why?")
    assert page.send() == ""
    assert [each["content"] for each in sent(page)["messages"]] == ["Tell me a joke.", second, "Why?"]
    assert [each.is_enabled() for each in page.all(".pick input")] == [False, False, True, True]


def test_a_stream_is_followed_only_from_its_end(visit, chat_server):
    page = visit(chat_server)
    fill(page, message="Count on:\n" + "\n".join(map(str, range(40))), temperature=0)
    page.set_parameters('{"ignore_eos": true}')
    page.one("#send").click()
    pane = page.one("#answer")

    def left_below():
        code = "const pane = arguments[0]; return pane.scrollHeight - pane.scrollTop - pane.clientHeight"
        return page.driver.execute_script(code, pane)

    def grow():
        height = pane.get_property("scrollHeight")
        eventually(lambda: pane.get_property("scrollHeight") > height)

    def wheel(pixels):
        ActionChains(page.driver).scroll_from_origin(ScrollOrigin.from_element(pane), 0, pixels).perform()

    page.one(".content")
    grow()
    assert left_below() < 2 and page.in_view("#answer")
    wheel(-2000)
    eventually(lambda: pane.get_property("scrollTop") == 0)
    grow()
    assert pane.get_property("scrollTop") == 0
    with frozen(chat_server):
        eventually(lambda: wheel(2000) or left_below() < 2)
    grow()
    assert left_below() < 2
    page.one("#restart").click()
    assert page.answered() == "" and page.texts("#answer, #served") == ["", ""]


def test_a_model_that_reads_images_also_chats(visit, tmp_path):
    tiny_vision_language_model(tmp_path, "gemma3")
    with front(Loaded(tmp_path)) as server:
        page = visit(server)
        page.one("[name=file]")
        page.one("#chatting").click()
        fill(page, max_tokens=4)
        assert page.send() == "" and len(page.texts(".turn")) == 2
        page.one("#chatting").click()
        page.set_parameters('{"max_new_tokens": 2}')
        assert page.send() == "" and page.all("#answer .text") and not page.all(".turn")
