"""`tiffin bench`. Its advice is tested on given figures, so that no test depends on this machine's speed."""

import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice, repeat

import orjson
import pytest

from benchmarks.servers import free_port
from tests.jobs import jsonl, request_line
from tests.support import KEY, frozen, get
from tiffin import cli
from tiffin.bench.inputs import read_rows, sample_calls
from tiffin.bench.load import Outcome, run_load
from tiffin.bench.verdict import findings
from tiffin.jobs.calls import RouteCall
from tiffin.jobs.row_requests import RowRequestBuilder

MODEL = {"max_batch_size": 64, "max_wait_ms": 0, "workers": 1, "batch_sharing": "any", "custom_code": False}
MODEL |= {"device": "cpu", "engine": "onnx", "precision": "auto"}


@pytest.fixture
def bench(capsys):
    def run(*arguments):
        code = cli.main(["bench", *map(str, arguments), *([] if "--seconds" in arguments else ["--seconds", "0.2"])])
        return code, "".join(capsys.readouterr())

    return run


def rows_of(printed):
    lines = (line.split() for line in printed.splitlines() if line.startswith(" "))
    return {int(cells[0]): cells for cells in lines if cells[0].isdigit()}


def test_it_times_samples_and_sees_batching(bench, classifier):
    code, printed = bench(classifier.url.removeprefix("http://"), "--clients", 32)
    rows = rows_of(printed)
    assert (code, list(rows), rows[1][4]) == (0, [1, 32], "1.0")
    assert float(rows[32][4]) > 1 and "with 32 clients a request's pass held" in " ".join(printed.split())


def test_it_sends_a_files_rows_and_names_those_that_fail(bench, classifier, tmp_path):
    (file := tmp_path / "rows.jsonl").write_text('{"review": 5}\n{"review": "Lovely"}\nnot JSON\n')
    code, printed = bench(classifier.url, "-i", file, "--column", "review", "--clients", 2)
    said = " ".join(printed.split())
    assert code == 1 and "rows.jsonl (2) for" in said and "line 3 is not valid JSON" in said
    assert "got 400. The first: inputs must be a string" in said


def test_it_sends_a_sample_file_and_parameters(bench, transcriber):
    assert bench(transcriber.url, "--clients", 1)[0] == 0
    code, printed = bench(transcriber.url, "--parameters", '{"colour": 1}')
    assert code == 2 and "unknown parameter 'colour'" in printed and not rows_of(printed)


def test_it_takes_a_key_and_one_of_several_models(bench, several, monkeypatch):
    assert bench(several.url) == (2, "tiffin: the server needs its key: set TIFFIN_API_KEY\n")
    monkeypatch.setenv("TIFFIN_API_KEY", KEY)
    assert "this server has embedder, reranker, chat" in bench(several.url, "--model", "other")[1]
    assert get(several, "/info?model=reranker").status == 200
    code, printed = bench(several.url, "--model", "reranker", "--clients", 2)
    assert code == 0 and printed.startswith("reranker as sentence-ranking") and KEY not in printed


def test_whole_requests_name_their_own_model(bench, tmp_path):
    (file := tmp_path / "in.jsonl").write_text(jsonl([request_line("1", "/predict", inputs="a")]))
    code, printed = bench(f"127.0.0.1:{free_port()}", "-i", file, "--model", "b")
    assert code == 2 and "--model cannot apply" in printed


def test_a_run_with_no_answer_is_not_a_success(bench, classifier, monkeypatch):
    outcomes = iter([Outcome(1, [0.1]), Outcome(25, abandoned=1)])
    monkeypatch.setattr("tiffin.bench.trial.run_load", lambda *_: next(outcomes))
    code, printed = bench(classifier.url)
    assert (code, rows_of(printed)[1][-1]) == (2, "1")


def test_another_kind_of_server_gets_no_load(bench):
    asked = []

    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.command)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"model_id": "a"}')

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Other) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        code, printed = bench(f"127.0.0.1:{other.server_port}")
        other.shutdown()
    assert (code, asked) == (2, ["GET"]) and "not a Tiffin server" in printed


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["{}"], "is the server running?"),
        (["ftp://{}"], "is not an address"),
        (["127.0.0.1:port"], "is not an address"),
        (["me:secret@{}"], "cannot hold a password"),
        (["{}", "--clients", "0"], "--clients takes"),
        (["{}", "--seconds", "nan"], "--seconds must"),
        (["{}", "--seconds", "601"], "--seconds must"),
        (["{}", "--column", "a"], "need --input"),
        (["{}", "-i", "none.csv"], "no such file"),
        (["{}", "--parameters", "[]"], "must be a JSON object"),
    ],
)
def test_a_mistake_is_named(bench, arguments, cause):
    code, printed = bench(*(each.replace("{}", f"127.0.0.1:{free_port()}") for each in arguments))
    assert code == 2 and cause in printed and "secret" not in printed


def test_the_load_counts_answers_and_failures(classifier):
    calls = (RouteCall("/", body) for body in (b'{"inputs": "a"}', b"{", b'{"inputs": "b"}'))
    outcome = run_load(classifier.url, calls, clients=2, seconds=60)
    assert (len(outcome.latencies), len(outcome.batch_sizes), outcome.failures) == (2, 2, {400: 1})
    assert "not valid JSON" in outcome.reasons[400]


def test_the_load_ends_though_the_server_never_answers(classifier):
    with frozen(classifier):
        outcome = run_load(classifier.url, repeat(RouteCall("/", b'{"inputs": "a"}')), 3, seconds=1, patience=0.2)
    assert (outcome.abandoned, outcome.latencies) == (3, [])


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
        ({}, {1: timed(50, 2), 64: timed(50, 2, queue_ms=600)}, "waited but ran alone"),  # a list is not a batch
        ({}, {1: LONE, 8: timed(800, 1)}, "set TIFFIN_MAX_WAIT_MS"),
        ({"max_wait_ms": 50}, {1: timed(16, 1, queue_ms=51), 8: timed(90, 8)}, "Lower TIFFIN_MAX_WAIT_MS"),
        ({}, {1: LONE, 64: timed(105, 16)}, "gains little"),
        ({}, {1: LONE, 8: timed(290, 5), 64: timed(200, 61)}, "a lower TIFFIN_MAX_BATCH_SIZE, near 5"),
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


def test_refusals_are_not_taken_for_a_slow_model():
    refused = timed(70, 4, failures=Counter({503: 7}), reasons={503: "full"})
    (said,) = findings(MODEL, {1: LONE, 8: refused}, repeats=False)
    assert said.startswith("7 of the requests got 503") and "raise TIFFIN_MAX_QUEUE" in said
