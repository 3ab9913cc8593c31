"""The real clients call a real server of a language model."""

import json
import math
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from huggingface_hub import InferenceClient
from pydantic import BaseModel, Field

from tests.helpers.completions import user
from tests.helpers.openai_client import client_of, complete
from tests.helpers.servers import call, frozen, get, metric, processes, send, serving
from tests.support import GPT2, SMOL, close_to, eventually

ITALY = user("What is the capital of Italy?")
ENDLESS = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "$defs": {"city": {"enum": ["Rome", "Oslo"]}},
            "properties": {"city": {"$ref": "#/$defs/city"}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}


@pytest.fixture(scope="module")
def client(chat_server):
    return client_of(chat_server)


def chat(client, messages=ITALY, **options):
    return client.chat.completions.create(**{"model": "any", "messages": messages, "temperature": 0, **options})


def streamed(client, messages=ITALY, **options):
    with client.chat.completions.stream(model="any", messages=messages, **{"temperature": 0, **options}) as stream:
        stream.until_done()
        return stream.current_completion_snapshot


def test_a_chat(client, chat_server, smol_reference):
    answer, wanted = chat(client, user="me"), smol_reference.tokens(ITALY, 50)
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason) == (smol_reference.text(ITALY, 50), "stop")
    counts = (len(smol_reference.ids(ITALY)), len(wanted))
    assert (answer.model, answer.usage.prompt_tokens, answer.usage.completion_tokens) == (SMOL, *counts)
    assert answer.usage.total_tokens == sum(counts)
    parts = chat(client, user([{"type": "text", "text": ITALY[0]["content"]}]))
    assert (parts.choices, parts.usage.prompt_tokens_details.cached_tokens) == (answer.choices, 0)
    assert chat(client, max_completion_tokens=2).choices[0].finish_reason == "length"
    assert get(chat_server, "/info").json["generation_path"] == "native"


def test_cached_tokens_tell_only_of_ones_own_prompts(client):
    def cached(**keys):
        return chat(client, max_tokens=1, extra_body=keys).usage.prompt_tokens_details.cached_tokens

    parts = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"prompt_cache_key": "a"}]
    parts.append({"cache_salt": "b", "prompt_cache_key": "a"})
    assert [[cached(**keys), cached(**keys)] for keys in parts] == [[0, 0], *[[0, 32]] * 4]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stop": ["pital of It", "never"]},
        {"temperature": 2, "seed": 3, "n": 3, "logprobs": True, "top_logprobs": 2},
        {"messages": user("Repeat: 東京 🙂 é"), "logit_bias": {"2": -100}},
    ],
)
def test_a_stream_joins_to_the_whole(client, options):
    def said(answer):
        choices = [
            (each.message.content or "", each.finish_reason, each.logprobs and each.logprobs.model_dump()["content"])
            for each in answer.choices
        ]
        return choices, answer.usage.total_tokens

    whole = chat(client, max_tokens=20, **options)
    pieces = list(chat(client, max_tokens=20, stream=True, stream_options={"include_usage": True}, **options))
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for piece in pieces:
        state.handle_chunk(piece)
    assert said(state.current_completion_snapshot) == said(whole)
    assert len({each.message.content for each in whole.choices}) == options.get("n", 1)
    assert "stop" not in options or whole.choices[0].message.content == "The ca"


def test_completions(client, smol_reference):
    prompts = ["The three primary colours are", "One, two,"]
    answer = complete(client, prompts, n=2)
    assert [each.text for each in answer.choices] == [smol_reference.text(x, 16) for x in prompts for _ in range(2)]
    assert answer.usage.prompt_tokens == sum(len(smol_reference.ids(each)) for each in prompts)
    pieces = complete(client, smol_reference.ids(prompts[1]), stream=True, echo=True)
    assert "".join(each.choices[0].text for each in pieces) == prompts[1] + answer.choices[2].text


def test_logprobs(client, smol_reference):
    text = "Zoë went to 東京 and"
    ids = smol_reference.ids(text)
    wanted = smol_reference.logprobs(ids)
    scored = complete(client, text, max_tokens=0, echo=True, logprobs=1).choices[0]
    assert scored.text == text
    assert scored.logprobs.token_logprobs == [None, *close_to(wanted[range(len(ids) - 1), ids[1:]])]
    assert text[scored.logprobs.text_offset[-1] :] == scored.logprobs.tokens[-1] == " and"

    choice = chat(client, logprobs=True, top_logprobs=3).choices[0]
    best = smol_reference.logprobs(smol_reference.ids(ITALY))[-1].topk(3)
    first = choice.logprobs.content[0]
    assert [each.logprob for each in first.top_logprobs] == close_to(best.values)
    assert [each.token for each in first.top_logprobs] == smol_reference.tokenizer.batch_decode(best.indices[:, None])
    assert b"".join(bytes(each.bytes) for each in choice.logprobs.content).decode() == choice.message.content


def test_a_schema_is_enforced(client):
    class Place(BaseModel):
        city: str = Field(max_length=12)
        rivers: int = Field(ge=1, le=9)

    class Trip(BaseModel):
        stops: list[Place] = Field(min_length=2, max_length=2)

    for seed in range(2):
        answer = client.chat.completions.parse(model="any", messages=ITALY, response_format=Trip, seed=seed)
        assert (len(answer.choices[0].message.parsed.stops), answer.choices[0].finish_reason) == (2, "stop")
    question = user('Answer like {"city": "Paris"}: what is the capital of Italy?')
    free = chat(client, question, response_format={"type": "json_object"}, max_tokens=60)
    assert isinstance(json.loads(free.choices[0].message.content), dict)


@pytest.mark.parametrize("ask", [chat, streamed])
def test_tool_calls_are_enforced(client, ask):
    tools = [WEATHER, CLOCK]
    choice = ask(client, tools=tools, tool_choice={"type": "function", "function": {"name": "weather"}}).choices[0]
    (made,) = choice.message.tool_calls
    assert (made.function.name, choice.finish_reason, choice.message.content or None) == ("weather", "tool_calls", None)
    jsonschema.validate(json.loads(made.function.arguments), WEATHER["function"]["parameters"])
    required = ask(client, tools=[CLOCK], tool_choice="required").choices[0].message
    assert [(each.function.name, each.function.arguments) for each in required.tool_calls] == [("clock", "{}")]

    history = [*ITALY, required.model_dump(), {"role": "tool", "tool_call_id": made.id, "content": "noon"}]
    assert ask(client, history, tools=tools, tool_choice="none", max_tokens=4).choices[0].message.content


def test_an_automatic_call_is_parsed(client):
    # So small a model calls nothing of its own accord, so a pattern puts the words in its mouth.
    words = re.escape('Wait. <tool_call>{"name": "clock", "arguments": {}}</tool_call>').replace("\\ ", " ")
    forced = {"response_format": {"type": "regex", "value": words}}
    choice = chat(client, tools=[CLOCK], extra_body=forced).choices[0]
    assert (choice.message.content, choice.message.tool_calls[0].function.name) == ("Wait. ", "clock")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reasoning_effort": "vast"}, "reasoning_effort"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"top_p": 3}, "top_p"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"tool_choice": "required"}, "no tools"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "cat"}}}}, "cat"),
        ({"messages": user("word " * 9000)}, r"90\d\d tokens.*8192"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])}, "only text"),
        ({"messages": [{"content": "Hi"}]}, r"messages\[0\].role"),
    ],
)
def test_what_we_cannot_honour_is_refused(client, options, cause, stream):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(client, stream=stream, **options)


def test_a_classifier_refuses_a_chat(classifier):
    with pytest.raises(openai.BadRequestError, match="HF_TASK=text-generation"):
        chat(client_of(classifier), stream=True)


def test_inference_client(chat_server, smol_reference):
    client, prompt = InferenceClient(chat_server.url), "One, two, three,"
    wanted = smol_reference.text(prompt, 10)
    assert client.text_generation(prompt, max_new_tokens=10) == wanted
    assert "".join(client.text_generation(prompt, max_new_tokens=10, stream=True)) == wanted

    options = {"max_new_tokens": 10, "details": True, "stop": [wanted[3:9]], "top_n_tokens": 2}
    whole = client.text_generation(prompt, decoder_input_details=True, **options)
    events = list(client.text_generation(prompt, stream=True, **options))
    assert whole.generated_text == events[-1].generated_text == "".join(x.token.text for x in events) == wanted[:3]
    assert whole.details.finish_reason == events[-1].details.finish_reason == "stop_sequence"
    assert [each.id for each in whole.details.prefill] == smol_reference.ids(prompt)
    assert [each.id for each in whole.details.tokens] == smol_reference.tokens(prompt, len(events))

    sampled = client.text_generation(prompt, max_new_tokens=10, temperature=2, details=True)
    again = client.text_generation(prompt, max_new_tokens=10, temperature=2, seed=sampled.details.seed)
    assert again == sampled.generated_text
    assert re.fullmatch("[a-c]{3}", client.text_generation(prompt, grammar={"type": "regex", "value": "[a-c]{3}"}))
    pieces = client.chat_completion(ITALY, temperature=0, stream=True)
    assert "".join(each.choices[0].delta.content or "" for each in pieces) == smol_reference.text(ITALY, 50)


def running(server):
    return metric(server, "tiffin_running_sequences")


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_who_leaves_frees_their_kv_cache(chat_server, stream):
    before = metric(chat_server, "tiffin_output_tokens_total")
    connection = send(chat_server, {**ENDLESS, "stream": stream}, "/v1/completions")
    eventually(lambda: running(chat_server) == 1)
    assert metric(chat_server, "tiffin_kv_cache_used_ratio") > 0
    connection.close()
    eventually(lambda: running(chat_server) == metric(chat_server, "tiffin_kv_cache_used_ratio") == 0)
    assert metric(chat_server, "tiffin_output_tokens_total") - before < 1000
    assert "Traceback" not in chat_server.log


def test_bad_neighbours_and_a_reader_who_stalls(chat_server, client, smol_reference):
    before = metric(chat_server, "tiffin_output_tokens_total")
    stalled = send(chat_server, {**ENDLESS, "stream": True, "n": 8, "logprobs": 20}, "/v1/completions")
    stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    pieces = chat(client, stream=True)
    assert call(chat_server, {"inputs": "", "parameters": {"max_new_tokens": 2}}).status == 200
    assert call(chat_server, {"inputs": {"a": 1}}).status == 400
    assert "".join(each.choices[0].delta.content or "" for each in pieces) == smol_reference.text(ITALY, 50)
    eventually(lambda: metric(chat_server, "tiffin_output_tokens_total") - before > 600)
    assert json.loads(stalled.getresponse().readline().removeprefix(b"data: "))["object"] == "text_completion"
    stalled.close()
    eventually(lambda: running(chat_server) == 0)


def test_the_metrics(chat_server, client):
    names = ["first_token_seconds_count", "token_gap_seconds_count", "prompt_tokens_total", "output_tokens_total"]
    names += ["prefix_hit_tokens_total"]
    chat(client, max_tokens=1, prompt_cache_key="metrics")
    before = [metric(chat_server, f"tiffin_{name}") for name in names]
    usage = chat(client, prompt_cache_key="metrics").usage
    counts = [1, usage.completion_tokens - 1, usage.prompt_tokens, usage.completion_tokens]
    grown = [metric(chat_server, f"tiffin_{name}") - old for name, old in zip(names, before, strict=True)]
    assert grown == [*counts, usage.prompt_tokens_details.cached_tokens]


def test_five_questions_to_a_template_share_batches(chat_server, smol_reference):
    bodies = [
        {"question": question, "depth_level": "briefly", "persona": "{tone}", "tone": 7, "id": [at]}
        for at, question in enumerate(["Why is ice cold", "What is {0.__class__}", "Why }{", "What is tea", "Who won"])
    ]
    with ThreadPoolExecutor(5) as pool:
        with frozen(chat_server):
            answers = pool.map(lambda body: call(chat_server, body, "/v2/models/invoke_model/infer"), bodies)
            eventually(lambda: metric(chat_server, "bentoml_service_request_in_progress", "/v2/") == 5)
        answers = list(answers)
    assert min(int(answer.headers["X-Batch-Size"]) for answer in answers) > 1
    assert len({answer.json["output"]["answer"] for answer in answers}) == 5
    filled = user("What is {0.__class__}. Explain briefly as a {tone} in 7 style.")
    generated, prompt = smol_reference.tokens(filled, 50), len(smol_reference.ids(filled))
    usage = {"prompt_tokens": prompt, "completion_tokens": len(generated), "total_tokens": prompt + len(generated)}
    text = smol_reference.tokenizer.decode(generated, skip_special_tokens=True)
    assert answers[1].json == {**bodies[1], "output": {"answer": text, "usage": usage}}

    lacking = call(chat_server, {"question": "Why", "tone": "dry", "persona": "cook"}, "/v2/models/invoke_model/infer")
    assert (lacking.status, "'depth_level'" in lacking.json["error"]) == (400, True)
    assert call(chat_server, {}, "/v2/models/other/infer").status == 404


@pytest.mark.slow
def test_five_hundred_callers_wait_for_a_small_cache_and_a_crash_ends_a_stream_with_an_error():
    with serving(GPT2, TIFFIN_KV_CACHE_MB="40") as server:
        client, (runner,) = client_of(server), processes(server, "runner")
        complete(client, "warm " * 100)
        idle, peak, waiting = runner.memory_info().rss, 0, 0
        with ThreadPoolExecutor(500) as pool:
            options = {"max_tokens": 24, "extra_body": {"ignore_eos": True}}
            answers = [pool.submit(complete, client, f"{at} " * 30, **options) for at in range(500)]
            while not all(answer.done() for answer in answers):
                peak = max(peak, runner.memory_info().rss)
                waiting = max(waiting, metric(server, "tiffin_waiting_sequences"))
        assert [answer.result().usage.completion_tokens for answer in answers] == [24] * 500
        assert waiting > 100 and math.ceil((peak - idle) / 2**20) < 40 + 30

        pieces = complete(client, "Once", max_tokens=1000, stream=True, extra_body={"ignore_eos": True})
        next(pieces)
        runner.kill()
        with pytest.raises(openai.APIError, match="died"):
            list(pieces)
