"""Under Triton's interpreter, whole models on the Triton engine give their libraries' answers."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer, models
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import pipeline

from benchmarks.servers import ROOT
from tests.helpers.completions import choices, completion, prompts
from tests.helpers.encoders import INPUTS, saved
from tests.helpers.families import FAMILIES, GENERAL, NATIVE, PAGED
from tests.helpers.language import Reference, tiny_language_model
from tests.support import Loaded, close_to
from tiffin.engines.model import ModelSource
from tiffin.errors import BadInput, InternalError, StartupError, TooLarge
from tiffin.messages import Request

triton = pytest.importorskip("triton")

from tiffin.engines.cuda import decoder, ops, text_model  # noqa: E402
from tiffin.engines.cuda.graphs import Graphs  # noqa: E402

ONE_LAYER = {"num_hidden_layers": 1}
UNDESCRIBED = {name: PAGED[name] for name in PAGED.keys() - NATIVE.keys()}


def quick(names, *chosen):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in chosen)) for name in sorted(names)]


def on_triton(folder, task=None, **settings):
    model = Loaded(folder, task, tiffin_engine="triton", **settings)
    assert model.info["engine"] == "triton", model.info["engine_reason"]
    return model


def assert_like_transformers(model, folder):
    """Sends staggered requests that share a prefix to a cache that is too small for them all."""
    reference, (shared, own, lone) = Reference(folder), prompts(29, 2, 1)
    cases, (work, replies) = [(shared, 8), (shared + own, 5), (lone, 4)], model.work()
    for number, (ids, count) in enumerate(cases):
        work.submit(number, completion(ids, count, details=True, decoder_input_details=number == 0))
        work.step()
    while work.delay() is not None:
        work.step()
    for number, (ids, count) in enumerate(cases):
        (choice,) = replies[number][0].result
        assert choice.ids == reference.tokens(ids, count)
        whole = ids + choice.ids
        right = reference.logprobs(whole)[range(len(whole) - 1), whole[1:]]
        scored = [token.logprob for token in (*choice.prompt[1:], *choice.tokens)]
        assert scored == close_to(right[0 if number == 0 else len(ids) - 1 :], 2e-3)
    assert replies[1][0].result[0].cached_tokens == 16


@pytest.mark.parametrize("name", quick(NATIVE, "qwen3"))
def test_described_decoders(name, tmp_path):
    class_name, changes = NATIVE[name]
    model = on_triton(tiny_language_model(tmp_path, class_name, **changes), tiffin_max_batch_size=2)
    assert model.info["generation_path"] == "native"
    assert_like_transformers(model, tmp_path)


@pytest.mark.parametrize("name", quick(UNDESCRIBED, "gemma2", "qwen3_5"))
def test_other_decoders_keep_their_modules(name, tmp_path):
    class_name, changes = UNDESCRIBED[name]
    model = on_triton(tiny_language_model(tmp_path, class_name, **changes), tiffin_max_batch_size=2)
    assert model.info["generation_path"] == "paged"
    assert_like_transformers(model, tmp_path)


@pytest.mark.slow
def test_the_general_path_samples_on_the_device_too(tmp_path):
    class_name, changes = GENERAL["bloom"]
    model = Loaded(tiny_language_model(tmp_path, class_name, **changes), tiffin_engine="triton")
    assert type(model.handler.path.batcher.sampler).__name__ == "DeviceSampler"
    wanted = [Reference(tmp_path).tokens(ids, 5, repetition_penalty=1.5) for ids in prompts(3, 9)]
    assert [
        x.ids for x in choices(model, [completion(ids, 5, repetition_penalty=1.5) for ids in prompts(3, 9)])
    ] == wanted


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tiny_language_model(tmp_path_factory.mktemp("llama"), "LlamaForCausalLM", **ONE_LAYER)
    return on_triton(folder, tiffin_kv_cache_mb=0.016), Reference(folder)  # The cache has four blocks.


def test_parameters_stops_and_preemption_with_a_step_in_flight(llama):
    (model, reference), (first, second, third) = llama, prompts(14, 15, 2)
    penalized = reference.tokens(first, 19, repetition_penalty=1.8)
    stopped = reference.tokens(second, 19)
    seeded = completion(third, 4, temperature=3, top_k=0, seed=7)
    requests = [completion(first, 19, repetition_penalty=1.8), completion(second, 30, stop_token_ids=stopped[-1:])]
    got = choices(model, [*requests, seeded, completion(third, 9, grammar={"type": "regex", "value": r"\d-[a-c]{2}"})])
    assert [got[0].ids, got[1].ids] == [penalized, stopped[: stopped.index(stopped[-1]) + 1]]
    assert re.fullmatch(r"\d-[a-c]{2}", got[3].text)
    report = model.handler.engine.report()
    assert report.preemptions and report.cache_used == 0
    assert got[2].ids == choices(model, [seeded])[0].ids != reference.tokens(third, 4)


def test_a_draft_is_computed_by_a_decode_graph(llama, monkeypatch):
    (model, reference), (ids,), sizes = llama, prompts(13), []
    wanted, replay = reference.tokens(ids, 9), Graphs.replay
    guessed = [*ids, *wanted[:5], wanted[5] + 1, *wanted[6:]]

    def draft(decoding, _):
        return {each: guessed[each.length : each.max_length - 1][:3] for each in decoding}

    monkeypatch.setattr(model.handler.path.batcher._scheduler, "_drafter", draft)
    monkeypatch.setattr(Graphs, "replay", lambda graphs, size: sizes.append(size) or replay(graphs, size))
    assert choices(model, [completion(ids, 9)])[0].ids == wanted and sizes == [4, 4, 4]


def test_beam_search_runs_on_the_shared_weights(llama):
    (model, reference), (ids,) = llama, prompts(5)
    assert choices(model, [completion(ids, 4, num_beams=3)])[0].ids == reference.tokens(ids, 4, num_beams=3)
    layer = model.handler.path.model.model.layers[0]
    joined, _ = model.handler.path.batcher._network._weights.of(["layers.0.mlp.gate_proj", "layers.0.mlp.up_proj"])
    assert layer.mlp.up_proj.weight.untyped_storage().data_ptr() == joined.untyped_storage().data_ptr()


def test_a_decode_graph_never_asks_the_device_for_a_value(llama, monkeypatch):
    """A fake tensor has no values, so a read that would break a capture raises here."""
    network = llama[0].handler.path.batcher._network
    monkeypatch.setattr(triton.runtime.interpreter.InterpretedFunction, "run", lambda *_, **__: None)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert network._graphs.replay(2).shape == (2, llama[0].handler.vocabulary.size)


def scaled_attention(monkeypatch):
    attend = ops.attend
    monkeypatch.setattr(
        ops, "attend", lambda *given: attend(*given[:-1], given[-1]._replace(scale=given[-1].scale * 1.1))
    )


def no_window(monkeypatch):
    attend = ops.attend
    monkeypatch.setattr(ops, "attend", lambda *given: attend(*given[:-1], given[-1]._replace(back=None)))


def one_stale_graph(monkeypatch):
    replay = Graphs.replay
    monkeypatch.setattr(Graphs, "replay", lambda graphs, size: replay(graphs, size).roll(int(size == 4), 1))


def no_feedback(monkeypatch):
    monkeypatch.setattr(decoder, "fill_in_flight", lambda ids, _: ids.clamp(min=0))


def no_compiler(monkeypatch):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(ops, "attend", fail)


@pytest.mark.parametrize(
    ("fault", "precision"),
    [
        (scaled_attention, "float16"),
        (no_compiler, "auto"),
        *(pytest.param(each, "float16", marks=pytest.mark.slow) for each in (no_window, one_stale_graph, no_feedback)),
    ],
)
def test_a_planted_fault_never_serves_a_decoder(fault, precision, tmp_path, monkeypatch, caplog):
    folder = tiny_language_model(tmp_path, "MistralForCausalLM", sliding_window=24, **ONE_LAYER)
    fault(monkeypatch)
    model = Loaded(folder, tiffin_engine="triton", tiffin_precision=precision)
    assert (model.info["engine"], model.info["generation_path"]) == ("torch", "paged")
    assert ("C compiler" if fault is no_compiler else "logits differ") in model.info["engine_reason"]
    assert caplog.messages == [f"Serving with torch: {model.info['engine_reason']}"]
    assert choices(model, [completion([30, 40], 3)])[0].ids == Reference(folder).tokens([30, 40], 3)


@pytest.fixture
def as_on_a_card(monkeypatch):
    monkeypatch.setattr(ModelSource, "may_halve", True)


def overflowing(folder, class_name, name):
    """Float32 can hold this model's activations, and float16 cannot."""
    import transformers

    model = getattr(transformers, class_name).from_pretrained(folder)
    model.get_parameter(name).data *= 1e6
    model.save_pretrained(folder)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("precision", ["float16", pytest.param("float32", marks=pytest.mark.slow)])
def test_a_decoder_is_halved_where_that_is_safe(precision, tmp_path, as_on_a_card):
    folder = tiny_language_model(tmp_path, "MistralForCausalLM", sliding_window=24, **ONE_LAYER)
    if precision == "float32":
        overflowing(folder, "MistralForCausalLM", "model.layers.0.mlp.up_proj.weight")
    assert on_triton(folder).info["precision"] == precision


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("precision", ["float16", "float32"])
def test_an_encoder_is_halved_where_that_is_safe(precision, tmp_path, as_on_a_card):
    folder = saved(tmp_path / "model", "BertForSequenceClassification", **ONE_LAYER)
    if precision == "float32":
        overflowing(folder, "BertForSequenceClassification", "bert.encoder.layer.0.intermediate.dense.weight")
    model = on_triton(folder)
    assert model.info["precision"] == precision
    assert model.ask(INPUTS[:2]) == close_to(pipeline("text-classification", folder, device="cpu")(INPUTS[:2]), 1e-2)


@pytest.mark.slow
def test_torch_takes_over_from_a_halved_decoder_with_the_checkpoints_weights(tmp_path, as_on_a_card, monkeypatch):
    no_compiler(monkeypatch)
    model = Loaded(tiny_language_model(tmp_path, "LlamaForCausalLM", **ONE_LAYER), tiffin_engine="triton")
    assert (model.info["engine"], model.handler.path.model.dtype) == ("torch", torch.float32)


@pytest.mark.parametrize("engine", quick(["auto", "torch", "triton"], "triton"))
def test_a_token_or_a_type_that_the_model_has_no_embedding_for_is_refused_alone(tmp_path, engine):
    folder = saved(tmp_path / "model", "BertForSequenceClassification", type_vocab_size=1, **ONE_LAYER)
    reference = pipeline("text-classification", folder, device="cpu")
    reference.tokenizer.add_tokens(["tiffin"])
    reference.tokenizer.save_pretrained(folder)
    model = Loaded(folder, tiffin_engine=engine, tiffin_cache_dir=tmp_path / "cache")
    assert model.info["engine"] == engine.replace("auto", "numba")
    token, fine, pair = model.replies([Request(x, {}) for x in ("a tiffin", "tea", {"text": "a", "text_pair": "b"})])
    assert (type(token.error), type(pair.error), fine.result) == (BadInput, BadInput, close_to(reference("tea")))


def test_a_planted_fault_never_serves_an_encoder(tmp_path, monkeypatch, caplog):
    scaled_attention(monkeypatch)
    info = Loaded(
        saved(tmp_path / "model", "BertModel", **ONE_LAYER),
        "feature-extraction",
        tiffin_engine="triton",
        tiffin_precision="float16",
    ).info
    assert info["engine"] == "torch" and "answers differ" in info["engine_reason"]
    assert caplog.messages == [f"Serving with torch: {info['engine_reason']}"]


def test_without_a_card_or_the_interpreter_the_start_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(StartupError, match="TRITON_INTERPRET=1"):
        on_triton(saved(tmp_path / "model", "BertForSequenceClassification"))


@pytest.mark.parametrize("family", quick(FAMILIES, "MPNet"))
def test_classifiers(tmp_path, family):
    folder = saved(tmp_path / "model", f"{family}ForSequenceClassification", num_labels=3)
    model, reference = on_triton(folder), pipeline("text-classification", folder, device="cpu")
    inputs, raw = [*INPUTS, {"text": "Good?", "text_pair": "No."}], {"top_k": None, "function_to_apply": "none"}
    assert model.ask(inputs, **raw) == close_to([reference(x, **raw) for x in inputs], 1e-4)
    assert [(each.items, each.padding) for each in model.passes] == [(len(inputs), 0)]


@pytest.mark.slow
@pytest.mark.parametrize("side", ["left", "right"])
def test_features_with_the_padding_that_a_caller_asks_for(tmp_path, side):
    folder = saved(tmp_path / "model", "RobertaModel")
    asked = {"tokenize_kwargs": {"padding": "max_length", "max_length": 14, "padding_side": side}}
    wanted = pipeline("feature-extraction", folder, device="cpu")(["a b", "c"], **asked)
    assert on_triton(folder, "feature-extraction").ask(["a b", "c"], **asked) == close_to(wanted, 1e-4)


@pytest.mark.slow
def test_cross_encoders(tmp_path):
    folder = saved(tmp_path / "model", "BertForSequenceClassification", num_labels=1)
    pairs = [["why?", text] for text in INPUTS]
    wanted = CrossEncoder(folder, device="cpu").predict(pairs)
    assert on_triton(folder, "sentence-ranking").ask(pairs) == close_to({"scores": wanted}, 1e-4)


@pytest.mark.parametrize("pooling", quick(["cls", "mean", "max"], "mean"))
def test_sentence_models_answer_the_neighbours_of_inputs_that_fail(tmp_path, pooling, monkeypatch):
    words = models.Transformer(saved(tmp_path / "base", "BertModel", **ONE_LAYER))
    modules = [words, models.Pooling(48, pooling), models.Dense(48, 12), models.Normalize()]
    (reference := SentenceTransformer(modules=modules, device="cpu")).save(str(tmp_path / "model"))
    model, launch = on_triton(tmp_path / "model"), text_model.CudaTextNetwork.launch

    def with_little_memory(network, packed):
        if len(packed.ids) > 30:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return launch(network, packed)

    monkeypatch.setattr(text_model.CudaTextNetwork, "launch", with_little_memory)
    overflows = reference.tokenizer.convert_tokens_to_ids("q")
    model.handler.encoder.network._weights["embeddings.word_embeddings.weight"][overflows] = torch.nan
    texts = ["a b", "c d e f g h i j", "k l m n o p r s t", "u v w x y z a b c d"]
    fine, huge, spoilt = model.replies([Request(each, {}) for each in (texts, "x y z " * 60, "q")])
    assert fine.result["embeddings"].tolist() == close_to(reference.encode(texts), 1e-4)
    assert (type(huge.error), type(spoilt.error)) == (TooLarge, InternalError)


# These are NVIDIA's limits for a block, in KB.
SHARED_MEMORY = {80: 163, 89: 99, 90: 227}


@pytest.mark.parametrize("shapes", quick(["common", "others"], "common"))
def test_every_kernel_compiles_within_each_cards_shared_memory(shapes):
    env = {**os.environ, "TRITON_INTERPRET": "0"}
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.helpers.compile_kernels", shapes], cwd=ROOT, env=env
    )
    built = [json.loads(line) for line in printed.splitlines()]
    sources = "".join(path.read_text() for path in (ROOT / "tiffin/engines/cuda/kernels").glob("*.py"))
    launched = set(re.findall(r"\b(_\w+)\[", sources))
    assert {(name, card) for name, card, _ in built} == {(name, card) for name in launched for card in SHARED_MEMORY}
    assert [each for each in built if each[2] > 1024 * SHARED_MEMORY[each[1]]] == []
