"""Prompt templates are read from a file and filled in."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiffin.config.prompts import PromptTemplate, read_templates
from tiffin.errors import BadInput, StartupError

ENTRY = {
    "prompt_template": [{"role": "user", "content": "Grüße {{an}} {who}"}],
    "prompt_legend": {"who": {"field": "name", "description": None}},
    "default_config": {"temperature": 1e-3},
}
YAML = """
greet:
  prompt_template:
  - {role: user, content: "Grüße {{an}} {who}"}
  prompt_legend: {who: {field: name}}
  default_config: {temperature: 0.001}
"""


def read(tmp_path, data):
    (tmp_path / "prompts").write_bytes(data)
    return read_templates(tmp_path / "prompts")


@pytest.mark.parametrize("text", [YAML, json.dumps({"greet": ENTRY}, indent="\t", ensure_ascii=False)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(tmp_path, text, encoding):
    template = read(tmp_path, text.replace("\n", "\r\n").encode(encoding))["greet"]
    assert template.messages({"name": 0}) == [{"role": "user", "content": "Grüße {an} 0"}]
    assert template.default_config == {"temperature": 0.001}
    with pytest.raises(BadInput, match="variable 'name'"):
        template.messages({"who": "Ann"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must map"),
        ("a: [", "cannot be read"),
        (YAML + YAML, "'greet' is given twice"),
        (YAML.replace("prompt_template", "template"), "greet.template"),
        (YAML.replace("{who}", "{who.__class__}"), "not a plain"),
        (YAML.replace("{who}", "{who:>999999}"), "not a plain"),
        (YAML.replace("{who}", "{whom}"), "the template lacks"),
    ],
)
def test_a_wrong_file_names_the_cause(tmp_path, text, cause):
    with pytest.raises(StartupError, match=cause):
        read(tmp_path, text.encode())


@given(st.text("{}ab!:"), st.text("{}ab!:"))
def test_values_stay_text(a, b):
    template = PromptTemplate(prompt_template=[{"role": "user", "content": "{a}|{b}|{a}"}])
    assert template.messages({"a": a, "b": b})[0]["content"] == f"{a}|{b}|{a}"
