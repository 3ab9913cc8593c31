"""The front serves each cloud's stand-in."""

import csv
import json

import pytest
import transformers

from tests.helpers.in_process import front
from tests.helpers.platforms import MB, batch_predict, invoke_endpoint, score, transform
from tests.helpers.servers import call
from tests.support import T5, Loaded, close_to

JSON_LINES = "application/jsonlines"
STRATEGIES = ("MULTI_RECORD", "SINGLE_RECORD")
LENGTH = """
class EndpointHandler:
    def __init__(self, path): pass
    def __call__(self, body): return len(body["inputs"]) or None
"""


@pytest.fixture(scope="module")
def pipeline(tiny_classifier):
    return transformers.pipeline("text-classification", str(tiny_classifier))


@pytest.fixture(scope="module")
def server(tiny_classifier):
    vertex = {"aip_mode": "PREDICTION", "aip_health_route": "/h", "aip_predict_route": "/p"}
    with front(Loaded(tiny_classifier, tiffin_engine="torch", sagemaker_batch=True, **vertex)) as started:
        yield started


@pytest.fixture
def measurer(tmp_path):
    """Returns the folder of a model that answers with its input's length."""
    (tmp_path / "handler.py").write_text(LENGTH)
    return tmp_path


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_csv_joins_with_its_header_and_blank_lines(server, pipeline, strategy):
    joined = transform(server, b'inputs\r\none\r\n\r\n"two,\rthree"\r\n \r\n', "text/csv", BatchStrategy=strategy)
    rows = [next(csv.reader([(line.removesuffix(b"\r") + b"," + output).decode()])) for line, output in joined]
    assert rows[0] == ["inputs", "output"]
    wanted = [["one", pipeline("one")], ["", None], ["two,\rthree", pipeline("two,\rthree")], [" ", None]]
    assert [[text, json.loads(output)] for text, output in rows[1:]] == close_to(wanted)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("content_type", [JSON_LINES, "application/json"])
@pytest.mark.parametrize("texts", [[None, "one", None], ["one", None, "two"]])
def test_json_lines_join_with_blank_lines(server, pipeline, strategy, content_type, texts):
    file = "".join((json.dumps({"inputs": text}) if text else "") + "\n" for text in texts).encode()
    outputs = [json.loads(output) for _, output in transform(server, file, content_type, BatchStrategy=strategy)]
    assert outputs == close_to([text and pipeline(text) for text in texts])


def test_a_bad_record_keeps_its_place_in_a_join(server, pipeline):
    outputs = [json.loads(output) for _, output in transform(server, b'{oops\n\n"one"\n', JSON_LINES)]
    assert "not valid JSON" in outputs[0]["error"] and outputs[1:] == close_to([None, pipeline("one")])
    assert call(server, b"{oops\n\n", "/invocations", {"Content-Type": JSON_LINES}).status == 400


def test_a_transform_may_send_all_that_sagemaker_allows(measurer):
    record = json.dumps("a" * (10 * MB - 3)).encode() + b"\n"
    with front(Loaded(measurer, sagemaker_batch=True)) as server:
        job = {"MaxPayloadInMB": 100, "MaxConcurrentTransforms": 1, "BatchStrategy": "MULTI_RECORD"}
        assert [int(output) for _, output in transform(server, record * 10, JSON_LINES, **job)] == [10 * MB - 3] * 10
        headers = {"Content-Type": JSON_LINES, "Content-Length": str(256 * MB + 1)}  # A handler may take media.
        assert call(server, b"", "/invocations", headers).status == 413


def test_a_cut_output_reaches_an_endpoints_caller(loaded):
    with front(loaded(T5, "summarization")) as server:
        body = json.dumps({"inputs": "Green tea", "parameters": {"max_new_tokens": 2, "min_new_tokens": 2}}).encode()
        assert invoke_endpoint(server, body)[1] == {"batch_size": "1", "output_truncated": "1"}


def test_one_bad_instance_fails_no_other_in_a_vertex_batch(server, pipeline):
    texts = [f"text {number}" for number in range(125)]
    bad = {3: (7, "a string"), 70: ({"b64": "dGVh"}, '"b64"'), 127: ("tea " * 600, "longer than")}
    instances = list(texts)
    for place, (instance, _) in bad.items():
        instances.insert(place, instance)
    predictions, failed = batch_predict(server, "/p", instances)
    assert failed == [] and all(words in predictions[place]["error"] for place, (_, words) in bad.items())
    good = [each for place, each in enumerate(predictions) if place not in bad]
    assert good == close_to([[each] for each in pipeline(texts)])
    assert batch_predict(server, "/p", [7] * 64) == ([], [7] * 64)


def test_azure_reports_only_a_failure_as_424(measurer):
    with front(Loaded(measurer)) as server:
        assert [score(server, {"inputs": text})[::2] for text in ("tea", "")] == [(200, b"3"), (200, b"null")]
        refused = score(server, {"text": "tea"})
        assert (refused.status, refused.headers) == (424, {"ms-azureml-model-error-statuscode": "400"})
