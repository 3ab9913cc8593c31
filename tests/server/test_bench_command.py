"""`tiffin bench` loads a real server."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import repeat

import psutil
import pytest

from benchmarks.servers import free_port
from tests.helpers.jobs import jsonl, request_line
from tests.helpers.servers import KEY, frozen, get
from tests.support import SST2
from tiffin import cli
from tiffin.bench.load import Outcome, run_load
from tiffin.jobs.calls import RouteCall
from tiffin.jobs.row_requests import json_call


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


def test_a_language_model_has_columns_for_its_tokens(bench, chat_server, tmp_path):
    code, printed = bench(chat_server.url, "--clients", 2, "--parameters", '{"max_new_tokens": 3, "ignore_eos": true}')
    rows = rows_of(printed)
    assert (code, list(rows), rows[1][4]) == (0, [1, 2], "1.0") and "An answer had 3.0 tokens" in printed
    assert "Tokens/s  TTFT p50  TTFT p99    ITL ms" in printed
    assert all(len(row) == 10 and "-" not in row for row in rows.values())

    line = request_line("1", "/v1/completions", prompt="One, two,", max_tokens=2, n=2, ignore_eos=True)
    (file := tmp_path / "in.jsonl").write_text(jsonl([line]))
    assert "An answer had 4.0 tokens" in bench(chat_server.url, "-i", file, "--clients", 1)[1]


def test_what_cannot_stream_is_timed_whole(bench, chat_server):
    code, printed = bench(chat_server.url, "--clients", 1, "--parameters", '{"max_new_tokens": 1, "n": 2, "top_k": 5}')
    assert code == 0 and "a stream was refused: a stream takes one input" in printed and "TTFT" not in printed


def test_an_answer_that_ends_early_counts_the_tokens_that_it_has(chat_server, smol_reference):
    first, second = smol_reference.tokens("One, two,", 2)
    calls = (json_call("One, two,", {"max_new_tokens": 50, "stop_token_ids": [end]}) for end in (first, second))
    outcome = run_load(chat_server.url, calls, clients=1, seconds=60, headers={"Accept": "text/event-stream"})
    assert (outcome.tokens, outcome.token_gaps, len(outcome.first_token_seconds)) == (3, 1, 2)


@pytest.mark.slow
def test_it_starts_a_model_and_stops_it(bench, tmp_path):
    before = set(psutil.Process().children(recursive=True))
    code, printed = bench("--model", SST2, "--clients", 2)
    assert (code, list(rows_of(printed))) == (0, [1, 2])
    url = printed.split()[3].rstrip(".")
    assert "is the server running?" in bench(url)[1]
    code, printed = bench("--model", tmp_path)
    assert code == 2 and "the server did not start" in printed and str(tmp_path) in printed.partition("did not")[2]
    assert set(psutil.Process().children(recursive=True)) <= before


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
        ([], "or a model to start"),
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
