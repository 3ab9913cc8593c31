"""Our greedy and beam search, on every architecture that uses it, against transformers' own."""

import copy
from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tiffin.engines.library import packing, search
from tiffin.engines.library.generation import GenerationSharing
from tiffin.engines.library.tap import Call

TOKENIZER = SimpleNamespace(pad_token_id=0, eos_token_id=1, sep_token_id=None)
options = st.fixed_dictionaries(
    {"num_beams": st.integers(1, 4), "max_new_tokens": st.integers(1, 16)},
    optional={
        "early_stopping": st.sampled_from([True, False, "never"]),
        "length_penalty": st.sampled_from([-1.0, 0.0, 2.0]),
        "min_new_tokens": st.just(3),
        "no_repeat_ngram_size": st.just(3),
        "repetition_penalty": st.just(1.3),
        "eos_token_id": st.just([1, 5]),
    },
)


def tiny_model(kind):
    ids = {"vocab_size": 14, "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0, "d_model": 16}
    if "t5" in kind:
        sizes = {"d_ff": 16, "d_kv": 4, "num_layers": 2, "num_heads": 2}
    else:
        each = {"layers": 2, "ffn_dim": 16, "attention_heads": 2}
        sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in each.items()} | {"init_std": 0.3}
    torch.manual_seed(0)
    return transformers.AutoModelForSeq2SeqLM.from_config(
        transformers.AutoConfig.for_model(kind, **ids, **sizes)
    ).eval()


def written(output):
    return [[token for token in row if token > 1 and token != 5] for row in output.tolist()]


@pytest.mark.parametrize(
    ("kind", "packs"),
    [
        *(pytest.param(x, True, marks=[pytest.mark.slow] * (x not in ("t5", "bart"))) for x in search.MODEL_TYPES),
        ("t5", False),
    ],
)
def test_each_row_gets_what_the_library_finds_for_it_alone(monkeypatch, kind, packs):
    if not packs:
        monkeypatch.setattr(packing, "_works", lambda: False)
    reference = tiny_model(kind)
    sharing = GenerationSharing(copy.deepcopy(reference), TOKENIZER)

    @settings(max_examples=25)
    @given(
        st.lists(st.lists(st.integers(2, 13), min_size=1, max_size=6), min_size=1, max_size=4), options, st.booleans()
    )
    def check(texts, given_options, all_beams):
        given_options["num_return_sequences"] = given_options["num_beams"] if all_beams else 1
        given_options["max_new_tokens"] += given_options.get("min_new_tokens", 1)
        asked = [
            {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=int), **given_options}
            for ids in texts
        ]
        outputs = sharing.run([Call("generate", each) for each in asked])
        assert list(map(written, outputs)) == [written(reference.generate(**each)) for each in asked]
        assert sharing.level == "any"

    check()
