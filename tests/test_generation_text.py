"""From logits to tokens, and from tokens to text, stops and tool calls."""

import functools
import json
from collections import Counter

import numpy as np
import pytest
import tokenizers
import torch
import transformers as t
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from tokenizers import decoders

from tests.language import byte_tokenizer
from tiffin.engines.generation.batcher import Sampling
from tiffin.engines.generation.sampling import SequenceSampler
from tiffin.engines.generation.sequence_state import Options, Prompt, SequenceState
from tiffin.engines.generation.text import Detokenizer, Needles
from tiffin.engines.generation.tool_calls import ToolCallReader
from tiffin.engines.generation.vocabulary import Vocabulary


@functools.cache
def llama_tokenizer():
    """As Llama 2's and TinyLlama's: a mark for a space, bytes for the rest, and no space at the very start."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    core = tokenizers.Tokenizer(model)
    core.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return t.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


TEXT = st.text("ab \né東🙂", max_size=12)


@pytest.mark.parametrize("make", [byte_tokenizer, llama_tokenizer])
@given(prompt=TEXT, text=TEXT, special_at=st.integers(0, 20))
def test_pieces_join_to_the_text(make, prompt, text, special_at):
    tokenizer = make()
    before, ids = (tokenizer.encode(each, add_special_tokens=False) for each in ("b" + prompt, text))
    ids.insert(special_at, tokenizer.eos_token_id)
    detokenizer = Detokenizer(tokenizer.backend_tokenizer.decode, before, {tokenizer.eos_token_id})
    assert "".join(map(detokenizer.push, ids)) == text
    assert detokenizer.flush() == ""


@given(st.lists(st.integers(20, 280), min_size=1, max_size=20))
def test_broken_characters_come_out_as_the_tokenizer_writes_them(ids):
    decode = byte_tokenizer().backend_tokenizer.decode
    detokenizer = Detokenizer(decode, [], ())
    assert "".join(map(detokenizer.push, ids)) + detokenizer.flush() == decode(ids)


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_a_stop_is_found_however_the_text_is_cut(pieces, stops):
    whole, needles, clear, found = "".join(pieces), Needles(stops), "", None
    for piece in pieces:
        text, found = needles.feed(piece)
        clear += text
        if found:
            break
    ends = [end for end in range(len(whole) + 1) if whole[:end].endswith(tuple(stops))]
    assert clear + (found or needles.held) == whole[: ends[0] if ends else None]
    assert bool(found) == bool(ends)


def written(text, least=0, **options):
    tokenizer = byte_tokenizer()
    ids = tokenizer.encode(text)
    state = SequenceState(Prompt([20], len(ids), least), Options(**options), Vocabulary(tokenizer, len(tokenizer)))
    whole = state.push(ids[0])
    while not whole.finish:
        whole.extend(state.push(ids[state.generated]))
    return whole.text, whole.finish


def test_stop_strings():
    assert written("1, 2, 3, 4", stop=(", 3",)) == ("1, 2", "stop")
    assert written("1, 2, 3, 4", stop=(", 3",), include_stop=True) == ("1, 2, 3", "stop")
    assert written("1, 2, ", stop=(", 3",)) == ("1, 2, ", "length")
    assert written("1,2,3,4", least=2, stop=(",",)) == ("1,2", "stop")


CALL = '{"name": "weather", "arguments": {"city": "Zürich </tool_call>"}}'
ARGUMENTS = {"city": "Zürich </tool_call>"}


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>", "", 2),
        (f"Let me look. <tool_call>{CALL}</tool_call> Done.", "Let me look. Done.", 1),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", "", 2),
        (f"[TOOL_CALLS]weather[ARGS]{json.dumps(ARGUMENTS)}", "", 1),
        (CALL.replace("arguments", "parameters"), "", 1),
        (f"<|python_tag|>{CALL}; {CALL}", "", 2),
        (f"[1] <tool_call> is it: <tool_call>{CALL} and <tool_call>{CALL}", "[1] <tool_call> is it: and ", 2),
        (json.dumps({"name": "weather", "arguments": json.dumps(ARGUMENTS)}), "", 1),
        (*['{"name": "weather", "arguments": {"x": 1e999}}'] * 2, 0),
        *((text, text, 0) for text in ("a < b <tool", ' {"name": "Ann", "arguments": {}}', "<tool_call>{", "[1] It")),
    ],
)
@pytest.mark.parametrize("size", [1, 3, 1000])
def test_tool_calls_are_read_however_the_text_is_cut(text, content, calls, size):
    reader = ToolCallReader(["weather"])
    passed = "".join(reader.feed(text[at : at + size]) for at in range(0, len(text), size))
    rest, found = reader.end()
    assert passed + rest == content
    assert [(call.name, json.loads(call.arguments)) for call in found] == [("weather", ARGUMENTS)] * calls


@given(
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0.3, 1.0, 1.7]),
    top_k=st.sampled_from([1, 5, 1000]),
    top_p=st.sampled_from([0.0, 0.5, 0.93, 1.0]),
    min_p=st.sampled_from([0.0, 0.05]),
    typical_p=st.sampled_from([0.6, 1.0]),
    penalty=st.sampled_from([0.7, 1.0, 1.5]),
)
def test_the_chances_are_transformers(seed, temperature, top_k, top_p, min_p, typical_p, penalty):
    logits, prompt = np.random.default_rng(seed).normal(0, 2, 600).astype(np.float32), list(range(0, 600, 3))
    steps = [t.RepetitionPenaltyLogitsProcessor(penalty), t.TemperatureLogitsWarper(temperature)]
    steps += [t.TopKLogitsWarper(top_k), t.TopPLogitsWarper(top_p), t.MinPLogitsWarper(min_p)]
    steps += [t.TypicalLogitsWarper(typical_p)] if typical_p < 1 else []
    wanted = t.LogitsProcessorList(steps)(torch.tensor([prompt]), torch.tensor(logits[None])).softmax(-1)[0]
    sampler = SequenceSampler(Sampling(temperature, top_k, top_p, min_p, typical_p, penalty), prompt, [0])
    scores = sampler.scores(logits, None)
    weights = sampler.weights(scores - scores.max())
    assert np.allclose(weights / weights.sum(), wanted, atol=1e-5)


def test_tokens_are_drawn_by_their_chances():
    probabilities = {0: 0.4, 255: 0.1, 256: 0.25, 300: 0.05, 699: 0.2}
    logits = np.full(700, -np.inf, np.float32)
    logits[list(probabilities)] = np.log(list(probabilities.values()))
    sampler = SequenceSampler(Sampling(temperature=1), [], [0])
    drawn = Counter(sampler.pick(logits, None) for _ in range(4000))
    assert (
        chisquare([drawn[token] for token in probabilities], [4000 * each for each in probabilities.values()]).pvalue
        > 0.01
    )


def test_presence_and_frequency_count_only_what_was_written():
    sampler = SequenceSampler(Sampling(presence_penalty=0.5, frequency_penalty=0.25, logit_bias={2: -1}), [1], [0])
    logits = np.array([9, 1, 1], np.float32)
    assert [sampler.pick(logits, None) for _ in range(3)] == [0, 0, 0]
    assert sampler.scores(logits, None).tolist() == [9 - 0.5 - 3 * 0.25, 1, 0]
