"""The playground's chat is used in a real browser."""

import json
import shlex

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

from tests.helpers.browser import MARKUP
from tests.helpers.completions import user
from tests.helpers.in_process import front
from tests.helpers.scripted import FORECAST, GREETING, GREETING_THOUGHT, THOUGHT, scripted_model
from tests.helpers.servers import call, frozen
from tests.helpers.vision_language import tiny_vision_language_model
from tests.support import Loaded, eventually

pytestmark = pytest.mark.slow

WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return Loaded(scripted_model(tmp_path_factory.mktemp("scripted")), tiffin_engine="torch")


@pytest.fixture
def agent(visit, scripted):
    """This is the page of a model that reasons and calls tools."""
    with front(scripted) as server:
        yield visit(server)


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
    eventually(lambda: wheel(-2000) or pane.get_property("scrollTop") == 0)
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


def offer_weather(page):
    page.one("#tools summary").click()
    fill(page, tools=json.dumps([WEATHER]), temperature=0)


def test_reasoning_is_folded_above_the_answer(agent):
    fill(agent, temperature=0)
    assert agent.send() == "" and agent.texts(".content") == [GREETING]
    assert agent.texts(".reasoning p") == [GREETING_THOUGHT] and GREETING_THOUGHT not in agent.one("#answer").text
    agent.one(".reasoning summary").click()
    assert agent.one(".reasoning p").text == GREETING_THOUGHT and agent.fits()

    fill(agent, message="Again")
    agent.set_parameters('{"chat_template_kwargs": {"enable_thinking": false}}')
    assert agent.send() == "" and agent.texts(".content") == [GREETING] * 2 and len(agent.all(".reasoning")) == 1
    assert sent(agent)["messages"][1] == {
        "role": "assistant",
        "content": GREETING,
        "reasoning_content": GREETING_THOUGHT,
    }
    assert agent.complaints() == []


def test_a_call_is_shown_and_its_result_goes_back(agent):
    offer_weather(agent)
    assert agent.send() == "" and agent.texts(".reasoning p, .call b") == [THOUGHT, "weather"]
    assert json.loads(agent.texts(".call pre")[0]) == {"city": "Oslo"} and agent.in_view(".results") and agent.fits()
    agent.one(".results").click()
    assert agent.answered() == "Write the result of each call first." and agent.in_view(".call textarea")
    agent.driver.switch_to.active_element.send_keys(MARKUP)

    agent.driver.refresh()
    assert agent.value(".call textarea") == MARKUP
    agent.one(".call textarea").send_keys(Keys.CONTROL, Keys.ENTER)
    assert agent.answered() == "" and json.loads(agent.texts(".content")[-1]) == FORECAST
    _, asked, result = sent(agent)["messages"]
    (made,) = asked["tool_calls"]
    assert made["function"] == {"name": "weather", "arguments": agent.texts(".call pre")[0]}
    assert result == {"role": "tool", "tool_call_id": made["id"], "content": MARKUP}
    assert not agent.one(".call textarea").is_enabled() and not any(x.is_displayed() for x in agent.all(".results"))
    assert not agent.all("main img, main script") and agent.complaints() == []


@pytest.mark.parametrize("limit", [2, 10, 50], ids=["in the reasoning", "in the call", "with no result"])
def test_the_chat_goes_on_after_a_turn_that_was_left_open(agent, limit):
    offer_weather(agent)
    fill(agent, max_tokens=limit)
    assert agent.send() == "" and ("token limit" in agent.texts("#served")[0]) == (limit < 50)
    assert ("incomplete" in agent.texts("#answer")[0]) == (limit == 10)
    fill(agent, message="Never mind", tools="", max_tokens="")
    assert agent.send() == "" and agent.texts(".content")[-1] == GREETING
    assert [each["role"] for each in sent(agent)["messages"]] == ["user", "assistant", "user"]
    assert "tool_calls" not in sent(agent)["messages"][1]


def test_the_example_tool_is_accepted(agent):
    agent.one("#tools summary").click()
    agent.one("#example-tool").click()
    assert agent.send() == "" and sent(agent)["tools"][0]["function"]["name"] == "get_weather"
