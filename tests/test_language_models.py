"""Every path of the engine against transformers, in this process."""

import base64
import io
import random
import sys
from contextlib import contextmanager

import pytest
import torch
import transformers
from PIL import Image

from tests.language import Reference, byte_tokenizer, choices, completion, tiny_language_model, user
from tests.support import GPT2, SMOL, Loaded, close_to, refusal
from tests.test_generation_text import llama_tokenizer
from tiffin.config.settings import Settings
from tiffin.engines.cpu import support
from tiffin.engines.torch.paged import TorchDecoder
from tiffin.errors import BadInput, InternalError, StartupError
from tiffin.messages import Request
from tiffin.runner.load import load_handler

NO_GROUPS = {"num_key_value_heads": "unset", "head_dim": "unset"}
WINDOW = {"sliding_window": 19}
HALF_WINDOWED = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 32, "rope_theta": 10000.0}
NATIVE = {
    "llama": ("LlamaForCausalLM", {"rope_scaling": LLAMA_3, "attention_bias": True, "mlp_bias": True}),
    "qwen2": ("Qwen2ForCausalLM", {**HALF_WINDOWED, "use_sliding_window": True, "tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", {"hidden_size": 40, "head_dim": 48, "num_key_value_heads": 1}),
    "mistral": ("MistralForCausalLM", WINDOW),
    "gpt2": ("GPT2LMHeadModel", NO_GROUPS),
}
PAGED = {
    **NATIVE,
    "gemma": ("GemmaForCausalLM", {}),
    "gemma3_text": ("Gemma3ForCausalLM", HALF_WINDOWED),
    "gpt_neox": ("GPTNeoXForCausalLM", NO_GROUPS),
    "granite": ("GraniteForCausalLM", {"attention_multiplier": 0.1}),
    "mixtral": ("MixtralForCausalLM", {**WINDOW, "num_local_experts": 3}),
    "olmo2": ("Olmo2ForCausalLM", {}),
    "opt": ("OPTForCausalLM", {**NO_GROUPS, "ffn_dim": 32, "init_std": 0.3}),
    "phi": ("PhiForCausalLM", {}),
    "phi3": ("Phi3ForCausalLM", WINDOW),
    "qwen3_moe": ("Qwen3MoeForCausalLM", {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    "smollm3": ("SmolLM3ForCausalLM", {"no_rope_layer_interval": 2}),
}
GENERAL = {
    "bloom": ("BloomForCausalLM", NO_GROUPS),
    "xglm": ("XGLMForCausalLM", {**NO_GROUPS, "ffn_dim": 32, "init_std": 0.3}),
    "phimoe": ("PhimoeForCausalLM", {**WINDOW, "num_local_experts": 3}),  # only its mask has the window
    "mamba": ("MambaForCausalLM", {**NO_GROUPS, "intermediate_size": "unset"}),
    "dynamic rope": ("LlamaForCausalLM", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
}


def prompts(*lengths):
    rng = random.Random(0)
    return [[rng.randrange(20, 280) for _ in range(length)] for length in lengths]


def assert_like_transformers(folder, path, **settings):
    """Staggered arrivals, a cache that is too small for them all, and then the same prompts again."""
    model, reference = Loaded(folder, **settings), Reference(folder)
    assert model.info["generation_path"] == path, model.info["engine_reason"]
    cases = list(zip(prompts(70, 1, 33, 17, 5), (25, 30, 12, 30, 20), strict=True))
    wanted = [reference.tokens(ids, count) for ids, count in cases]
    for _ in range(2):
        work, replies = model.work()
        for number, (ids, count) in enumerate(cases):
            work.submit(number, completion(ids, count, details=True, decoder_input_details=number == 2))
            work.step()
        while work.delay() is not None:
            work.step()
        for number, (ids, _) in enumerate(cases):
            (choice,) = replies[number][0].result
            assert choice.ids == wanted[number]
            whole = ids + choice.ids
            scored = [token.logprob for token in (*choice.prompt[1:], *choice.tokens)]
            right = reference.logprobs(whole)[range(len(whole) - 1), whole[1:]]
            assert scored == close_to(right[0 if number == 2 else len(ids) - 1 :], 2e-3)
        assert max(each.requests for each in model.passes) > 1
    return model


@pytest.mark.parametrize("name", NATIVE)
def test_the_native_step(name, tmp_path):
    class_name, changes = NATIVE[name]
    assert_like_transformers(tiny_language_model(tmp_path, class_name, torch.bfloat16, **changes), "native")


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.slow)])
def test_the_native_step_with_other_weights_and_a_tight_cache(dtype, tmp_path):
    folder = tiny_language_model(tmp_path, "LlamaForCausalLM", dtype)
    model = assert_like_transformers(folder, "native", tiffin_kv_cache_mb=0.06)
    assert model.handler.engine.report().preemptions


@pytest.mark.parametrize("name", PAGED)
def test_paged_attention_in_torch(name, tmp_path):
    if name == "opt" and transformers.__version__.startswith("4."):
        pytest.skip("this version's OPT cannot leave logits out, so it takes the general path")
    class_name, changes = PAGED[name]
    folder = tiny_language_model(tmp_path, class_name, **changes)
    assert_like_transformers(folder, "paged", tiffin_engine="torch", tiffin_kv_cache_mb=0.2)


@pytest.mark.parametrize("name", GENERAL)
def test_the_general_path(name, tmp_path):
    if name in ("mamba", "phimoe") and transformers.__version__.startswith("4."):
        pytest.skip("for some of the prompts, this version's generate disagrees with its own forward pass")
    class_name, changes = GENERAL[name]
    assert_like_transformers(tiny_language_model(tmp_path, class_name, **changes), "general")


def test_the_general_path_keeps_to_its_budget_and_merges_cohorts(tmp_path):
    class_name, changes = GENERAL["xglm"]
    model = Loaded(tiny_language_model(tmp_path, class_name, **changes), tiffin_kv_cache_mb=0.2)
    reference, (work, replies) = Reference(tmp_path), model.work()
    cases, fullest, preemptions = prompts(2, 3, 4, 5, 6, 7), 0, 0
    for number in range(1000):
        if number < len(cases):
            work.submit(number, completion(cases[number], 80, ignore_eos=True))
        work.step() if work.delay() is not None else None
        report = model.handler.engine.report()
        fullest, preemptions = max(fullest, report.cache_used), preemptions + report.preemptions
    wanted = [reference.tokens(ids, 80, eos_token_id=-1, pad_token_id=0) for ids in cases]
    assert [replies[number][0].result[0].ids for number in range(len(cases))] == wanted
    assert 0.9 < fullest <= 1 and preemptions
    assert max(each.items for each in model.passes) > 2


def test_a_failure_on_the_general_path_harms_only_its_own_request(tmp_path):
    folder = tiny_language_model(tmp_path, "LlamaForCausalLM")
    model = Loaded(folder, hf_device_map="cpu")
    assert model.info["generation_path"] == "general"
    prompts, poison = ["Once upon a", "The tea is", "Zebra", "It was a"], model.handler.tokenizer.encode("Zebra")[-1]

    def refuse_poison(_module, ids):
        if poison in ids[0]:
            raise RuntimeError("poisoned")

    alone = [model.replies([completion(prompt, 4, do_sample=False)])[0].result[0].text for prompt in prompts]
    model.handler.path.model.get_input_embeddings().register_forward_pre_hook(refuse_poison)
    replies = model.replies([completion(prompt, 4, do_sample=False) for prompt in prompts])
    assert "RuntimeError" in str(replies.pop(2).error)
    assert [reply.result[0].text for reply in replies] == alone[:2] + alone[3:]


def test_a_path_that_fails_its_check_gives_way(tmp_path, monkeypatch):
    forward = TorchDecoder.forward
    monkeypatch.setattr(TorchDecoder, "forward", lambda *given: -forward(*given))
    monkeypatch.setattr(support, "prepare_kernels", lambda _: 1 / 0)
    model = assert_like_transformers(tiny_language_model(tmp_path, "LlamaForCausalLM"), "general")
    assert "failed its check" in model.info["engine_reason"]


TOPICS = [
    "tea", "rain", "owls", "Rome", "chess", "bread", "tides", "jazz", "maps", "salt", "wool", "Mars", "ferns", "glass",
    "rivers", "clocks", "bees",
]  # fmt: skip


def test_a_real_model_alone_among_sixteen_after_preemption_and_on_a_prefix_hit(smol_reference):
    chats = [user(f"Tell me about {topic}." + " Be brief." * (at % 5)) for at, topic in enumerate(TOPICS)]
    wanted = {at: smol_reference.text(chats[at], 24) for at in (0, 8, 16)}
    model = Loaded(SMOL, tiffin_kv_cache_mb=36)
    (alone,) = choices(model, [completion(chats[0], 24, details=True)])
    assert (alone.text, alone.cached_tokens) == (wanted[0], 0)

    together = choices(model, [completion(chat, 24, details=True) for chat in chats])
    assert {at: together[at].text for at in wanted} == wanted
    assert together[0].cached_tokens == 32 and together[0].tokens == alone.tokens  # to the last bit
    assert max(each.items for each in model.passes) > 8 and model.handler.engine.report().preemptions
    assert [each.text for each in choices(model, [completion(chat, 24) for chat in chats[::-1]])] == [
        each.text for each in together[::-1]
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
def test_a_long_prompt_and_a_long_answer(name):
    model, reference = Loaded(name), Reference(name)
    prompt = " ".join(f"{at}. A note on {TOPICS[at % 17]}." for at in range(90))
    (choice,) = choices(model, [completion(prompt, 150, do_sample=False)])
    assert choice.ids == reference.tokens(prompt, 150)


@pytest.fixture(scope="module")
def gpt2_reference():
    return Reference(GPT2)


def test_each_request_samples_its_own_way(loaded, gpt2_reference):
    model, long = loaded(GPT2), "It was a quiet day. " * 20
    seeded = {"seed": 7, "temperature": 1.3, "top_p": 0.95, "presence_penalty": 1}
    cases = [
        ("I like", {"do_sample": False, "repetition_penalty": 1.5}),
        (long, {"do_sample": False}),
        ("It is the end of the", {"do_sample": False, "eos_token_id": 13, "min_new_tokens": 5}),
    ]
    requests = [completion(text, 16, **options) for text, options in cases]
    requests += [completion("I like", 16, **{**seeded, "seed": seed}) for seed in (7, 8)]
    *greedy, seven, eight = choices(model, requests)
    assert [each.text for each in greedy] == [gpt2_reference.text(text, 16, **options) for text, options in cases]
    assert seven.text == choices(model, [completion("I like", 16, **seeded)])[0].text != eight.text


def test_the_toolkits_options(loaded, gpt2_reference):
    reference = transformers.pipeline("text-generation", gpt2_reference.model, tokenizer=gpt2_reference.tokenizer)
    for inputs, options in [
        ("the sea", {"prefix": "Once upon a time, "}),
        ("One day", {"return_tensors": True}),
        ("", {}),
        ("It was late and", {"no_repeat_ngram_size": 2, "bad_words_ids": [[262]]}),
        (["Hi", "The train leaves at nine and"], {"num_beams": 3, "num_return_sequences": 2}),
    ]:
        options |= {"do_sample": False, "max_new_tokens": 7}
        wanted = reference(inputs or "<|endoftext|>", **options)
        wanted = wanted if inputs else [{"generated_text": wanted[0]["generated_text"].removeprefix("<|endoftext|>")}]
        assert loaded(GPT2).ask(inputs, **options) == wanted


def test_lengths(loaded):
    model, long = loaded(GPT2), "word " * 1100
    assert "1101 tokens" in refusal(model, long) and "1024" in refusal(model, long)
    assert "past the model's context" in refusal(model, "a b " * 500_000)
    assert "leaves no room" in refusal(model, "one two three", max_length=2)
    assert "no chat template" in refusal(model, user("Hi"))
    assert "vocabulary" in refusal(model, "a", logit_bias={"60000": 1})
    assert "needs as many num_beams" in refusal(model, "a", num_beams=2, n=3)
    assert "cannot be combined with details" in refusal(model, "a", num_beams=2, details=True)
    (reply,) = model.replies([completion(long, 100, truncate=1020, ignore_eos=True)])
    assert (len(reply.result[0].ids), reply.truncated, reply.unfinished) == (4, 1, 1)
    # Its task_specific_params say max_length 50.
    assert len(choices(model, [Request("one two", {"ignore_eos": True}, detailed=True)])[0].ids) == 48


def test_a_beam_search_stalls_nobody_and_ends_when_its_caller_leaves(loaded, gpt2_reference):
    model, exchanges = loaded(GPT2), []
    work, replies = model.work()
    work.submit(0, completion("The sea", 500, num_beams=2, min_new_tokens=500, do_sample=False))

    def exchange():
        exchanges.append(len(replies))
        if len(exchanges) == 2:
            work.submit(1, completion("I like", 3, do_sample=False))
        if replies:
            work.cancel(0)

    work._exchange_messages = exchange
    work.step()
    assert replies[1][0].result[0].text == gpt2_reference.text("I like", 3)
    assert exchanges == [0, 0, 0, 0, 1] and work.delay() is None


@pytest.mark.parametrize("overlaps", [False, True])
def test_every_chunk_of_a_long_prompt_is_laid_at_its_door(overlaps, tmp_path, monkeypatch):
    folder = tiny_language_model(tmp_path, "LlamaForCausalLM", max_position_embeddings=1024)
    model, shown, blamed = Loaded(folder, tiffin_engine="torch"), [()], []
    work, replies = model.work()

    @contextmanager
    def focus(numbers):
        shown.append(numbers)
        yield
        shown.pop()

    def watched(network, step):
        if step.counts.max() > 1:  # where a crash would find the runner
            blamed.append(0 in shown[-1])
        return forward(network, step)

    forward, work._generation._focus = TorchDecoder.forward, focus
    monkeypatch.setattr(TorchDecoder, "forward", watched)
    model.handler.path.batcher._overlaps = overlaps
    work.submit(0, completion(prompts(300)[0], 1))
    if not overlaps:  # which decodes only on a GPU
        work.submit(1, completion([30], 3, ignore_eos=True))
    while work.delay() is not None:
        work.step()
    assert blamed == [True] * 5
    assert replies[0][0].compute_seconds == pytest.approx(sum(each.seconds for each in model.passes))


def test_a_misspelt_task_is_refused_before_room_is_made():
    with pytest.raises(StartupError, match="is not supported"):
        load_handler(Settings(hf_model_id=GPT2, hf_task="juggling"), before_loading=pytest.fail)


def test_a_caller_who_leaves_frees_everything_at_once(loaded):
    work, _ = (model := loaded(GPT2)).work()
    work.submit(0, Request(["a"] * 5000, {"max_new_tokens": 50}))
    work.step()
    assert model.handler.engine.report().running == 64
    work.cancel(0)
    report = model.handler.engine.report()
    assert (report.running, report.waiting, report.cache_used, work.delay()) == (0, 0, 0, None)


# In the formats of Qwen2.5 and of TinyLlama.
CHATML_WITH_TOOLS = (
    "{% if tools %}<|im_start|>system\n<tools>{{ tools | tojson }}</tools><|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ZEPHYR = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content + eos_token }}\n{% endfor %}<|assistant|>\n\n"
CLOCK = {"type": "function", "function": {"name": "clock", "parameters": {"type": "object", "properties": {}}}}


@pytest.mark.parametrize(
    ("class_name", "make", "template"),
    [("Qwen2ForCausalLM", byte_tokenizer, CHATML_WITH_TOOLS), ("LlamaForCausalLM", llama_tokenizer, ZEPHYR)],
)
def test_chat_templates(class_name, make, template, tmp_path):
    tiny_language_model(tmp_path, class_name, torch.bfloat16, make(), max_position_embeddings=1024)
    (tmp_path / "chat_template.jinja").write_text(template)
    model, reference = Loaded(tmp_path), Reference(tmp_path)
    chat = [{"role": "system", "content": "a b"}, *user("Zoë?")]
    sent = [{"role": "developer", "content": "a b"}, *user([{"type": "text", "text": "Zoë?"}])]
    (choice,) = choices(model, [completion(sent, 8)])
    assert (choice.prompt_ids, choice.ids) == (reference.ids(chat), reference.tokens(chat, 8))

    def history(arguments):
        call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": arguments}}
        return [*chat, {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "noon"}]

    (choice,) = choices(model, [completion(history('{"zone": 1}'), 1, tools=[CLOCK])])
    prompt = reference.tokenizer.decode(choice.prompt_ids)
    assert '"arguments": {"zone": 1}' in prompt and "noon" in prompt and '"properties"' in prompt
    if "tools" in template:
        options = {"tools": [CLOCK], "add_generation_prompt": True, "tokenize": False}
        assert prompt == reference.tokenizer.apply_chat_template(history({"zone": 1}), **options)
    assert "cannot set" in refusal(model, chat, chat_template_kwargs={"chat_template": "{{ 1 }}"})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen/Qwen2.5-0.5B-Instruct", "TinyLlama/TinyLlama-1.1B-Chat-v1.0"])
def test_the_models_that_users_start_with(name):
    try:
        reference = Reference(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded here")
    chat = user("Name three rivers.")
    assert choices(Loaded(name), [completion(chat, 24, do_sample=False)])[0].ids == reference.tokens(chat, 24)


@pytest.mark.parametrize("name", ["llava", pytest.param("HuggingFaceTB/SmolVLM-256M-Instruct", marks=pytest.mark.slow)])
def test_chat_with_images(name, tiny):
    folder = name if "/" in name else tiny(name)
    model, reference = (
        Loaded(folder),
        transformers.pipeline("image-text-to-text", folder, device="cpu", dtype="float32"),
    )
    requests, wanted = [], []
    for text, colour in (("What colour is this?", "red"), ("Name it.", "blue"), ("Hello", None)):
        ours, theirs = [{"type": "text", "text": text}], [{"type": "text", "text": text}]
        if colour:
            (image := Image.new("RGB", (512, 128), colour)).save(file := io.BytesIO(), "PNG")
            url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
            ours.insert(0, {"type": "image_url", "image_url": {"url": url, "detail": "auto"}})
            theirs.insert(0, {"type": "image", "image": image})
        requests.append(completion(user(ours), 6, do_sample=False))
        options = {"generate_kwargs": {"do_sample": False}, "max_new_tokens": 6, "return_full_text": False}
        wanted.append(reference(text=user(theirs), **options)[0]["generated_text"].strip())
    assert [each.text.strip() for each in choices(model, requests)] == wanted
    assert max(each.items for each in model.passes) == 2
    place = model.handler.tokenizer.convert_tokens_to_ids("<image>")
    assert place not in choices(model, [completion(user("Hello"), 3, logit_bias={place: 100})])[0].ids
    assert "place of an image" in str(model.replies([completion(user("An <image>"), 1)])[0].error)
    fetched = user([{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a.png"}}])
    assert "never opened" in str(model.replies([completion(fetched, 1)])[0].error)


def test_longrope_does_not_switch_for_a_long_neighbour(tmp_path):
    scaling = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    changes = {"rope_scaling": scaling, "original_max_position_embeddings": 32, "head_dim": "unset"}
    model = Loaded(tiny_language_model(tmp_path, "Phi3ForCausalLM", **changes))
    reference, cases = Reference(tmp_path), prompts(8, 60, 26, 12)
    together = [each.ids for each in choices(model, [completion(ids, 14) for ids in cases])]
    assert together == [reference.tokens(ids, 14, use_cache=False) for ids in cases]
    assert max(each.items for each in model.passes) == 3


def test_a_list_keeps_nobody_out_of_the_general_path(tmp_path):
    model = Loaded(tiny_language_model(tmp_path, "BloomForCausalLM", **NO_GROUPS), tiffin_max_batch_size=4)
    work, replies = model.work()
    work.submit(0, completion("hi", 30, n=4))
    work.step()
    work.submit(1, completion("yo", 1))
    work.step()
    assert list(replies) == [1]
    while work.delay() is not None:
        work.step()
    assert [each.ids for each in replies[0][0].result] == [Reference(tmp_path).tokens("hi", 30)] * 4


@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_streams_go_on_between_the_layers_of_a_librarys_pass(engine, tmp_path, monkeypatch):
    model = Loaded(tiny_language_model(tmp_path, "LlamaForCausalLM"), tiffin_engine=engine)
    monkeypatch.setattr(sys.modules["tiffin.handlers._llm.handler"], "_MAX_STALL_SECONDS", -1)
    reference, (work, replies) = Reference(tmp_path), model.work()
    work.submit(0, completion("a stream", 4))
    work.submit(1, completion("a search", 2, num_beams=2))
    work.step()
    assert replies[0][0].result[0].ids == reference.tokens("a stream", 4)
    assert replies[1][0].result[0].ids == reference.tokens("a search", 2, num_beams=2)


def chained(links, depth):
    def link(at):
        schema = {"$ref": f"#/$defs/d{at + 1}"}
        for _ in range(depth):
            schema = {"type": "array", "items": schema}
        return schema

    return {"$ref": "#/$defs/d0", "$defs": {**{f"d{at}": link(at) for at in range(links)}, f"d{links}": {}}}


def test_what_would_stall_or_crash_the_runner_is_refused(loaded):
    model = loaded(GPT2)
    for schema in (chained(2000, 1), {"properties": {str(at): {} for at in range(10_000)}}, {"enum": ["a" * 10**6]}):
        assert "schemas may have" in refusal(model, "a", grammar={"type": "json", "value": schema})
    assert "nested" in refusal(model, "a", grammar={"type": "json", "value": '{"items":' * 900 + "{}" + "}" * 900})
    assert "would take" in refusal(Loaded(GPT2, tiffin_kv_cache_mb=20), "a " * 200, num_beams=8)
    assert "ignore_eos" in refusal(model, "a", num_beams=2, ignore_eos=True)
    for schema in (chained(745, 1), chained(29, 50), chained(1490, 0)):  # the deepest that are allowed
        (reply,) = model.replies([completion("a", 1, grammar={"type": "json", "value": schema})])
        assert reply.result or isinstance(reply.error, BadInput)


def test_a_minimum_length_holds_under_a_pattern(loaded):
    options = {"grammar": {"type": "regex", "value": "a+"}, "min_tokens": 5, "logit_bias": {50256: 100}}
    assert len(choices(loaded(GPT2), [completion("b", 9, **options)])[0].ids) == 6


def test_a_template_drops_nothing_silently(tmp_path):
    tiny_language_model(tmp_path, "LlamaForCausalLM", max_position_embeddings=1024)
    roles = "{% for m in messages if m.role == 'user' or m.role == 'tool' %}{{ m.content }}{{ m.a.b if m.name }}"
    (tmp_path / "chat_template.jinja").write_text(roles + "{% endfor %}")
    model = Loaded(tmp_path)
    assert "would leave out" in refusal(model, [{"role": "human", "content": "Hi"}])
    assert "cannot take" in refusal(model, [{"role": "user", "content": "Hi", "name": "x"}])
    (choice,) = choices(model, [completion(user("Hi"), 1, tools=[CLOCK])])
    assert '"name": "clock"' in model.handler.tokenizer.decode(choice.prompt_ids)

    (tmp_path / "prompts.json").write_text('{"a": {"default_config": {"max_new_token": 3}}}')
    with pytest.raises(StartupError, match=r"a\.default_config.*max_new_token"):
        Loaded(tmp_path, tiffin_prompts=tmp_path / "prompts.json")


def test_only_a_templates_own_refusal_is_the_callers_mistake(tmp_path, monkeypatch):
    model = Loaded(tiny_language_model(tmp_path, "LlamaForCausalLM"), tiffin_engine="torch")
    tokenizer = model.handler.tokenizer

    def error(template, **options):
        tokenizer.chat_template = template
        return model.replies([completion([{"role": "user", "content": "Hi", "name": 5}], 1, **options)])[0].error

    assert "Roles must alternate" in str(error("{{ raise_exception('Roles must alternate') }}"))
    assert isinstance(error("{{ 'from ' + messages[0].name }}"), BadInput)
    assert isinstance(error("{{ messages[0].content | length }}", continue_final_message=True), BadInput)
    assert isinstance(error("{% for %}"), InternalError)
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *_, **__: int("ours"))
    assert isinstance(error("Hi"), InternalError)
