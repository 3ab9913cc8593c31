"""Our greedy and beam search find what transformers finds, on every architecture that uses them."""

import copy
from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tiffin.config.settings import Settings
from tiffin.engines.architectures.families import families
from tiffin.engines.model import ModelSource
from tiffin.engines.pipelines import tuning
from tiffin.engines.pipelines.generation import GenerationBatching
from tiffin.engines.pipelines.intercept import ModelCall

TOKENIZER = SimpleNamespace(pad_token_id=0, eos_token_id=1, sep_token_id=None)
options = st.fixed_dictionaries(
    {"num_beams": st.integers(1, 4), "max_new_tokens": st.integers(1, 16) | st.just(40)},
    optional={
        "early_stopping": st.sampled_from([True, False, "never"]),
        "length_penalty": st.sampled_from([-1.0, 0.0, 2.0]),
        "min_new_tokens": st.just(3),
        "no_repeat_ngram_size": st.just(3),
        "repetition_penalty": st.just(1.3),
        "suppress_tokens": st.just([3, 7]),
        "begin_suppress_tokens": st.just([1, 2, 4, 6, 8, 9]),
        "eos_token_id": st.just([1, 5]),
    },
)


def tiny_model(kind, head_size, **changes):
    ids = {
        "vocab_size": 14,
        "pad_token_id": 0,
        "eos_token_id": 1,
        "decoder_start_token_id": 0,
        "d_model": 2 * head_size,
    }
    if "t5" in kind:
        sizes = {"d_ff": 24, "d_kv": head_size, "num_layers": 2, "num_heads": 3, "relative_attention_max_distance": 20}
    else:
        each = {"layers": 2, "ffn_dim": 16, "attention_heads": 2}
        sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in each.items()}
        sizes |= {"init_std": 0.3, "scale_embedding": True}
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(
        transformers.AutoConfig.for_model(kind, **ids, **sizes, **changes)
    )
    for name, tensor in model.state_dict().items():  # Ones and zeros would hide a mistake in reading them.
        if tensor.ndim == 1 or name == "final_logits_bias":
            tensor += 0.2 * torch.randn_like(tensor)
    return model.eval()


def generated(output):
    return [[token for token in row if token > 1 and token != 5] for row in output.tolist()]


TEXT_TYPES = sorted(families("seq2seq").keys() - {"whisper"})


def cases(kinds, way):
    return [pytest.param(kind, way, marks=[pytest.mark.slow] * (kind not in ("t5", "bart"))) for kind in kinds]


@pytest.mark.parametrize(
    ("kind", "way"),
    [
        *cases(TEXT_TYPES, "oneDNN"),
        ("t5", "plain"),
        *cases(TEXT_TYPES, "native"),
    ],
)
def test_each_row_gets_what_the_library_finds_for_it_alone(monkeypatch, tmp_path, kind, way):
    if way == "plain":
        monkeypatch.setattr(tuning, "_works", lambda: False)
    reference = tiny_model(kind, 16 if way == "native" else 8)
    batching = GenerationBatching(
        copy.deepcopy(reference), TOKENIZER, source=ModelSource(tmp_path, "cpu", 2, Settings())
    )
    assert bool(batching.tuned.native) == (way == "native"), batching.tuned.reason

    @settings(max_examples=25)
    @given(
        st.lists(st.lists(st.integers(2, 13), min_size=1, max_size=40), min_size=1, max_size=4), options, st.booleans()
    )
    def check(texts, given_options, all_beams):
        given_options["num_return_sequences"] = given_options["num_beams"] if all_beams else 1
        given_options["max_new_tokens"] += given_options.get("min_new_tokens", 1)
        asked = [
            {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=int), **given_options}
            for ids in texts
        ]
        outputs = batching.run([ModelCall("generate", each) for each in asked])
        assert list(map(generated, outputs)) == [generated(reference.generate(**each)) for each in asked]
        assert batching.level == "any"

    check()


@pytest.mark.parametrize(
    ("engine", "reason"), [("auto", "failed its check: IndexError"), ("onnx", "TIFFIN_ENGINE=onnx")]
)
def test_a_model_that_the_native_engine_leaves_alone_still_answers(tmp_path, engine, reason):
    reference = tiny_model("bart", 16, max_position_embeddings=12)  # The check needs more positions.
    source = ModelSource(tmp_path, "cpu", 2, Settings(tiffin_engine=engine))
    batching = GenerationBatching(copy.deepcopy(reference), TOKENIZER, source=source)
    assert reason in batching.tuned.reason
    asked = {"input_ids": torch.tensor([[4, 5, 6]]), "max_new_tokens": 6}
    assert generated(batching.run([ModelCall("generate", asked)])[0]) == generated(reference.generate(**asked))
