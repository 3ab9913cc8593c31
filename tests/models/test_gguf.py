"""A GGUF file gives the answers of the model that it was made from, or says why it cannot be served."""

import gguf
import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer

from tests.helpers.completions import choices, completion, prompts, user
from tests.helpers.gguf_files import write_gguf
from tests.helpers.language import Reference, tiny_language_model
from tests.support import SMOL, Loaded, close_to
from tiffin.errors import StartupError

SIZES = {"intermediate_size": 96}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
FAMILIES = {
    "LlamaForCausalLM": {"attention_bias": True},
    "Qwen2ForCausalLM": {"tie_word_embeddings": True},
    "Qwen3ForCausalLM": {"head_dim": 32},
    "Gemma3ForCausalLM": {
        "num_hidden_layers": 6, "sliding_window": 8, "query_pre_attn_scalar": 16, "rope_parameters": GEMMA3_ROPE,
    },
}  # fmt: skip
(PROMPT,) = prompts(30)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_language_model(tmp_path_factory.mktemp("llama"), "LlamaForCausalLM", **SIZES, initializer_range=0.1)


def scores(model, ids=PROMPT):
    (choice,) = choices(model, [completion(ids, 0, details=True, decoder_input_details=True)])
    return [token.logprob for token in choice.prompt[1:]]


def right_scores(reference, ids=PROMPT):
    return reference.logprobs(ids)[range(len(ids) - 1), ids[1:]]


@pytest.mark.parametrize("class_name", FAMILIES)
def test_each_family_in_float32(class_name, tmp_path):
    folder = tiny_language_model(tmp_path / "source", class_name, **SIZES, **FAMILIES[class_name])
    model, reference = Loaded(write_gguf(folder, tmp_path / "model.gguf")), Reference(folder)
    assert model.info["engine"] == "numba" and scores(model) == close_to(right_scores(reference))
    assert choices(model, [completion(PROMPT, 4, num_beams=2)])[0].ids == reference.tokens(PROMPT, 4, num_beams=2)


def test_llama_3s_frequencies_are_read_from_their_factors(tmp_path):
    rope = {**LLAMA3, "original_max_position_embeddings": 8192}
    folder = tiny_language_model(tmp_path / "source", "LlamaForCausalLM", rope_parameters=rope)
    scaled = (reference := Reference(folder)).model.model.rotary_emb.inv_freq.numpy()
    factors = (5e5 ** -np.linspace(0, 1, 8, endpoint=False) / scaled).astype(np.float32)
    model = Loaded(write_gguf(folder, tmp_path / "model.gguf", extra_tensors={"rope_freqs.weight": factors}))
    assert model.handler.path.model.model.rotary_emb.inv_freq.tolist() == pytest.approx(scaled.tolist(), rel=1e-5)
    assert scores(model) == close_to(right_scores(reference))


def test_mixed_types_in_a_split_file_stay_packed_and_start_again_with_no_torch(llama, tmp_path):
    def kind(name):
        return "Q5_0" if "v_proj" in name else "F16" if "up_proj" in name else "Q4_0" if "mlp" in name else "Q8_0"

    write_gguf(llama, tmp_path / "mixed.gguf", kind, splits=9)
    reference = Reference(llama)
    for name, parameter in reference.model.named_parameters():
        stored = gguf.GGMLQuantizationType[kind(name) if parameter.ndim == 2 else "F32"]
        parameter.data = torch.tensor(gguf.dequantize(gguf.quantize(parameter.data.numpy(), stored), stored))
    first, second, unpacked = Loaded(tmp_path), Loaded(tmp_path), Loaded(tmp_path, tiffin_engine="torch")
    assert scores(unpacked) == close_to(right_scores(reference))
    # A packed product rounds its inputs to 8 bits.
    assert scores(first) == scores(second) == close_to(right_scores(reference), 0.1) and not second.handler.path.model
    held = sum(matrix.panels.nbytes for matrix in second.handler.path.batcher._network._stack.matrices.values())
    assert held < sum(path.stat().st_size for path in tmp_path.glob("*.gguf"))


def test_another_type_is_unpacked_and_the_log_says_so(tmp_path, caplog):
    folder = tiny_language_model(tmp_path / "source", "LlamaForCausalLM", intermediate_size=256)
    caplog.set_level("INFO", "tiffin")
    model = Loaded(write_gguf(folder, tmp_path / "model.gguf", lambda name: "TQ2_0" if "down" in name else "F32"))
    assert model.info["engine"] == "numba" and "Unpacking the weights in TQ2_0" in caplog.text


@pytest.mark.slow
def test_the_tokenizer_and_the_template_come_from_the_file(tmp_path, smol_reference):
    model = Loaded(write_gguf(SMOL, tmp_path / "smol.gguf", lambda _: "Q8_0"))
    text = "In  2024, 12345 Zoë's   teas 🎉\n\n\tcost $3.50 <|im_end|> 東京"
    # transformers 5 drops this tokenizer's splitting of digits, which its own file and llama.cpp both have.
    assert model.handler.tokenizer(text)["input_ids"] == Tokenizer.from_pretrained(SMOL).encode(text).ids
    (choice,) = choices(model, [completion(user("What is the capital of France?"), 20)])
    assert (choice.text, choice.finish) == (smol_reference.text(user("What is the capital of France?"), 20), "stop")


def cut(share):
    return lambda path: path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])


@pytest.mark.parametrize(
    ("options", "harm", "cause"),
    [
        *(({}, cut(share), "cut short") for share in (0.0001, 0.004, 0.5, 0.999)),
        ({}, lambda path: path.write_text("version https://git-lfs"), "not a GGUF file"),
        ({"family": "mamba"}, None, "its family is 'mamba'"),
        ({"llama__expert_count": 8}, None, "with experts"),
        ({"llama__pooling_type": 3}, None, "not a language model"),
        ({"llama__feed_forward_length": 64}, None, "has the shape"),
        ({"tokenizer__ggml__pre": "new"}, None, "tokenizer.ggml.pre='new'"),
        ({"extra_tensors": {"blk.0.ffn_up.bias": np.ones(96, np.float32)}}, None, "leave out.*blk.0.ffn_up.bias"),
        ({"extra_tensors": {"rope_freqs.weight": np.full(8, 2, np.float32)}}, None, "rotary frequencies"),
    ],
)
def test_a_file_that_cannot_be_served_stops_the_start(llama, tmp_path, options, harm, cause):
    path = write_gguf(llama, tmp_path / "model.gguf", **options)
    if harm:
        harm(path)
    with pytest.raises(StartupError, match=cause):
        Loaded(path)


def test_int4_rounds_an_ordinary_checkpoint(llama):
    model, wanted = Loaded(llama, tiffin_precision="int4"), right_scores(Reference(llama)).numpy()
    matrices = model.handler.path.batcher._network._stack.matrices
    down = transformers.AutoModelForCausalLM.from_pretrained(llama).model.layers[0].mlp.down_proj.weight
    assert (
        model.info["precision"] == "int4" and matrices["layers.0.mlp.down_proj"].panels.nbytes * 8 == 5 * down.numel()
    )
    assert 0 < np.abs(scores(model) - wanted).mean() < 0.3 * wanted.std()
