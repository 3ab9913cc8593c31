"""A chat, with its tools and images, becomes the prompt that the model's template gives."""

import base64
import io

import pytest
import torch
import transformers
from PIL import Image

from tests.helpers.completions import choices, completion, user
from tests.helpers.language import Reference, byte_tokenizer, llama_tokenizer, tiny_language_model
from tests.support import Loaded, refusal
from tiffin.errors import BadInput, InternalError, StartupError

# These have the formats of Qwen2.5 and of TinyLlama.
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
    assert max(each.items for each in model.passes) > 1
    place = model.handler.tokenizer.convert_tokens_to_ids("<image>")
    assert place not in choices(model, [completion(user("Hello"), 3, logit_bias={place: 100})])[0].ids
    assert "place of an image" in str(model.replies([completion(user("An <image>"), 1)])[0].error)
    fetched = user([{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a.png"}}])
    assert "never opened" in str(model.replies([completion(fetched, 1)])[0].error)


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
