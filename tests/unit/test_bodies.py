"""Bodies are read and results are written in each format."""

import asyncio
import csv
import io
import json
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiffin.errors import BadInput, TooLarge, UnwritableType
from tiffin.formats import bodies
from tiffin.formats.cells import csv_cell
from tiffin.formats.jsons import MAX_DEPTH, MAX_VALUES, json_value, scalar
from tiffin.formats.media_types import answer_type
from tiffin.formats.tables import csv_inputs
from tiffin.formats.text import decode_pieces, decode_text, lines_of
from tiffin.front.bodies.forms import Form, Upload
from tiffin.front.bodies.parsing import _form_body
from tiffin.front.responses.results import PIECE_BYTES, json_pieces, to_json

cells = st.text('ab ,;\t|"\n\u2028é東', min_size=1).filter(
    lambda text: text == text.strip() and not {"\t", "\n"} <= set(text)
)


@given(
    rows=st.lists(cells, max_size=6),
    header=st.sampled_from([["inputs"], ["id", "Inputs "], ["inputs", "note", ""]]),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    title=st.sampled_from([[], [["Reviews, May"], []]]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_csv_reads_the_same_however_it_was_saved(rows, header, delimiter, quoting, line_end, title, encoding):
    file = io.StringIO()
    table = [[row if "nputs" in name else "7" for name in header] for row in rows]
    csv.writer(file, delimiter=delimiter, quoting=quoting, lineterminator=line_end).writerows(
        [*title, header, *table, []]
    )
    assert csv_inputs(decode_text(file.getvalue().encode(encoding), None)) == rows


@given(
    st.lists(st.text(st.characters(codec="utf-8")), min_size=1), st.sampled_from(["\n", "\r\n", "\n\n"]), st.booleans()
)
def test_json_lines_give_an_input_each(texts, line_end, wrapped):
    lines = [json.dumps({"inputs": text} if wrapped else text, ensure_ascii=False) for text in texts]
    assert bodies._json_lines(line_end.join(lines))["inputs"] == texts


@given(st.lists(st.sampled_from([*'{}[]",:;\r\n \t\0\ufeff1', "inputs", '"inputs"', "parameters"])).map("".join))
def test_any_body_is_read_or_refused_as_the_callers_mistake(text):
    for reader in set(bodies._READERS.values()):
        with suppress(BadInput):
            assert isinstance(reader(decode_text(text.encode(), None)), dict)


json_values = st.recursive(
    st.none() | st.text('a"') | st.integers(0, 4).map(lambda rows: np.ones((rows, 2), np.float32)),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("ab"), inner),
    max_leaves=10,
)


@given(json_values, st.integers(1, 10))
def test_a_result_written_in_pieces_is_the_same_json(value, pieces):
    async def joined():
        return b"".join([piece async for piece in json_pieces(value, pieces * PIECE_BYTES)])

    assert asyncio.run(joined()) == to_json(value)


def test_tab_separated_text_may_hold_bare_quotes():
    assert csv_inputs('id\tinputs\n1\t"Great" is the word\n2\tbad\n') == ['"Great" is the word', "bad"]


def test_only_a_header_of_several_columns_is_skipped_when_it_repeats():
    assert csv_inputs("id,inputs\n1,good\nid,inputs\n2,bad\n") == ["good", "bad"]
    assert csv_inputs("inputs\ngood\nInputs\nbad\n") == ["good", "Inputs", "bad"]


def test_an_empty_text_keeps_its_row():
    assert csv_inputs('inputs\ngood\n""\n\n  \nbad\n') == ["good", "", "bad"]
    assert csv_inputs("id,inputs\n1,good\n2,\n,\n") == ["good", ""]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("good\nbad\n", "column named inputs"),
        ("id,inputs\n1,good, but slow\n", "line 2 .* 3 cells"),
        ('inputs\n"good\nbad\n', "unclosed quote"),
        ("good\nbad\nInputs\nfine\n", "columns are 'good'"),
        ("good\nbad\ninputs\nfine\n", "columns are 'good'"),
        ("good\n\ninputs\n\nfine\n", "columns are 'good'"),
        ("good\nInputs\nfine\n", "columns are 'good'"),
        ("name;kind\na;inputs\nb;outputs\n", "columns are 'name', 'kind'"),
        ("name,tags\na,x|inputs|y\nb,x|z|y\n", "columns are 'name', 'tags'"),
        ("inputs,inputs\na,b\n", "two columns"),
        ('id\tinputs\n1\t"good\n2\tbad\n3\tthe best"\n', "spans rows"),
        ("```csv\ninputs\ngood\n```\n", "code fence"),
    ],
)
def test_an_ambiguous_csv_is_refused_with_its_cause(text, cause):
    with pytest.raises(BadInput, match=cause):
        bodies._csv(text)


def test_lines_with_different_parameters_are_refused():
    with pytest.raises(BadInput, match="line 2"):
        bodies._json_lines('{"inputs": "a"}\n{"inputs": "b", "parameters": {"top_k": 2}}')


def test_too_many_lines_are_refused():
    with pytest.raises(TooLarge):
        bodies._plain_text("\n" * (bodies.MAX_LINES + 1))


def test_an_encoding_is_never_guessed():
    assert decode_text("café".encode("cp1252"), "windows-1252") == "café"
    with pytest.raises(BadInput, match="charset=windows-1252"):
        decode_text("café".encode("cp1252"), None)
    for charset in ("base64", "punycode", "klingon"):
        with pytest.raises(BadInput, match="not supported"):
            decode_text(b"abcd", charset)


@pytest.mark.parametrize("accept", ["text/csv", "application/json;q=0, */*", "*/*; q=0.000"])
def test_an_accept_without_json_is_refused(accept):
    with pytest.raises(UnwritableType):
        answer_type(accept, ["application/json"])


@pytest.mark.parametrize(
    ("text", "value"), [("0.7", 0.7), ("2", 2), ("-1", -1), ("true", True), ("null", None), ("007", "007"), ("x", "x")]
)
def test_query_values_get_their_types(text, value):
    assert (scalar(text), type(scalar(text))) == (value, type(value))


@pytest.mark.parametrize(
    ("accept", "default", "wanted"),
    [
        ("", "", "application/json"),
        ("*/*", "image/jpeg", "image/jpeg"),
        ("image/*", "", "image/png"),
        ("*/*, image/jpeg", "", "image/jpeg"),
        ("image/jpeg, application/json", "image/png", "image/jpeg"),
        ("image/jpeg;q=0.5, IMAGE/PNG;q=0.9", "", "image/png"),
        ("application/json;q=0, */*", "", "image/png"),
        ("text/html, */*;q=0.8", "text/csv", "application/json"),
    ],
)
def test_the_answers_type_follows_accept_then_the_default(accept, default, wanted):
    assert answer_type(accept, ["application/json", "image/png", "image/jpeg"], default) == wanted


@given(st.integers(MAX_DEPTH - 2, MAX_DEPTH + 2), st.text('[]{}",\\a'))
def test_depth_is_counted_outside_strings_only(depth, text):
    value = text
    for level in range(depth):
        value = [text, value] if level % 2 else {text: value}
    if depth > MAX_DEPTH:
        with pytest.raises(BadInput, match="nested"):
            json_value(json.dumps(value), "the body")
    else:
        assert json_value(json.dumps(value), "the body") == value


def test_too_many_values_are_refused_but_commas_in_a_text_are_not():
    with pytest.raises(TooLarge):
        json_value("[" + "[]," * MAX_VALUES + "0]", "the body")
    assert len(json_value('"' + "[," * 2 * MAX_VALUES + '"', "the body")) == 4 * MAX_VALUES


def test_a_csv_of_questions_gives_objects():
    text = 'id;Context;Question\r\n1;"Bees; wasps";Who?\r\n'
    assert csv_inputs(text) == [{"question": "Who?", "context": "Bees; wasps"}]


@given(st.binary(max_size=40), st.sampled_from(["", "image/png", "application/json", "text/csv", "audio/wav"]))
def test_any_bytes_are_read_or_refused_as_the_callers_mistake(data, content_type):
    with suppress(BadInput):
        assert isinstance(bodies.decode_body(data, content_type, takes_media=True), dict)


@pytest.mark.parametrize(
    "text",
    [
        "Reviews\ninputs\ngood\n",
        "Reviews\n\ninputs\ngood\n",
        "Reviews\n\nInputs\ngood\n",
        "Reviews\nMay 2024\n\ninputs\ngood\n",
        "# Exported in May\n# From the shop\ninputs\ngood\n",
        "Reviews, May\nid,inputs\n1,good\n",
        "sep=;\nReviews;;\nid;Inputs;Price, EUR\n1;good;1,5\n",
        "Exported,2024-05-01\n\nid,inputs\n1,good\n",
        'id, "a, b", "inputs"\n1, x, "good"\n',
        "id,inputs\n1,good\n\ufeffid,inputs\n",
    ],
)
def test_titles_and_other_forms_of_a_header(text):
    assert csv_inputs(text) == ["good"]


@pytest.mark.parametrize(
    ("content_type", "head", "row", "count", "cause"),
    [
        ("text/csv", b"id,inputs\n", b"1,a\n", 999_999, "100000 inputs"),
        ("text/csv", b"id\tinputs\n", b"1\ta\n", 999_999, "100000 inputs"),
        ("application/jsonl", b"", b'"a"\n', 999_999, "100000 inputs"),
        ("text/plain", b"", b"abc\n", 999_999, "100000 inputs"),
        ("text/csv", b"id,inputs\n", b"," * 10_000 + b"\n", 1001, "10000000 cells"),
    ],
    ids=range(5),
)
def test_too_many_rows_are_refused_at_the_limit(content_type, head, row, count, cause):
    with pytest.raises(TooLarge, match=cause):  # The broken last row is never reached.
        bodies.decode_body(head + row * count + b'"', content_type, False)


@pytest.mark.parametrize(
    ("head", "cell"), [("", ","), ("id,inputs\n", ","), ("id,inputs\n", '"\n",' + "," * 999), ('id,inputs\n5"', ",")]
)
def test_a_row_of_too_many_cells_is_refused_before_it_is_split(head, cell):
    text = head + cell * (20_000_000 // len(cell))
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge, match="16384 cells"):
            csv_inputs(text)
        assert tracemalloc.get_traced_memory()[1] < 4 * len(text)  # A list of the cells would take twice that.
    finally:
        tracemalloc.stop()


def test_commas_inside_a_text_are_no_cells():
    text = 'a, "b",\n' * 20_000
    assert csv_inputs('id,inputs\n1,"' + text.replace('"', '""') + '"\n') == [text]


def test_a_forms_files_share_the_limit():
    with pytest.raises(TooLarge):
        _form_body(Form({}, [Upload("file", "a.txt", "", b"a\n" * 50_001)] * 2), False)


@given(st.text("aé\r\n\u2028"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.integers(1, 5))
def test_lines_are_pythons_own_wherever_the_pieces_end(text, encoding, size):
    data = text.encode(encoding)
    pieces = decode_pieces((data[at : at + size] for at in range(0, len(data), size)), None, "it", "")
    assert list(lines_of(pieces)) == list(io.StringIO(text, newline=""))


@pytest.mark.parametrize(
    ("written", "named"),
    [("latin-1", "latin-1"), ("cp850", "cp850"), ("utf-16-le", "utf-16"), ("utf-16", "utf-8"), ("utf-8-sig", "cp1252")],
)
def test_a_mark_or_else_the_charset_says_the_encoding(written, named):
    assert decode_text("Zoë".encode(written), named) == "Zoë"


def test_a_body_reads_json_lines_as_a_job_does():
    assert bodies._json_lines('\ufeff"a"\r\ufeff{"inputs": "b", "x": NaN}') == {"inputs": ["a", "b"]}
    with pytest.raises(BadInput, match="line 2 is not valid JSON"):
        bodies._json_lines('"a"\n"\\ud83d"')


@pytest.mark.parametrize("text", ["+47 555 01 234", "+1 (555) 010-2345", "-Xk3f9", "@ada hi!", "- tea", "-1e3", "\tx"])
def test_a_harmless_cell_is_unchanged(text):
    assert csv_cell(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "=1+1",
        " \t=A1",
        "\uff1dA1",
        "@SUM(1)",
        "+LOG10 (1)",
        "-2+(1)*sin(1)",
        "-1+cmd|' /c x'!A0",
        "+'f:/a'#$b.A1",
        "+[a]b!A1",
    ],
)
def test_a_cell_that_could_run_is_disarmed(text):
    assert csv_cell(text) == "'" + text
