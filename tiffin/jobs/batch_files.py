"""Checks and reads the requests of a stored batch, and writes its result files."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice

from tiffin.errors import BadInput, quoted
from tiffin.formats.row_json import encode
from tiffin.front.protocols.openai.routes import envelope
from tiffin.jobs import openai_lines
from tiffin.jobs.calls import Answer
from tiffin.jobs.journal import Journal
from tiffin.jobs.sources import JsonLines, Row
from tiffin.jobs.store import Store, new_id
from tiffin.messages import Json

MAX_REQUESTS = 500_000

_MAX_ERRORS = 100


def check_requests(store: Store, batch: Json) -> tuple[int, list[Json]]:
    """Returns the number of requests in the input file, and the first errors in it."""
    seen: set[bytes] = set()
    errors = list(islice(_faults(store, batch, seen), _MAX_ERRORS))
    return len(seen), errors


def requests(store: Store, batch: Json) -> Iterator[tuple[int, Json]]:
    """Yields the requests of an input file that has been checked, numbered from 0."""
    return enumerate(row.columns for _, row in _lines(store, batch))


def write_results(store: Store, batch: Json, journal: Journal, status: str) -> dict[str, str]:
    """Writes the output and error files, and returns their ids. Every request is in one of the two."""
    ids: dict[str, str] = {}
    try:
        with ExitStack() as stack:
            files = {}
            for kind, result in _results(store, batch, journal, status):
                if kind not in ids:
                    ids[kind] = new_id("file")
                    files[kind] = stack.enter_context(store.path(ids[kind]).open("wb"))
                files[kind].write(encode(result) + b"\n")
    except BaseException:
        for file_id in ids.values():
            store.path(file_id).unlink(missing_ok=True)
        raise
    return ids


def _lines(store: Store, batch: Json) -> Iterator[tuple[int, Row]]:
    """Yields each row of the input file with its line number."""
    source = JsonLines(store.path(batch["input_file_id"]), None, hint="")
    return ((number, source.row(number, text)) for number, text in source.lines())


def _faults(store: Store, batch: Json, seen: set[bytes]) -> Iterator[Json]:
    def error(code: str, message: object, line: int | None = None) -> Json:
        return {"code": code, "message": str(message), "param": None, "line": line}

    number = 0
    try:
        for number, row in _lines(store, batch):
            if row.fault:
                yield error("invalid_json_line", row.fault, number)
                continue
            try:
                path = openai_lines.call_of(row.columns).path
            except BadInput as reason:
                yield error("invalid_request", reason, number)
                continue
            custom_id = row.columns["custom_id"]
            key = hashlib.blake2b(encode(custom_id), digest_size=12).digest()
            if path != batch["endpoint"]:
                yield error("mismatched_endpoint", f"the url is not the batch's {batch['endpoint']}", number)
            elif key in seen:
                yield error("duplicate_custom_id", f"the custom_id {quoted(custom_id)} is repeated", number)
            elif len(seen) == MAX_REQUESTS:
                raise BadInput(f"a batch may hold {MAX_REQUESTS} requests")
            seen.add(key)
    except (BadInput, FileNotFoundError) as reason:
        yield error("invalid_file", reason if isinstance(reason, BadInput) else "the file cannot be read as text")
    else:
        if not number:
            yield error("empty_file", "the file has no requests")


def _results(store: Store, batch: Json, journal: Journal, status: str) -> Iterator[tuple[str, Json]]:
    """Yields each request's result, after the kind of file that it belongs in: "output" or "error"."""
    unanswered = {"code": f"batch_{status}", "message": f"the batch was {status} before this request was answered"}
    answers = journal.answers()
    following = next(answers, None)
    for row, line in requests(store, batch):
        if following and following[0] == row:
            answer, following = following[1], next(answers, None)
            if answer.error:
                answer = answer._replace(body=encode(envelope(answer.error, answer.status)))
            result = openai_lines.result(batch["id"], row, line["custom_id"], answer)
            yield "error" if answer.error else "output", result
        else:
            result = openai_lines.result(batch["id"], row, line["custom_id"], Answer(0, b""))
            yield "error", result | {"response": None, "error": unanswered}
