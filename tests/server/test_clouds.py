"""The built bento is started as each platform starts a container."""

import csv
import io
import json
import shutil
from contextlib import contextmanager

import pytest
import transformers
from gcp_storage_emulator.server import create_server
from google.cloud import storage

from benchmarks.servers import ROOT, free_port
from tests.helpers.containers import container
from tests.helpers.files import drawing, encoded
from tests.helpers.servers import call, get
from tests.support import RESNET, SMOL, SQUAD, TEXTS, close_to
from tiffin.config.settings import Settings
from tiffin.errors import StartupError
from tiffin.hub.fetch import model_folder

VERTEX_HEALTH = "/v1/endpoints/12/deployedModels/34"
VERTEX_PREDICT = f"{VERTEX_HEALTH}:predict"
VERTEX = {
    "AIP_MODE": "PREDICTION",
    "AIP_HTTP_PORT": "{port}",
    "AIP_HEALTH_ROUTE": VERTEX_HEALTH,
    "AIP_PREDICT_ROUTE": VERTEX_PREDICT,
    "AIP_STORAGE_URI": "",
}
SHORT = [text[:60] for text in TEXTS]


@pytest.fixture(scope="module")
def pipeline(tiny_classifier):
    return transformers.pipeline("text-classification", str(tiny_classifier))


@pytest.fixture
def bucket(monkeypatch):
    port = free_port()
    emulator = create_server("127.0.0.1", port, in_memory=True, default_bucket="models")
    emulator.start()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    yield storage.Client().bucket("models")
    emulator.stop()


@contextmanager
def ready(server, probe):
    with server:
        server.wait_until_ready(probe)
        yield server


def invoke(server, text, content_type, accept="*/*"):
    return call(server, text.encode(), "/invocations", {"Content-Type": content_type, "Accept": accept})


def lines(answer):
    assert answer.status == 200 and answer.body.endswith(b"\n")
    return [json.loads(line) for line in answer.body.splitlines()]


def test_vertex_ai(bento, bucket, tiny_classifier, pipeline):
    for file in tiny_classifier.iterdir():
        bucket.blob(f"mine/{file.name}").upload_from_filename(file)
    bucket.blob("mine-old/config.json").upload_from_string("another model")
    env = {**VERTEX, "AIP_STORAGE_URI": "gs://models/mine", "TIFFIN_API_KEY": "key"}
    with ready(container(bento, env), VERTEX_HEALTH) as server:
        assert call(server, {"instances": ["a"]}, VERTEX_PREDICT).status == 401
        server.headers = {"X-API-Key": "key"}

        def predict(**body):
            return call(server, body, VERTEX_PREDICT)

        own = {"inputs": "mine", "parameters": {"top_k": 1}}
        wanted = [*(pipeline(text, top_k=2) for text in SHORT), pipeline("mine", top_k=1)]
        assert predict(instances=[*SHORT, own], parameters={"top_k": 2}).json == {"predictions": close_to(wanted)}
        assert predict(instances=list("abcdefgh")).headers["X-Batch-Size"] == "8"
        many = [str(number) for number in range(600)]
        assert predict(instances=many).json["predictions"] == close_to([[each] for each in pipeline(many)])
        asked = call(server, {"instances": ["a"]}, VERTEX_PREDICT + "?top_k=2")
        assert asked.json["predictions"] == close_to([pipeline("a", top_k=2)])
        assert predict(instances=[]).json == {"predictions": []}
        assert predict(inputs="raw").json == close_to(pipeline("raw"))
        for body, words in [
            ({"instances": [7]}, "instances[0]"),
            ({"instances": [{"b64": "R3JlZW4gdGVh"}, 7]}, 'instances[0]: "b64"'),
            ({"instances": [{"inputs": "a", "parameters": 5}]}, "instances[0]"),
            ({"instances": "text"}, '"instances"'),
            ({"instances": ["a"], "parameters": []}, '"parameters"'),
        ]:
            answer = predict(**body)
            assert answer.status == 400 and words in answer.json["error"]


@pytest.mark.slow
def test_vertex_ai_with_images_and_language(bento):
    with ready(container(bento, {**VERTEX, "HF_MODEL_ID": RESNET}), VERTEX_HEALTH) as server:
        pictures = [drawing(300, 200, seed) for seed in range(2)]
        answer = call(server, {"instances": [{"b64": encoded(pictures[0])}, encoded(pictures[1])]}, VERTEX_PREDICT)
        assert answer.json["predictions"] == close_to(transformers.pipeline("image-classification", RESNET)(pictures))
    with ready(container(bento, {**VERTEX, "HF_MODEL_ID": SMOL}), VERTEX_HEALTH) as server:
        prompts, parameters = ["One, two,", "The capital of France is"], {"max_new_tokens": 4, "do_sample": False}
        answer = call(server, {"instances": prompts, "parameters": parameters}, VERTEX_PREDICT)
        reference = transformers.pipeline("text-generation", SMOL, dtype="float32")
        assert answer.json["predictions"] == [reference(prompt, **parameters) for prompt in prompts]


def test_a_copy_from_storage_follows_the_bucket(bucket, tmp_path):
    def folder(uri="gs://models/m/"):
        return model_folder(Settings(aip_storage_uri=uri, tiffin_cache_dir=tmp_path))

    bucket.blob("m/config.json").upload_from_string("1")
    bucket.blob("m/pooling/config.json").upload_from_string("2")
    first = folder()
    assert (first / "pooling/config.json").read_text() == "2" and folder() == first
    bucket.blob("m/config.json").upload_from_string("3")
    assert (folder() / "config.json").read_text() == "3"
    for uri, words in [
        ("gs://models/none", "holds no files"),
        ("gs://missing/m", "cannot copy"),
        ("s3://models/m", "gs://bucket"),
    ]:
        with pytest.raises(StartupError, match=words):
            folder(uri)


def sagemaker(bento, **env):
    return ready(container(bento, {"SAGEMAKER_BIND_TO_PORT": "{port}", **env}, "serve"), "/ping")


def test_a_sagemaker_endpoint(bento, tiny_classifier, pipeline, tmp_path):
    shutil.copytree(tiny_classifier, tmp_path / "model")
    with sagemaker(bento, SAGEMAKER_BASE_DIR=str(tmp_path)) as server:
        assert get(server, "/ping")[::2] == (200, b"")
        assert call(server, {"inputs": "one"}, "/invocations").json == close_to(pipeline("one"))
        wanted = pipeline(["one", "two, three"])
        assert invoke(server, 'inputs\none\n"two, three"\n', "text/csv").json == close_to(wanted)
        table = invoke(server, 'inputs\none\n"two, three"\n', "text/csv", "text/csv").body.decode()
        assert [{**row, "score": float(row["score"])} for row in csv.DictReader(io.StringIO(table))] == close_to(wanted)
        answer = invoke(server, '"one"\n"two, three"', "application/jsonlines", "application/jsonlines")
        assert lines(answer) == close_to([[each] for each in wanted])
        assert invoke(server, "{", "application/json").status == 400
        assert invoke(server, '{"inputs": "a"}', "application/json", "image/png").status == 406


def test_a_sagemaker_batch_transform(bento, tiny_classifier, pipeline, tmp_path):
    shutil.copytree(tiny_classifier, tmp_path / "model" / "packed-with-its-folder")
    env = {"SAGEMAKER_BASE_DIR": str(tmp_path), "SAGEMAKER_BATCH": "true", "SAGEMAKER_MAX_PAYLOAD_IN_MB": "3"}
    with sagemaker(bento, **env) as server:
        stated = get(server, "/execution-parameters").json
        assert stated == {"MaxConcurrentTransforms": 2, "BatchStrategy": "MULTI_RECORD", "MaxPayloadInMB": 3}
        records = ['{"inputs": "one"}', "{oops", '{"inputs": 7}', '{"inputs": "two", "parameters": {"top_k": 2}}']
        for content_type in ("application/json", "application/jsonlines"):
            results = lines(invoke(server, "\r\n".join(records) + "\r\n", content_type))
            assert results[::3] == close_to([pipeline("one"), pipeline("two", top_k=2)])
            assert "not valid JSON" in results[1]["error"] and "a string" in results[2]["error"]
        # However the file is cut, each record gets the same line.
        cut = (invoke(server, f"{each}\n{records[0]}", "application/json") for each in records)
        assert [lines(each)[0] for each in cut] == close_to(results)
        assert invoke(server, records[1], "application/json").status == 400
        wanted = close_to([pipeline("one"), pipeline("two, three")])
        for text, header in (('one\n"two, three"\n', []), ('\ufeffinputs\r\none\r\n"two, three"', ["output"])):
            assert lines(invoke(server, text, "text/csv")) == wanted
            table = invoke(server, text, "text/csv", "text/csv").body.decode()
            *above, one, two = (cell for [cell] in csv.reader(io.StringIO(table)))
            assert above == header and [json.loads(one), json.loads(two)] == wanted

        body = b'one\nInputs\n""\n"open\ntwo, three\nbad \xff\nshut"\n'
        results = lines(call(server, body, "/invocations", {"Content-Type": "text/csv"}))
        assert [*results[:3], results[6]] == close_to(list(map(pipeline, ["one", "Inputs", "", 'shut"'])))
        assert all(x in each["error"] for x, each in zip(("quote", "2 cells", "utf-8"), results[3:6], strict=True))
        assert lines(invoke(server, "a, b\n", "text/tab-separated-values")) == close_to([pipeline("a, b")])
        assert len(lines(invoke(server, '{"inputs": ["cut\n' * 80 + records[0], "application/json"))) == 81
        assert "first line" in lines(invoke(server, "A title\ninputs\na", "text/csv"))[1]["error"]
        assert invoke(server, "\n", "text/csv")[::2] == (200, b"")
        for header in ("id,inputs", "id;inputs", "id\tinputs"):
            assert "exactly inputs" in invoke(server, f"{header}\n1,a", "text/csv").json["error"]


@pytest.mark.slow
def test_a_batch_transform_of_questions_and_of_custom_code(bento, tmp_path):
    with sagemaker(bento, SAGEMAKER_BATCH="true", HF_MODEL_ID=SQUAD, HF_MODEL_REVISION="main") as server:
        results = lines(invoke(server, "Who sings?,Ada sings.\nWhere is it?,It is in Oslo.\n", "text/csv"))
        assert [each["answer"] for each in results] == ["Ada", "Oslo"]
    (tmp_path / "handler.py").write_text(
        "class EndpointHandler:\n def __init__(self, path): pass\n def __call__(self, body): return body['n'] + 1"
    )
    with sagemaker(bento, SAGEMAKER_BATCH="true", HF_MODEL_DIR=str(tmp_path)) as server:
        assert lines(invoke(server, '{"n": 1}\n{"n": 5}\n', "application/jsonlines")) == [2, 6]


@pytest.fixture
def azure(tiny_classifier, tmp_path):
    root = tmp_path / "azureml-models" / "mine" / "1"
    shutil.copytree(tiny_classifier, root / "registered-folder")
    return {"AZUREML_MODEL_DIR": str(root), "PORT": "{port}"}


def test_azure_ml(bento, azure, pipeline):
    with ready(container(bento, azure), "/health") as server:
        assert get(server, "/livez").status == 200
        assert call(server, {"inputs": SHORT}, "/score").json == close_to(pipeline(SHORT))


@pytest.mark.slow
def test_azure_ml_with_a_scoring_script(bento, azure, pipeline):
    script = {"AML_APP_ROOT": str(ROOT / "examples"), "AZUREML_ENTRY_SCRIPT": "azure_script/score.py"}
    with ready(container(bento, azure | script), "/") as server:
        assert call(server, {"texts": SHORT}, "/score").json == [each["label"] for each in pipeline(SHORT)]
        answer = call(server, {"inputs": SHORT}, "/score")
        assert answer.status == 400 and "texts" in answer.json["error"]
