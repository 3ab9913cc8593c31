"""Builds a real, tiny Llama whose weights hold a script, since no model that small reasons or calls tools.

Its next token depends only on the last one, and its template, in Qwen3's format, picks the token to start from:

- With a tool named `weather`, it reasons (THOUGHT) and calls that with {"city": "Oslo"}.
- After a tool's result it answers FORECAST as JSON: in a call of `final_result` if there is such a tool, else as text.
- Otherwise it reasons (GREETING_THOUGHT) and says GREETING. With `enable_thinking: false`, it only says that.
"""

from itertools import pairwise

import tokenizers
import torch
import transformers

THOUGHT, GREETING_THOUGHT, GREETING = "I need the weather.", "They say hello.", "Hello there, Zoë."
FORECAST = {"city": "Oslo", "degrees": 12}

_BYTES = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
_END = "<|im_end|>"
_MARKS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_SCRIPTS = (
    ("(call)", "<think>", "\nI need", " the weather.\n", "</think>", "\n\n", "<tool_call>", "\n",
     '{"name": "weather", ', '"arguments": {"city"', ': "Os', 'lo"}}', "\n</tool_call>", _END),
    ("(forecast)", '{"city": "Oslo", ', '"degrees": 12}', _END),
    ("(final)", '{"name": "final_result", ', '"arguments": {"city": "Oslo", ', '"degrees": 12}}', _END),
    ("(muse)", "<think>\nThey", " say hello.", "\n</think>\n\n", "Hello", " there,", " Zoë.", _END),
    ("(greet)", "Hello"),
)  # fmt: skip
_TEMPLATE = """
{%- set names = (tools or []) | map(attribute="function.name") | list %}
{%- if tools %}<|im_start|>system
<tools>{{ tools | tojson }}</tools><|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if messages[-1].role == "tool" %}{{ "(final)" if "final_result" in names else "(forecast)" }}
{%- elif "weather" in names %}(call)
{%- elif enable_thinking is false %}(greet)
{%- else %}(muse){% endif %}{% endif %}"""


def scripted_model(folder):
    tokenizer = _tokenizer()
    width = -(-len(tokenizer) // 64) * 64
    sizes = {"hidden_size": width, "intermediate_size": 16, "num_attention_heads": 1, "head_dim": 16}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=8192, **sizes, bos_token_id=None
    )
    config.eos_token_id = tokenizer.eos_token_id
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    model.model.layers[0].self_attn.o_proj.weight.zero_()
    model.model.layers[0].mlp.down_proj.weight.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(len(tokenizer), width))
    model.lm_head.weight.zero_()[tokenizer.eos_token_id] = 1
    for script in _SCRIPTS:
        for before, after in pairwise(tokenizer.convert_tokens_to_ids(list(map(_spelled, script)))):
            model.lm_head.weight[after, before] = 3
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _spelled(piece):
    """Returns a piece as the vocabulary spells it. A piece of JSON is an added token, which is spelled as it is."""
    return piece if '"' in piece else _BYTES.pre_tokenize_str(piece)[0][0]


def _tokenizer():
    """Returns a tokenizer of bytes, with a token for each piece of the scripts."""
    pieces = dict.fromkeys([*sorted(_BYTES.alphabet()), *(_spelled(each) for one in _SCRIPTS for each in one)])
    merges = [(_spelled("\n"), _spelled("\n"))]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(pieces)}, merges))
    core.pre_tokenizer, core.decoder = _BYTES, tokenizers.decoders.ByteLevel()
    # Where a schema leaves no choice, only the tokenizer's own spelling is allowed, which must then be the script's.
    starts = [each[:end] for one in _SCRIPTS for each in one if '"' in each for end in range(2, len(each) + 1)]
    core.add_tokens([*_MARKS, *(script[0] for script in _SCRIPTS), *starts])
    core.add_special_tokens(["<|im_start|>", _END])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_END, chat_template=_TEMPLATE)
