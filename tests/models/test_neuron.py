"""Inferentia's path runs on a fake chip. Most of these need optimum-neuron, which `make test-neuron` has."""

import importlib.util
import json
import shutil
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import sentence_transformers
import transformers

from tests.helpers import fake_chip, tiny_models
from tests.helpers.completions import choices, completion
from tests.helpers.files import drawing, encoded
from tests.helpers.language import Reference, tiny_language_model
from tests.support import TEXTS, Loaded, as_json, close_to, refusal
from tiffin.config.settings import Settings
from tiffin.engines.model import ModelSource
from tiffin.engines.neuron.choice import static_shape
from tiffin.errors import StartupError
from tiffin.messages import Request

SHAPES = {"hf_optimum_batch_size": 4, "hf_optimum_sequence_length": 64}
SHORT = [text[:40] for text in TEXTS]


@pytest.fixture(scope="module")
def chip(tmp_path_factory):
    if not importlib.util.find_spec("optimum"):
        pytest.skip("needs the neuron extra")
    fake_chip.install(tmp_path_factory.mktemp("aws"))


@pytest.fixture
def on_chip(chip, tmp_path):
    fake_chip.traced_shapes.clear()
    own = {
        "hf_device": "auto",
        "tiffin_engine": "auto",
        "neuron_rt_visible_cores": "0-1",
        "tiffin_cache_dir": tmp_path / "cache",
    }
    return lambda model, task=None, **settings: Loaded(model, task, **{**own, **settings})


def assert_as_on_a_cpu(model, folder, task, cases):
    """The CPU's answers are held against the libraries' elsewhere."""
    reference = Loaded(folder, task, tiffin_engine="torch")
    wanted = [reference.ask(inputs, **parameters) for inputs, parameters in cases]
    assert [as_json(reply) for reply in model.replies([Request(*case) for case in cases])] == close_to(wanted)
    assert 1 < max(each.items for each in model.passes) <= 4
    assert model.ask(cases[0][0], **cases[0][1]) == close_to(wanted[0])
    assert model.info["engine"] == "neuron"


def test_without_a_chip_the_cpu_serves_what_it_can(tiny_classifier, tmp_path):
    folder = shutil.copytree(tiny_classifier, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "neuron": {"static_batch_size": 2}}))
    (folder / "model.neuron").touch()
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartupError, match="compiled for Inferentia, and there is no /dev/neuron0"):
        Loaded(folder, hf_device="auto")
    assert static_shape(ModelSource(tiny_classifier, "cpu", 1, Settings(hf_device="auto", **SHAPES))) is None


def test_the_three_ways_give_the_librarys_answers(on_chip, tiny_classifier, tmp_path):
    def check(model, rows):
        assert [as_json(each) for each in model.replies(list(map(Request, SHORT)))] == close_to(wanted)
        assert (len(model.passes), model.info["static_batch_size"]) == (2, rows)

    wanted = list(map(transformers.pipeline("text-classification", str(tiny_classifier)), SHORT))
    model = on_chip(tiny_classifier, **SHAPES)
    check(model, 4)
    long = model.replies([Request("word " * 100, {"truncation": True})])[0]
    assert (long.tokens, long.truncated) == (64, 1)
    check(on_chip(tiny_classifier, **SHAPES), 4)
    assert fake_chip.traced_shapes == [(4, 64)]  # The second came from the cache.

    [compiled] = (tmp_path / "cache/neuron").glob("*/model.neuron")
    check(on_chip(compiled.parent, hf_optimum_batch_size=9), 4)
    with pytest.raises(StartupError, match="compiled for text-classification"):
        on_chip(compiled.parent, "token-classification")

    folder = shutil.copytree(tiny_classifier, tmp_path / "stated")
    config = json.loads((folder / "config.json").read_text())
    config["neuron"] = {"static_batch_size": 3, "static_sequence_length": 48}
    (folder / "config.json").write_text(json.dumps(config))
    check(on_chip(folder, **SHAPES), 3)
    assert fake_chip.traced_shapes == [(4, 64), (3, 48)]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"hf_optimum_batch_size": 2}, "set HF_OPTIMUM_SEQUENCE_LENGTH"),
        ({**SHAPES, "workers": 3}, "more than the 2 NeuronCores"),
        ({**SHAPES, "task": "summarization"}, "summarization cannot run on Inferentia"),
    ],
)
def test_what_cannot_be_compiled_is_named(on_chip, tiny_classifier, settings, words):
    with pytest.raises(StartupError, match=words):
        on_chip(tiny_classifier, **settings)


@pytest.mark.parametrize(
    ("class_name", "task", "inputs", "parameters"),
    [
        ("BertModel", "feature-extraction", SHORT, {}),
        ("BertForTokenClassification", "token-classification", SHORT, {}),
        ("BertForSequenceClassification", "sentence-ranking", [{"query": "a", "texts": SHORT}], {}),
        ("BertForQuestionAnswering", "question-answering", [{"question": "Who?", "context": TEXTS[-1]}],
         {"max_seq_len": 64, "doc_stride": 16}),
    ],
)  # fmt: skip
def test_text_tasks(on_chip, tmp_path, class_name, task, inputs, parameters):
    folder = tiny_models.save(tmp_path / "model", class_name, **({"num_labels": 1} if "ranking" in task else {}))
    assert_as_on_a_cpu(on_chip(folder, task, **SHAPES), folder, task, [(each, parameters) for each in inputs])


def test_fill_mask(on_chip, tmp_path):
    tokenizer = tiny_models.tokenizer()
    tokenizer.add_special_tokens({"mask_token": "[MASK]"})
    folder = tiny_models.save(tmp_path / "model", "BertForMaskedLM", tokenizer)
    assert_as_on_a_cpu(on_chip(folder, **SHAPES), folder, "fill-mask", [(f"{text} [MASK].", {}) for text in SHORT])


def test_embeddings_keep_their_pooling_and_prompts(on_chip, tmp_path):
    modules = importlib.import_module("sentence_transformers.models")
    parts = modules.Transformer(str(tiny_models.save(tmp_path / "bare", "BertModel"))), modules.Pooling(32, "cls")
    reference = sentence_transformers.SentenceTransformer(modules=[*parts, modules.Normalize()], prompts={"q": "Q: "})
    reference.save(str(tmp_path / "model"))
    wanted = {"embeddings": reference.encode(SHORT, prompt_name="q")}
    assert on_chip(tmp_path / "model", **SHAPES).ask(SHORT, prompt_name="q") == close_to(wanted)
    [compiled] = (tmp_path / "cache/neuron").glob("*/model.neuron")
    with pytest.raises(StartupError, match="compiled without its prompts"):
        on_chip(compiled.parent)
    shutil.copy(tmp_path / "model/config_sentence_transformers.json", compiled.parent)
    assert on_chip(compiled.parent).ask(SHORT, prompt_name="q") == close_to(wanted)
    pooling = tmp_path / "model/1_Pooling/config.json"
    pooling.write_text(json.dumps({**json.loads(pooling.read_text()), "include_prompt": False}))
    with pytest.raises(StartupError, match="skips the prompt"):
        on_chip(tmp_path / "model", **SHAPES)


def test_images(on_chip, tmp_path):
    config = transformers.ViTConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=32)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "model")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "model")
    cases = [(encoded(drawing(50 + seed, 40, seed)), {}) for seed in range(5)]
    model = on_chip(tmp_path / "model", hf_optimum_batch_size=4)
    assert_as_on_a_cpu(model, tmp_path / "model", "image-classification", cases)


@pytest.mark.parametrize("name", ["sound_classifier", "masked_ctc"])
def test_a_model_whose_answers_padding_would_change_does_not_start(tiny, name):
    chosen = {"hf_device": "auto", "tiffin_engine": "auto", "neuron_rt_visible_cores": "0-1"}
    with pytest.raises(StartupError, match="padding would change the answer"):
        Loaded(tiny(name), hf_optimum_sequence_length=16000, **chosen)


def test_a_language_model_batches_in_its_compiled_rows(on_chip, tmp_path, monkeypatch):
    import optimum.neuron

    folder = tiny_language_model(tmp_path / "model", "LlamaForCausalLM")
    reference = Reference(folder)
    # Its compiler cannot be stood in for. Our calls are held against the real signatures.
    library = create_autospec(optimum.neuron.NeuronModelForCausalLM)
    library.get_neuron_config.return_value = config = SimpleNamespace(on_device_sampling=True)
    library.export.return_value = library.return_value
    library.from_pretrained.return_value = fake_chip.SlottedModel(reference.model, 4, 64)
    monkeypatch.setattr(optimum.neuron, "NeuronModelForCausalLM", library)

    model = on_chip(folder, **SHAPES)
    asked = library.get_neuron_config.call_args.kwargs
    assert asked == {"batch_size": 4, "sequence_length": 64, "tensor_parallel_size": 2}
    assert vars(config) == {"on_device_sampling": False, "continuous_batching": True}
    prompts = {count: list(range(20, 20 + length)) for count, length in enumerate([9, 1, 30, 2, 1, 5, 17], 3)}
    generated = choices(model, [completion(prompt, count) for count, prompt in prompts.items()])
    assert [each.ids for each in generated] == [reference.tokens(prompt, count) for count, prompt in prompts.items()]
    assert max(each.items for each in model.passes) == 4
    assert "Inferentia" in refusal(model, "Hello", num_beams=2)
    assert "context holds 64" in refusal(model, "é" * 40)
    assert "cannot score a prompt" in refusal(model, "Hello", details=True, decoder_input_details=True)
