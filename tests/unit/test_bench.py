"""The advice of `tiffin bench` is tested on given figures, so that no test depends on the machine's speed."""

from collections import Counter
from itertools import islice

import orjson
import pytest

from tiffin.bench.inputs import read_rows, sample_calls
from tiffin.bench.load import Outcome
from tiffin.bench.streams import read_stream
from tiffin.bench.verdict import findings
from tiffin.jobs.row_requests import RowRequestBuilder

MODEL = {"max_batch_size": 64, "max_wait_ms": 0, "workers": 1, "batch_sharing": "any", "custom_code": False}
MODEL |= {"device": "cpu", "engine": "onnx", "precision": "auto"}


def test_samples_keep_the_examples_shape_and_never_repeat():
    model = {"example": {"inputs": {"question": "Who?", "context": "Ana."}, "parameters": {"a": 1}}, "medium": ""}
    bodies = [orjson.loads(call.body) for call in islice(sample_calls(model, {"b": 2}), 200)]
    assert all(x["inputs"]["question"] == "Who?" and x["parameters"] == {"a": 1, "b": 2} for x in bodies)
    assert len({each["inputs"]["context"] for each in bodies}) == 200


def test_a_spreadsheets_file_is_read_and_a_long_one_only_at_its_start(tmp_path):
    (file := tmp_path / "rows.csv").write_text("Title\r\nid;Text\r\n" + "1;Déjà vu\r\n" * 10_001, "utf-16", newline="")
    calls, faults = read_rows(file, None, RowRequestBuilder())
    assert (len(calls), orjson.loads(calls[0].body), faults) == (10_000, {"inputs": "Déjà vu"}, [])


def timed(rate, size, queue_ms=1.0, compute_ms=9.0, **more):
    sizes, queue, compute = ([each] * rate for each in (size, queue_ms, compute_ms))
    latencies = [(queue_ms + compute_ms) / 1000] * rate
    return Outcome(1, latencies, batch_sizes=sizes, queue_ms=queue, compute_ms=compute, **more)


def streams(tokens, count):
    return {"tokens": tokens, "first_token_seconds": [0.1] * count}


LONE, WAITED = timed(100, 1), timed(100, 1, queue_ms=600)


@pytest.mark.parametrize(
    ("model", "outcomes", "wanted"),
    [
        ({}, {1: LONE, 64: timed(300, 16)}, "held 16.0 items, against 1.0 alone. The best rate was 3.0 times"),
        ({}, {1: LONE, 8: timed(290, 5), 64: timed(300, 16)}, "Past 8 at a time"),
        ({}, {1: LONE, 8: timed(290, 5), 64: timed(300, 16)}, "TIFFIN_MAX_QUEUE=300"),
        ({"max_batch_size": 1}, {1: LONE, 64: WAITED}, "off, because TIFFIN_MAX_BATCH_SIZE is 1"),
        ({"max_batch_size": 4}, {1: LONE, 64: timed(300, 4)}, "a higher TIFFIN_MAX_BATCH_SIZE"),
        ({}, {1: timed(9, 64), 8: timed(9, 64)}, "Each request fills a pass"),
        ({"batch_sharing": "none", "custom_code": True}, {1: LONE, 64: WAITED}, "tiffin_batch"),
        ({"batch_sharing": "none"}, {1: LONE, 64: WAITED}, "more WORKERS"),
        ({"batch_sharing": "equal"}, {1: LONE, 64: WAITED}, "equal size"),
        ({}, {1: timed(50, 2), 64: timed(50, 2, queue_ms=600)}, "waited but ran alone"),  # A list is not a batch.
        ({}, {1: LONE, 8: timed(800, 1)}, "set TIFFIN_MAX_WAIT_MS"),
        ({"max_wait_ms": 50}, {1: timed(16, 1, queue_ms=51), 8: timed(90, 8)}, "Lower TIFFIN_MAX_WAIT_MS"),
        ({}, {1: LONE, 64: timed(105, 16)}, "gains little"),
        ({}, {1: LONE, 8: timed(290, 5), 64: timed(200, 61)}, "a lower TIFFIN_MAX_BATCH_SIZE, near 5"),
        ({}, {1: timed(9, 1, **streams(100, 9)), 8: timed(9, 8, **streams(400, 9))}, "best rate was 4.0 times"),
        ({}, {1: LONE}, "Only a lone client"),
        ({"engine": "numba"}, {1: LONE}, "TIFFIN_PRECISION=int8"),
        ({"engine_reason": "TIFFIN_ENGINE=onnx"}, {1: LONE}, "Unset it"),
        ({}, {1: Outcome(25, abandoned=1)}, "more --seconds"),
        ({}, {1: Outcome(1, [0.1] * 9)}, "did not say how they were batched"),
    ],
)
def test_the_advice_follows_the_figures(model, outcomes, wanted):
    said = " ".join(findings(MODEL | model, outcomes, repeats=False))
    assert wanted in said
    grew = outcomes[max(outcomes)].batch_sizes[:1] > outcomes[1].batch_sizes[:1]
    assert ("Batching works" in said or "Requests are batched" in said) == grew


@pytest.mark.parametrize("error", [b'"late"', b'{"message": "late"}'])
def test_a_stream_that_ends_in_an_error_is_no_answer(error):
    assert read_stream(b'data: {"token": {}}\n\ndata: {"error": %b}\n\n' % error).error == "late"


def test_refusals_are_not_taken_for_a_slow_model():
    refused = timed(70, 4, failures=Counter({503: 7}), reasons={503: "full"})
    (said,) = findings(MODEL, {1: LONE, 8: refused}, repeats=False)
    assert said.startswith("7 of the requests got 503") and "raise TIFFIN_MAX_QUEUE" in said
