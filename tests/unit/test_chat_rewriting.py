"""Whatever a chat template would drop or refuse is rewritten in a form that it shows."""

import json
import re

import pytest
from jinja2 import Environment, TemplateError

from handlers._llm.chat import for_template
from handlers._llm.parameters import LanguageParameters
from handlers._llm.template import ChatTemplate
from tiffin.errors import BadInput

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
CLOCK = {"type": "function", "function": {"name": "clock", "strict": True}}
RULES = [{"role": "system", "content": "A"}, {"role": "user", "content": "Hi"}, {"role": "developer", "content": "B"}]
CALLS = [{"id": zone, "function": {"name": "clock", "arguments": json.dumps({"key": zone})}} for zone in "xy"]
ROUND = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Wait.", "tool_calls": CALLS},
    *({"role": "tool", "tool_call_id": zone, "content": hour} for zone, hour in (("y", "2"), ("x", "1"))),
]


def prompt(source, messages, **parameters):
    def refuse(reason):
        raise TemplateError(reason)

    def apply(turns, **options):
        return Environment().from_string(source).render(messages=turns, raise_exception=refuse, **options)

    turns, options = for_template(messages, LanguageParameters.parse(parameters), ChatTemplate(source, apply), "chat")
    return apply(turns, **options)


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        (TURNS, "[system]A[user]Hi[system]B"),
        (
            "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('no') }}{% endfor %}" + TURNS,
            "[system]A\n\nB[user]Hi",
        ),
        (TURNS.replace("in messages", "in messages[-2:]"), "[system]A\n\nB[user]Hi"),
        (TURNS.replace("in messages", "in messages if m.role != 'system'"), "[user]A\n\nB\n\nHi"),
    ],
)
def test_every_system_message_is_shown(source, wanted):
    assert prompt(source, RULES) == wanted


def test_a_system_message_is_shown_after_a_call_too():
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.arguments.key }}{% endfor %}{% endfor"
    source = TURNS.replace("in messages", "in messages if m.role != 'system' or messages[-1].role == 'user'")
    assert prompt(source.replace("{% endfor", calls), [RULES[0], *ROUND]).startswith("[user]A\n\nHi[assistant]")


def test_tools_go_in_the_system_message_of_a_template_like_phis():
    source = TURNS.replace("{% endfor", "{% if 'tools' in m %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}{% endfor")
    text = prompt(source, ROUND, tools=[CLOCK])
    assert text.startswith('[system]<|tool|>[{"name": "clock"}]<|/tool|>[user]Hi[assistant]Wait.')
    assert all(f'"arguments": {{"key": "{zone}"}}' in text for zone in "xy") and text.count("<tool_response>") == 2


def test_each_result_follows_its_call_if_a_message_shows_only_one():
    call = "{{ m.tool_calls[0].function.arguments.key if m.tool_calls }}"
    source = "{{ tools[0].function.name }}" + TURNS.replace("{% endfor", call + "{% endfor")
    assert prompt(source, ROUND, tools=[CLOCK]) == "clock[user]Hi[assistant]Wait.x[tool]1[assistant]y[tool]2"


def test_a_template_as_strict_as_mistrals_takes_any_clients_conversation():
    source = """{{ tools[0].function.name }}
        {%- for m in messages if m.role != "tool" and not m.tool_calls %}
            {%- if (m.role == "user") != (loop.index is odd) %}{{ raise_exception("Roles must alternate") }}{% endif %}
        {%- endfor %}
        {%- for m in messages %}[{{ m.role }}]{{ m.content }}
            {%- for id in (m.tool_calls or []) | map(attribute="id") | list + [m.tool_call_id] if id %}
                {%- if id | length != 9 %}{{ raise_exception("An id has nine letters") }}{% endif %}<{{ id }}>
            {%- endfor %}{% for c in m.tool_calls or [] %}{{ c.function.arguments.key }}{% endfor %}
        {%- endfor %}"""
    more, said = {"role": "user", "content": "More"}, {"role": "assistant", "content": "Hm."}
    text = prompt(source, [more, ROUND[0], said, *ROUND[1:], more], tools=[CLOCK])
    wanted = r"clock\[user]More\n\nHi\[assistant]Hm.\n\nWait.(<\w{9}>)(<\w{9}>)xy\[tool]2\2\[tool]1\n\nMore\1"
    assert re.fullmatch(wanted, text)


def test_the_options_that_a_template_gets():
    def options(**parameters):
        source = "{{ reasoning_effort }},{{ enable_thinking }},{{ verbosity }},{{ add_generation_prompt }}"
        return prompt(source, ROUND[:1], **parameters)

    assert options() == ",,,True"
    assert options(reasoning_effort="high", verbosity="low") == "high,True,low,True"
    assert options(reasoning_effort="none", add_generation_prompt=False) == "none,False,,False"
    assert options(continue_final_message=True, add_generation_prompt=False) == ",,,False"
    with pytest.raises(BadInput, match="cannot be combined"):
        options(continue_final_message=True, add_generation_prompt=True)
