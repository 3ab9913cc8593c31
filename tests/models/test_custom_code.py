"""A repository's own handlers, hooks and requirements run as they do in the toolkit."""

import json
import shutil
import sys
import textwrap

import pytest
import transformers

from benchmarks.servers import ROOT
from tests.helpers.files import MEDIA, drawing, opened, saved
from tests.helpers.in_process import front
from tests.helpers.servers import call
from tests.support import Loaded, as_json, close_to
from tiffin.config.settings import Settings
from tiffin.errors import BadInput, InternalError, StartupError
from tiffin.messages import Blob, Request
from tiffin.runner.load import load_handler

ECHO = """
    class EndpointHandler:
        def __init__(self, path):
            self.path = path

        def __call__(self, data):
            inputs = data.get("inputs")
            if inputs == "fail":
                raise SystemExit("no such thing")
            if hasattr(inputs, "size"):
                return inputs.rotate(90, expand=True)
            return None if inputs == "nothing" else len(inputs) if isinstance(inputs, bytes) else data
"""


@pytest.fixture
def custom(tmp_path, monkeypatch):
    """Writes files into a model's folder, and loads it."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(files, **settings):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        return Loaded(tmp_path, **settings)

    return load


def raw(body):
    return Request(Blob(json.dumps(body).encode(), "application/json"))


def test_a_handler_gets_the_whole_body_and_its_result_is_written_by_accept(custom):
    with front(custom({"handler.py": ECHO})) as server:
        body = {"inputs": "a", "date": "today"}
        assert call(server, body).json == body
        assert call(server, body, "/?top_k=2").json == {**body, "parameters": {"top_k": 2}}
        assert call(server, {"inputs": "nothing"}).status == 204
        failed = call(server, {"inputs": "fail"})
        assert (failed.status, failed.json) == (400, {"error": "SystemExit: no such thing"})

        sound, photo = (MEDIA / "welcome.wav").read_bytes(), saved(drawing(30, 20))
        assert call(server, sound, headers={"Content-Type": "audio/wav"}).json == len(sound)
        assert opened(call(server, photo).json).size == (20, 30)
        assert opened(call(server, photo, headers={"Accept": "image/jpeg"}).body).format == "JPEG"
        assert call(server, body, headers={"Accept": "image/png"}).status == 406


def test_a_handler_of_sound_gets_bytes_or_samples_as_in_the_toolkit(custom):
    with front(custom({"handler.py": ECHO}, task="audio-classification")) as server:
        assert call(server, {"inputs": "AAAA", "parameters": {}}).json == 3
        assert len(call(server, {"inputs": [0.5] * 160_000}).json["inputs"]) == 160_000


def test_a_handler_under_another_name_imports_its_neighbours(custom):
    source = """
        import numpy, torch, tiffin_test_helper
        from huggingface_inference_toolkit.logging import logger

        class EndpointHandler:
            def __init__(self, path):
                logger.info(path)

            def __call__(self, data):
                return {1: tiffin_test_helper.WORD, "n": numpy.float32(0.5), "t": torch.eye(2)[:, 0]}
    """
    model = custom({"mine.py": source, "tiffin_test_helper.py": "WORD = 'a'"}, hf_default_pipeline_name="mine.py")
    assert model.ask({}) == {"1": "a", "n": 0.5, "t": [1, 0]}


def test_an_ignored_handler_is_never_imported(custom, tmp_path, tiny_classifier):
    shutil.copytree(tiny_classifier, tmp_path, dirs_exist_ok=True)
    model = custom({"handler.py": "raise SystemExit"}, ignore_custom_handler=True, tiffin_engine="torch")
    assert model.info["task"] == "text-classification"


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="transformers 4 has the pipeline")
def test_a_handler_for_transformers_4_is_told_to_pin_it(custom):
    with pytest.raises(StartupError, match=r"add the line transformers<5 to .*requirements\.txt"):
        custom({"handler.py": (ROOT / "examples/endpoint_handler/handler.py").read_text()})


def test_tiffin_batch_gets_several_callers_and_a_bad_one_fails_alone(custom):
    source = """
        class EndpointHandler:
            def __init__(self, path): ...

            def tiffin_batch(self, bodies):
                return [[10 / body.pop("inputs"), len(bodies)] for body in bodies]
    """
    model = custom({"handler.py": source})
    assert list(map(as_json, model.replies([Request({"inputs": n}) for n in (1, 2, 5)]))) == [[10, 3], [5, 3], [2, 3]]
    first, bad, last = model.replies([Request({"inputs": n}) for n in (1, 0, 5)])
    assert (as_json(first)[0], type(bad.error), as_json(last)[0]) == (10, BadInput, 2)


def test_array_hooks_batch_items_across_requests(custom):
    source = """
        import json
        def model_fn(folder): return []
        def warm_up(model): model.append("warm")
        def input_array_fn(body, content_type): return json.loads(body)["texts"]
        def predict_array_fn(items, model): return [f"{item} {len(items)} {model[0]}" for item in items if item]
        def output_array_fn(results, content_type): return json.dumps({content_type: results})
    """
    model = custom({"inference.py": source})
    replies = model.replies([raw({"texts": ["a", "b"]}), raw({"texts": []}), raw({"texts": ["c"]})])
    assert [as_json(each)["application/json"] for each in replies] == [["a 3 warm", "b 3 warm"], [], ["c 3 warm"]]
    short, broken = model.replies([raw({"texts": [""]}), raw({})])
    assert (type(short.error), str(broken.error)) == (InternalError, "KeyError: 'texts'")


def test_parameters_that_array_hooks_would_never_see_are_refused(custom):
    model = custom({"inference.py": "def model_fn(folder): ...\ndef predict_array_fn(items, model): return items"})
    unset, given = model.replies([raw({"inputs": ["a"], "parameters": {"top_k": value}}) for value in (None, 2)])
    assert as_json(unset) == ["a"]
    assert isinstance(given.error, BadInput) and "'top_k'" in str(given.error)


SERVE = "def model_fn(folder): return folder\ndef predict_fn(data, model): return [model]"


@pytest.mark.parametrize(("name", "program"), [("code/serve.py", "serve.py"), ("serve.py", "serve")])
def test_sagemaker_program_names_the_hooks(custom, tmp_path, name, program):
    model = custom({name: SERVE, "handler.py": ECHO}, sagemaker_program=program)
    assert as_json(model.replies([raw({"inputs": "a"})])[0]) == [str(tmp_path)]
    with pytest.raises(StartupError, match=r"SAGEMAKER_PROGRAM names code/other\.py"):
        custom({}, sagemaker_program="other.py")


def test_sagemakers_model_data_may_hold_only_the_hooks(custom, tmp_path, tmp_path_factory):
    base = tmp_path_factory.mktemp("ml")
    (base / "model/code").mkdir(parents=True)
    (base / "model/code/serve.py").write_text(SERVE)
    model = custom({"config.json": "{}"}, sagemaker_base_dir=base, sagemaker_program="serve.py")
    assert as_json(model.replies([raw({"inputs": "a"})])[0]) == [str(tmp_path)]


def test_a_models_own_handlers_folder_wins_over_the_checkouts(custom, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    try:
        model = custom({"handler.py": "from handlers.mine import EndpointHandler", "handlers/mine.py": ECHO})
        assert model.ask({"inputs": "a"}) == {"inputs": "a"}
    finally:
        for name in ("handlers", "handlers.mine"):
            sys.modules.pop(name, None)


def test_transform_fn_gets_the_raw_body_and_a_context(custom, tmp_path):
    source = """
        def model_fn(folder, context): return context.system_properties["model_dir"]
        def transform_fn(model, body, content_type, accept):
            return f"{model} {body!r} {content_type} {accept}", "text/x"
    """
    with front(custom({"code/inference.py": source}, tiffin_predict_route="/predictions/model")) as server:
        headers = {"Content-Type": "text/csv; charset=latin-1", "Accept": "text/html"}
        answer = call(server, "é".encode("latin-1"), "/predictions/model", headers)
        assert answer.body.decode() == f"{tmp_path} 'é' text/csv text/html"
        assert (answer.headers.get_content_type(), answer.headers["Content-Security-Policy"]) == ("text/x", "sandbox")
        assert call(server, b"\xff", headers={"Content-Type": "x/y"}).body.endswith(b"b'\\xff' x/y application/json")


def test_transform_fn_cannot_be_mixed_with_the_hooks_that_it_replaces(custom):
    with pytest.raises(StartupError, match="has transform_fn"):
        custom({"inference.py": "transform_fn = input_fn = print"})


@pytest.mark.parametrize(
    ("source", "batched"),
    [("", True), ("def predict_fn(data, model): return model(data['inputs'])", False)],
)
def test_hooks_may_leave_the_model_to_us(custom, tmp_path, tiny_classifier, source, batched):
    shutil.copytree(tiny_classifier, tmp_path, dirs_exist_ok=True)
    model = custom(
        {"inference.py": f"def output_fn(result, accept): return result[0]\n{source}"}, tiffin_engine="torch"
    )
    replies = model.replies([raw({"inputs": text}) for text in "ab"])
    reference = transformers.pipeline("text-classification", tiny_classifier, device="cpu")
    assert list(map(as_json, replies)) == close_to(reference(["a", "b"]))
    assert (replies[0].batch_size == 2) == batched


def test_requirements_that_cannot_be_met_stop_the_start(custom, tmp_path):
    with pytest.raises(StartupError, match="pip could not install"):
        custom({"handler.py": ECHO, "requirements.txt": "./absent.whl"}, tiffin_cache_dir=tmp_path / "cache")


def test_the_requirements_of_an_ignored_handler_are_not_installed(tmp_path, tiny_classifier):
    folder = shutil.copytree(tiny_classifier, tmp_path / "model")
    (folder / "requirements.txt").write_text("./absent.whl")
    settings = Settings(hf_model_dir=folder, ignore_custom_handler=True, tiffin_engine="torch")
    assert load_handler(settings)[1]["task"] == "text-classification"


def test_hooks_around_our_model_answer_every_row(tiny_classifier, tmp_path):
    folder = shutil.copytree(tiny_classifier, tmp_path / "model")
    (folder / "inference.py").write_text("def output_fn(prediction, accept): return prediction")
    [reply] = Loaded(folder, tiffin_engine="torch").replies([Request(Blob(b"inputs\na\nb\n", "text/csv"))])
    assert as_json(reply) == close_to(transformers.pipeline("text-classification", tiny_classifier)(["a", "b"]))
