"""Reads a job's rows from a file or a folder, one at a time and as many times as needed."""

import gzip
import hashlib
import json
import os
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice, pairwise, repeat
from pathlib import Path
from typing import Any, NamedTuple

from tiffin.errors import BadInput, StartupError, UnreadableType, quoted
from tiffin.formats import workbooks
from tiffin.formats.arrow import ArrowPlace, exact_values
from tiffin.formats.headers import ColumnSets, distinct_names
from tiffin.formats.json_lines import SeveralValues, as_written, json_line
from tiffin.formats.row_json import Carried
from tiffin.formats.tables import Table
from tiffin.formats.text import PIECE, decode_pieces, lines_of, numbered_lines, require_whole
from tiffin.jobs.disk import file_digest
from tiffin.messages import MAX_BODY_BYTES

MEDIA_TYPES = {
    **{f".{name}": f"image/{name}" for name in ("png", "jpeg", "webp", "gif", "bmp", "tiff", "avif", "ppm")},
    **dict.fromkeys((".heic", ".heif"), "image/heic"),
    **{f".{name}": f"audio/{name}" for name in ("wav", "flac", "ogg", "webm", "m4a", "aac", "amr", "aiff")},
    ".jpg": "image/jpeg", ".tif": "image/tiff", ".mp3": "audio/mpeg", ".opus": "audio/ogg", ".oga": "audio/ogg",
    ".aif": "audio/aiff", ".mp4": "video/mp4",
}  # fmt: skip

# Opening a source or reading its rows raises one of these for a bad file.
UNREADABLE = (BadInput, OSError, EOFError, zlib.error)

_COLUMN_HINT = "; --column names the one to read"
_ENCODING_HINT = ", or name its encoding, as in --encoding windows-1252"
_MARK_BEFORE_NO_ROW = re.compile('\ufeff(?:"|[\\s,;|]*[\r\n])')
_PARQUET_ROWS = 64  # Few rows are read at once, because they may hold images.


class Row(NamedTuple):
    columns: dict[str, Any]
    fault: str | None = None  # This says why the row cannot be read.
    file: Path | None = None
    carried: dict[str, Any] | None = None  # The output gets these columns, if they differ from the model's.


class Source:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp = _stamp(path)

    def rows(self) -> Iterator[Row]:
        raise NotImplementedError

    def digest(self) -> str:
        return file_digest(self.path)

    def facts(self) -> dict[str, Any]:
        """Returns any further facts that a checkpoint must share for its answers to belong to these rows."""
        return {}

    def require_unchanged(self) -> None:
        if _stamp(self.path) != self._stamp:
            raise _changed(self.path)


def _changed(path: Path) -> StartupError:
    return StartupError(f"{path} changed while the job ran; restore it to resume, or use --replace")


def _stamp(path: Path) -> list[int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def open_source(path: Path, encoding: str | None, column_sets: ColumnSets, sheet: str | None = None) -> Source:
    """Opens the input, or raises BadInput. A table's header is the row that has one of the sets of columns."""
    if path.is_dir():
        return Folder(path)
    if not path.is_file():
        raise BadInput("it is not a file or a folder" if path.exists() else "there is no such file")
    ending = Path(path.name.lower().removesuffix(".gz")).suffix
    if path.suffix.lower() == ".xlsx":
        return Workbook(path, column_sets, sheet)
    if sheet is not None:
        raise BadInput("--sheet is for an .xlsx file")
    if ending == ".parquet":
        return Parquet(path)
    if ending in (".csv", ".tsv"):
        return Csv(path, encoding, column_sets)
    if ending in (".jsonl", ".ndjson", ".json"):
        return JsonLines(path, encoding)
    if ending in (".txt", ".text"):
        return Lines(path, encoding)
    raise BadInput("its name must end in .jsonl, .csv, .tsv, .txt, .xlsx or .parquet")


class _TextSource(Source):
    def __init__(self, path: Path, encoding: str | None, hint: str = _ENCODING_HINT) -> None:
        super().__init__(path)
        self._encoding = encoding
        self._hint = hint

    def text(self) -> Iterator[str]:
        """Yields the file's text in pieces."""
        with gzip.open(self.path) if self.path.suffix.lower() == ".gz" else self.path.open("rb") as file:
            try:
                yield from decode_pieces(iter(lambda: file.read(PIECE), b""), self._encoding, "the file", self._hint)
            except UnreadableType:
                raise BadInput(f"{quoted(self._encoding)} is not a text encoding") from None

    def lines(self) -> Iterator[tuple[int, str]]:
        return numbered_lines(lines_of(self.text()))


class Lines(_TextSource):
    def rows(self) -> Iterator[Row]:
        for number, text in self.lines():
            try:
                yield Row({"inputs": require_whole(text, f"line {number}")})
            except BadInput as error:
                yield Row({"inputs": None}, str(error))


class JsonLines(_TextSource):
    def rows(self) -> Iterator[Row]:
        if (listed := self._whole_array()) is not None:
            return listed
        return (self.row(number, text, carried=True) for number, text in self.lines())

    def row(self, number: int, text: str, carried: bool = False) -> Row:
        """Parses one line. If `carried`, the row also keeps its values as they were written, for the output."""
        try:
            return _json_row(json_line(text, f"line {number}"), as_written(text) if carried else None)
        except BadInput as error:
            return Row({}, str(error))

    def _whole_array(self) -> Iterator[Row] | None:
        """Returns the rows of a .json file that is one array, or one row over several lines. Otherwise returns None."""
        if not self.path.name.lower().endswith((".json", ".json.gz")):
            return None
        text = "".join(islice(self.text(), MAX_BODY_BYTES // PIECE))[: MAX_BODY_BYTES - 1]
        try:
            value = json_line(text, "it")
        except SeveralValues:
            return None
        except BadInput as error:
            raise BadInput(f"{error}. Past {MAX_BODY_BYTES >> 20} MiB, use JSON Lines") from None
        if isinstance(value, dict) and all(isinstance(each, dict) for each in value.values()) and "inputs" not in value:
            raise BadInput('it is not a list of rows; from pandas, save it with orient="records"')
        written = as_written(text)
        if isinstance(value, list):
            return map(_json_row, value, written or repeat(None))
        return iter([_json_row(value, written)])


def _json_row(value: Any, written: Any) -> Row:
    if isinstance(value, dict):
        return Row(value, carried=written)
    return Row({"inputs": value}, carried=None if written is None else {"inputs": written})


class Csv(_TextSource):
    def __init__(self, path: Path, encoding: str | None, column_sets: ColumnSets) -> None:
        super().__init__(path, encoding)
        self._table = Table(lambda: lines_of(self.text()), column_sets, _COLUMN_HINT)

    def rows(self) -> Iterator[Row]:
        header = self._table.header
        names = distinct_names(header)
        for cells, fault in self._table.rows():
            named = zip(names, header, cells, strict=False)
            yield Row({name: cell for name, heading, cell in named if heading or cell}, fault)

    def facts(self) -> dict[str, Any]:
        """Marks a file in which older checkpoints counted a repeated quoted header, or a lone BOM, as a row."""
        pieces = pairwise(chain(self.text(), "\n"))
        return {"numbering": 2} if any(_MARK_BEFORE_NO_ROW.search(a + b) for a, b in pieces) else {}


class Workbook(Source):
    def __init__(self, path: Path, column_sets: ColumnSets, sheet: str | None) -> None:
        super().__init__(path)
        self._sheet = workbooks.find_sheet(path, sheet, column_sets, _COLUMN_HINT)

    def rows(self) -> Iterator[Row]:
        """Yields the rows. The model gets each cell's text, as it would from a CSV."""
        for cells in workbooks.read_rows(self.path, self._sheet):
            yield Row({name: workbooks.text_of(cell) for name, cell in cells.items()}, carried=cells)


class Parquet(Source):
    def rows(self) -> Iterator[Row]:
        with self._open() as file:
            names = distinct_names(file.schema_arrow.names)
            # If it read all groups in one call, pyarrow would keep them in memory.
            for group in range(file.num_row_groups):
                for batch in file.iter_batches(_PARQUET_ROWS, [group], use_threads=False):
                    columns = [(name, x, exact_values(x)) for name, x in zip(names, batch.columns, strict=True)]
                    for at in range(len(batch)):
                        cells = {name: Carried(values[at], ArrowPlace(array, at)) for name, array, values in columns}
                        yield Row({name: cell.value for name, cell in cells.items()}, carried=cells)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        import pyarrow
        import pyarrow.parquet

        try:
            with pyarrow.parquet.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
                yield file
        except (pyarrow.ArrowException, OverflowError, ValueError) as error:
            raise BadInput(f"it cannot be read as Parquet: {error}") from None


class Folder(Source):
    """The images and recordings in a folder and its subfolders, as first listed. Hidden files are left out."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.left_out = 0
        self._listing = tempfile.NamedTemporaryFile("w")  # noqa: SIM115 (it lives as long as this object)
        for file in _visible_files(path):
            if file.suffix.lower() in MEDIA_TYPES:
                print(json.dumps([file.relative_to(path).as_posix(), _stamp(file)]), file=self._listing)
            else:
                self.left_out += 1
        self._listing.flush()

    def rows(self) -> Iterator[Row]:
        with open(self._listing.name) as listing:
            for name, stamp in map(json.loads, listing):
                if _stamp(self.path / name) != stamp:
                    raise _changed(self.path / name)
                yield Row({"file": name}, file=self.path / name)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for row in self.rows():
            digest.update(os.fsencode(row.columns["file"]) + b"\0")
            with suppress(OSError):  # The failure becomes that row's error later.
                digest.update(file_digest(row.file).encode() if row.file and row.file.is_file() else b"")
        return digest.hexdigest()

    def require_unchanged(self) -> None:
        """Does nothing, because `rows` checks each file as it is read."""


def _visible_files(root: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(root, onerror=fail):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and not name.endswith(".tiffin"))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))
