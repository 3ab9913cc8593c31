"""Chat completions, responses and Anthropic's messages are translations of one request and one stream."""

import base64
import io
import json
import time

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from PIL import Image
from pydantic import BaseModel, TypeAdapter

from tests.helpers.completions import user
from tests.helpers.in_process import front
from tests.helpers.openai_client import client_of
from tests.helpers.scripted import FORECAST, GREETING, GREETING_THOUGHT, THOUGHT
from tests.helpers.servers import call
from tests.support import MINILM, SMOL, Loaded, close_to
from tiffin.bench.load import run_load
from tiffin.bench.streams import streamed
from tiffin.config.settings import Settings
from tiffin.front.protocols.generation import allowed_tools, function_tool
from tiffin.front.protocols.responses import store
from tiffin.jobs.calls import RouteCall

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "The weather.", "parameters": SCHEMA}
RESPONSES_TOOL = {"type": "function", **FUNCTION, "strict": True}
ANTHROPIC_TOOL = {"name": "weather", "description": "The weather.", "input_schema": SCHEMA}
OSLO = '{"city": "Oslo"}'


@pytest.fixture(scope="module")
def server(scripted):
    with front(scripted) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return client_of(server)


def events(server, body, path):
    """Returns a stream's events, each of which is named for its type."""
    frames = call(server, {**body, "stream": True}, path).body.decode().removesuffix("\n\n").split("\n\n")
    found = [json.loads(frame.partition("\ndata: ")[2]) for frame in frames]
    assert [frame.partition("\n")[0] for frame in frames] == [f"event: {each['type']}" for each in found]
    return found


def message(server, messages, **fields):
    return call(server, {"model": "any", "max_tokens": 50, "messages": messages, **fields}, "/v1/messages").json


def test_the_three_protocols_give_the_same_greedy_text_and_counts(loaded, smol_reference):
    turns = [*user("Hi"), {"role": "assistant", "content": "Hello."}, *user("What is the capital of Italy?")]
    chat = [{"role": "system", "content": "Be brief."}, *turns]
    wanted = (smol_reference.text(chat, 6), len(smol_reference.ids(chat)), 6)
    with front(loaded(SMOL)) as server:
        client = client_of(server)
        first = client.chat.completions.create(model="m", messages=chat, temperature=0, max_tokens=6)
        assert (first.choices[0].message.content, first.usage.prompt_tokens, first.usage.completion_tokens) == wanted
        asked = {"model": "m", "instructions": "Be brief.", "input": turns}
        second = client.responses.create(**asked, temperature=0, max_output_tokens=6, top_logprobs=2)
        assert (second.output_text, second.usage.input_tokens, second.usage.output_tokens) == wanted
        assert (second.status, second.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert "".join(each.token for each in second.output[0].content[0].logprobs) == wanted[0]
        third = message(server, turns, system="Be brief.", temperature=0, max_tokens=6)
        assert (third["content"][0]["text"], *third["usage"].values(), third["stop_reason"]) == (*wanted, "max_tokens")

        assert client.responses.input_tokens.count(**asked).input_tokens == wanted[1]
        counted = call(server, {"messages": turns, "system": "Be brief."}, "/v1/messages/count_tokens")
        assert counted.json == {"input_tokens": wanted[1]}
        assert call(server, {"messages": chat}, "/tokenize").json["tokens"] == smol_reference.ids(chat)

        begun = [*user("Count."), {"role": "assistant", "content": "One, two,"}]
        ids = smol_reference.tokenizer.apply_chat_template(begun, continue_final_message=True, return_dict=True)
        before, _, _ = smol_reference.text(ids["input_ids"], 4).partition(",")
        stopped = message(server, begun, temperature=0, stop_sequences=[","])
        assert (stopped["content"][0]["text"], stopped["stop_reason"], stopped["stop_sequence"]) == (
            before,
            "stop_sequence",
            ",",
        )


def test_an_image_is_the_same_in_each_protocol(tiny):
    def said(colour):
        Image.new("RGB", (40, 30), colour).save(file := io.BytesIO(), "PNG")
        data = base64.b64encode(file.getvalue()).decode()
        url, source = f"data:image/png;base64,{data}", {"type": "base64", "media_type": "image/png", "data": data}
        text, greedy = {"type": "text", "text": "Name it."}, {"model": "m", "temperature": 0}
        turns = user([{"type": "image_url", "image_url": {"url": url}}, text])
        first = client.chat.completions.create(messages=turns, max_tokens=6, logprobs=True, **greedy)
        turns = user([{"type": "input_image", "image_url": url}, text | {"type": "input_text"}])
        second = client.responses.create(input=turns, max_output_tokens=6, top_logprobs=1, **greedy)
        third = message(server, user([{"type": "image", "source": source}, text]), max_tokens=6, **greedy)
        assert first.choices[0].message.content == second.output_text == third["content"][0]["text"]
        assert first.usage.prompt_tokens == second.usage.input_tokens == third["usage"]["input_tokens"]
        scores = [each.logprob for each in first.choices[0].logprobs.content]
        assert [each.logprob for each in second.output[0].content[0].logprobs] == close_to(scores, 1e-4)
        return scores

    with front(Loaded(tiny("llava"))) as server:
        client = client_of(server)
        assert said("red") != close_to(said("blue"), 1e-4)


def test_a_round_of_tools_is_one_prompt_in_each_protocol(server, client):
    tools = [{"type": "function", "function": FUNCTION}]
    with client.chat.completions.stream(model="m", messages=user("Oslo?"), tools=tools, temperature=0) as stream:
        deltas = [each.arguments_delta for each in stream if each.type == "tool_calls.function.arguments.delta"]
        said = stream.get_final_completion().choices[0].message
    assert (said.reasoning_content, "".join(deltas), len(deltas) > 2) == (THOUGHT, OSLO, True)
    result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "12"}
    first = client.chat.completions.create(model="m", messages=[*user("Oslo?"), said.model_dump(), result], tools=tools)

    asked = client.responses.create(model="m", input="Oslo?", tools=[RESPONSES_TOOL, {"type": "web_search"}])
    thought, made = asked.output
    assert (thought.content[0].text, made.name, made.arguments, len(asked.tools)) == (THOUGHT, "weather", OSLO, 1)
    assert asked.usage.output_tokens_details.reasoning_tokens == 4
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "12"}
    references = [{"type": "item_reference", "id": each.id} for each in asked.output]
    for given in (
        {"input": [result], "previous_response_id": asked.id},
        {"input": [*user("Oslo?"), *asked.output, result]},
        {"input": [*user("Oslo?"), *references, result]},
    ):
        second = client.responses.create(model="m", tools=[RESPONSES_TOOL], **given)
        assert (json.loads(second.output_text), second.usage.input_tokens) == (FORECAST, first.usage.prompt_tokens)

    asked = message(server, user("Oslo?"), tools=[ANTHROPIC_TOOL, {"type": "web_search_20250305", "name": "search"}])
    thought, made = asked["content"]
    assert (thought["thinking"], made["input"], asked["stop_reason"]) == (THOUGHT, {"city": "Oslo"}, "tool_use")
    result = user([{"type": "tool_result", "tool_use_id": made["id"], "content": "12"}])
    turns = [*user("Oslo?"), {"role": "assistant", "content": asked["content"]}, *result]
    third = message(server, turns, tools=[ANTHROPIC_TOOL])
    assert (json.loads(third["content"][0]["text"]), third["usage"]["input_tokens"]) == (
        FORECAST,
        first.usage.prompt_tokens,
    )


@pytest.mark.parametrize(
    ("tools", "limit"), [([], 50), ([RESPONSES_TOOL], 50), ([RESPONSES_TOOL], 10), ([RESPONSES_TOOL], 1)]
)
def test_a_responses_events_fit_openais_types_and_build_the_whole(server, tools, limit):
    body = {"input": "Hi", "tools": tools, "max_output_tokens": limit}
    found = [TypeAdapter(ResponseStreamEvent).validate_python(each) for each in events(server, body, "/v1/responses")]
    assert [each.sequence_number for each in found] == list(range(len(found)))
    ending = "response.completed" if limit == 50 else "response.incomplete"
    assert [found[0].type, found[1].type, found[-1].type] == ["response.created", "response.in_progress", ending]
    whole, last = Response.model_validate(call(server, body, "/v1/responses").json), found[-1].response
    assert [each.item for each in found if each.type == "response.output_item.done"] == last.output
    assert (last.usage, last.output[-1].status) == (whole.usage, ending.removeprefix("response."))
    for at, item in enumerate(whole.output):
        text = "".join(each.delta for each in found if each.type.endswith(".delta") and each.output_index == at)
        assert text == (item.arguments if item.type == "function_call" else item.content[0].text)


def test_a_typed_response_and_a_function_in_a_namespace(client):
    class Place(BaseModel):
        city: str
        degrees: int

    result = {"type": "function_call_output", "call_id": "a", "output": "12"}
    with client.responses.stream(model="m", input=[*user("Hi"), result], text_format=Place) as stream:
        assert stream.get_final_response().output_parsed == Place(**FORECAST)
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": [{"type": "function", "name": "look"}]}]
    options = {"tools": tools, "tool_choice": "required", "reasoning": {"effort": "none"}, "temperature": 0}
    (made,) = client.responses.create(model="m", input="Hi", **options).output
    assert (made.namespace, made.name, made.arguments) == ("sky", "look", "{}")


def test_anthropics_events(server):
    found = events(server, {"messages": user("Hi"), "max_tokens": 50, "tools": [ANTHROPIC_TOOL]}, "/v1/messages")
    block = ["content_block_start", "content_block_stop"]
    others = [each["type"] for each in found if each["type"] != "content_block_delta"]
    assert others == ["message_start", *block, *block, "message_delta", "message_stop"]
    deltas = [each["delta"] for each in found if each["type"] == "content_block_delta"]
    assert ["".join(each.get(key, "") for each in deltas) for key in ("thinking", "partial_json")] == [THOUGHT, OSLO]
    assert found[0]["message"]["usage"]["input_tokens"] == found[-2]["usage"]["input_tokens"] > 0


def test_anthropics_options(server):
    def said(**fields):
        return [
            each.get("thinking", each.get("text", each.get("input")))
            for each in message(server, user("Hi"), **fields)["content"]
        ]

    assert said() == said(thinking={"type": "adaptive"}) == [GREETING_THOUGHT, GREETING]
    assert said(thinking={"type": "disabled"}) == [GREETING]
    assert said(thinking={"type": "adaptive", "display": "omitted"}) == ["", GREETING]
    assert said(tools=[ANTHROPIC_TOOL], thinking={"type": "enabled", "budget_tokens": 1}) == [
        "I need",
        {"city": "Oslo"},
    ]
    assert said(tools=[ANTHROPIC_TOOL], max_tokens=10) == [THOUGHT, {"INVALID_JSON": '{"city": "Os'}]
    assert said(tools=[ANTHROPIC_TOOL], tool_choice={"type": "none"}) == [GREETING_THOUGHT, GREETING]
    assert said(max_tokens=0) == []
    shape = {"format": {"type": "json_schema", "schema": {"const": [1]}}}
    assert said(output_config=shape, thinking={"type": "disabled"}) == ["[1]"]


@pytest.mark.parametrize("content", ["", [], [{"type": "text", "text": ""}]])
def test_an_empty_last_message_of_the_assistants_is_no_beginning(server, content):
    answer = message(server, [*user("Hi"), {"role": "assistant", "content": content}])
    assert answer["content"] == message(server, user("Hi"))["content"]


def test_many_allowed_tools_are_matched_in_linear_time():
    class Name(str):
        comparisons = 0
        __hash__ = str.__hash__

        def __eq__(self, other):
            Name.comparisons += 1
            return str.__eq__(self, other)

    tools = [function_tool(Name(at)) for at in range(1000)]
    assert allowed_tools(tools, [Name(at) for at in range(500, 1000)]) == tools[500:]
    assert Name.comparisons <= 2000


def test_bench_times_the_tokens_of_responses(server, client):
    rows = [streamed(RouteCall("/v1/responses", b'{"input": "Hi"}'))]
    outcome = run_load(server.url, iter(rows), clients=1, seconds=60)
    assert outcome.tokens == client.responses.create(model="m", input="Hi").usage.output_tokens
    assert json.loads(rows[0].body)["store"] is False


def test_chat_options_of_todays_clients(client):
    def said(messages=None, **fields):
        answer = client.chat.completions.create(model="m", messages=messages or user("Hi"), extra_body=fields)
        return answer.choices[0].message

    assert said(reasoning_effort="low", verbosity="low", prompt_cache_options={"ttl": "30m"}).content == GREETING
    assert not hasattr(said(include_reasoning=False), "reasoning_content")
    tools = [{"type": "function", "function": each} for each in (FUNCTION, {"name": "clock"})]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    assert said(tools=tools, tool_choice=choice, reasoning_effort="none").tool_calls[0].function.name == "clock"
    any_object = {"type": "json_schema", "json_schema": {"name": "a"}}
    assert (
        json.loads(said([*user("Hi"), {"role": "tool", "content": "12"}], response_format=any_object).content)
        == FORECAST
    )
    with pytest.raises(openai.BadRequestError) as caught:
        said(user("x" * 9000))
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("path", "fields", "status", "cause"),
    [
        ("responses", {"tools": [{"type": "web_search"}], "tool_choice": "required"}, 400, "web_search"),
        ("responses", {"tools": [RESPONSES_TOOL], "tool_choice": {"type": "file_search"}}, 400, "file_search"),
        ("responses", {"tools": [{"type": "custom", "name": "patch"}]}, 400, "patch"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, 400, "input[0].content[0]"),
        ("responses", {"input": [{"type": "function_call", "name": "a"}]}, 400, "input[0].arguments"),
        ("responses", {"tools": [{"type": "web_search"}, FUNCTION]}, 400, "tools[1].type"),
        ("responses", {"tools": [{"type": "namespace", "name": "n" * 127, "tools": []}]}, 400, "tools[0].name"),
        ("responses", {"input": [{"type": None, "id": "msg_1"}]}, 404, "msg_1"),
        ("messages", {"tools": [{"type": "function", "function": FUNCTION}]}, 400, "input_schema"),
        ("responses", {"input": []}, 400, "at least one"),
        ("responses", {"background": True}, 400, "background"),
        ("responses", {"previous_response_id": "resp_1"}, 404, "resp_1"),
        ("responses", {"input": [{"type": "item_reference", "id": "msg_1"}]}, 404, "msg_1"),
        ("messages", {"max_tokens": None}, 400, "max_tokens"),
        ("messages", {"messages": user("x" * 9000)}, 400, "prompt is too long"),
        ("messages", {"messages": user([{"type": "document", "source": {"type": "base64"}}])}, 400, "document"),
        ("messages", {"tools": [{"type": "bash_1", "name": "b"}], "tool_choice": {"type": "any"}}, 400, "bash_1"),
        ("messages", {"thread": {"type": "create"}}, 400, "no threads"),
        ("messages/batches", {}, 404, "no route"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_mistake_is_named_in_the_protocols_own_error(server, path, fields, status, cause, stream):
    body = {"input": "Hi"} if path == "responses" else {"messages": user("Hi"), "max_tokens": 5}
    answer = call(server, body | fields | {"stream": stream}, f"/v1/{path}")
    assert (answer.status, answer.json.get("type")) == (status, None if path == "responses" else "error")
    assert cause in answer.json["error"]["message"]


def test_a_stored_response_is_read_continued_and_deleted(client):
    with client.responses.stream(model="m", input="Hi", instructions="Forget this.") as stream:
        first = stream.get_final_response()
    assert client.responses.retrieve(first.id).output_text == GREETING
    second = client.responses.create(model="m", input="Again", previous_response_id=first.id)
    assert client.responses.delete(first.id) is None
    said = {"role": "assistant", "content": GREETING, "reasoning_content": GREETING_THOUGHT}
    chat = client.chat.completions.create(model="m", messages=[*user("Hi"), said, *user("Again"), said, *user("More")])
    third = client.responses.create(model="m", input="More", previous_response_id=second.id, store=False)
    assert third.usage.input_tokens == chat.usage.prompt_tokens
    for gone in (first, third):
        with pytest.raises(openai.NotFoundError, match=gone.id):
            client.responses.create(model="m", input="Hi", previous_response_id=gone.id)


def test_the_store_is_bounded_and_belongs_to_a_key(tmp_path, monkeypatch):
    own, twin, other = (
        store.ResponseStore(Settings(tiffin_data_dir=tmp_path, tiffin_api_key=key * 16)) for key in "aab"
    )
    monkeypatch.setattr(store, "MAX_STORED_BYTES", 100_000)
    for number in range(200):
        assert own.add({"id": str(number), "output": ["b"]}, ["a" * 9_950])
    assert [number for number in range(200) if twin.response(str(number))] == list(range(190, 200))
    assert (tmp_path / "responses.sqlite").stat().st_size < 200_000
    assert twin.conversation("199") == ["a" * 9_950, "b"]
    assert (other.response("199"), other.conversation("199"), other.delete("199")) == (None, None, False)
    assert not own.add({"id": "large"}, ["a" * 30_000])
    later = time.time() + store.RETENTION_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert own.response("199") is None


@pytest.mark.parametrize("name", [SMOL, MINILM])
def test_vllms_tokenize_and_detokenize(loaded, name):
    from transformers import AutoTokenizer

    tokenizer, text = AutoTokenizer.from_pretrained(name), "Zoë's tea, 2 cups."
    ids = tokenizer(text)["input_ids"]
    with front(loaded(name)) as server:
        found = call(server, {"prompt": text, "return_token_strs": True}, "/tokenize").json
        spelled, limit = tokenizer.convert_ids_to_tokens(ids), 8192 if name == SMOL else 256
        assert found == {"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": spelled}
        assert [each["id"] for each in call(server, {"inputs": text}, "/tokenize").json[0]] == ids
        decoded = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        assert call(server, {"tokens": ids}, "/detokenize").json == {"prompt": decoded}
        assert {call(server, {"tokens": [wrong]}, "/detokenize").status for wrong in (-1, 2**40)} == {400}
        assert call(server, {}, "/tokenize").status == 400
