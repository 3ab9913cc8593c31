"""Reads a job's rows from a file or a folder, one at a time and as often as asked."""

import csv
import gzip
import hashlib
import io
import json
import os
import re
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from tiffin.errors import BadInput, StartupError, quoted
from tiffin.formats.jsons import require_within_limits
from tiffin.formats.tables import Table
from tiffin.formats.text import marked_charset
from tiffin.jobs.disk import file_digest
from tiffin.messages import MAX_BODY_BYTES

MEDIA_TYPES = {
    **{f".{name}": f"image/{name}" for name in ("png", "jpeg", "webp", "gif", "bmp", "tiff", "avif", "ppm")},
    **{f".{name}": f"audio/{name}" for name in ("wav", "flac", "ogg", "webm", "m4a", "aac", "amr", "aiff")},
    ".jpg": "image/jpeg", ".tif": "image/tiff", ".mp3": "audio/mpeg", ".opus": "audio/ogg", ".oga": "audio/ogg",
    ".aif": "audio/aiff", ".mp4": "video/mp4",
}  # fmt: skip

# What opening a source or reading its rows raises for a bad file.
UNREADABLE = (BadInput, OSError, EOFError, UnicodeError, csv.Error, zlib.error)

_UNDECODED = re.compile("[\udc80-\udcff]")
_PARQUET_ROWS = 64  # they may hold images


class Row(NamedTuple):
    columns: dict[str, Any]
    fault: str | None = None  # why it cannot be read
    file: Path | None = None


class Source:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp = _stamp(path)
        self.types: dict[str, Any] = {}  # Arrow's, for the columns that have one

    def rows(self) -> Iterator[Row]:
        raise NotImplementedError

    def digest(self) -> str:
        return file_digest(self.path)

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


def open_source(path: Path, encoding: str | None, column_sets: Sequence[Sequence[str]]) -> Source:
    """Raises BadInput. A CSV's header is known by having one of the sets of columns."""
    if path.is_dir():
        return Folder(path)
    if not path.is_file():
        raise BadInput("it is not a file or a folder" if path.exists() else "there is no such file")
    ending = Path(path.name.lower().removesuffix(".gz")).suffix
    if ending == ".parquet":
        return Parquet(path)
    if ending in (".csv", ".tsv"):
        return Csv(path, encoding, column_sets)
    if ending in (".jsonl", ".ndjson", ".json"):
        return JsonLines(path, encoding)
    if ending in (".txt", ".text"):
        return Lines(path, encoding)
    raise BadInput("its name must end in .jsonl, .csv, .tsv, .txt or .parquet")


class _Text(Source):
    def __init__(self, path: Path, encoding: str | None) -> None:
        super().__init__(path)
        with self._open_bytes() as file:
            start = file.read(4096)
        self._encoding = marked_charset(start) or encoding or "utf-8"
        try:
            is_text = "\0" not in start.decode(self._encoding, "replace")
        except (LookupError, ValueError):
            raise BadInput(f"{quoted(encoding)} is not a text encoding") from None
        if not is_text:
            raise BadInput("it holds NUL characters: it is not text, or needs --encoding utf-16-le")

    def _open_bytes(self) -> Any:
        return gzip.open(self.path) if self.path.suffix.lower() == ".gz" else self.path.open("rb")

    def open(self) -> TextIO:
        # A stray byte then spoils only its own row.
        return io.TextIOWrapper(self._open_bytes(), self._encoding, "surrogateescape", newline="")

    def lines(self) -> Iterator[tuple[int, str | None]]:
        """Those that are not blank, with their numbers. None stands for one that is too long."""
        with self.open() as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES), ""), 1):
                if len(line) == MAX_BODY_BYTES:
                    while line and line[-1] not in "\r\n":
                        line = file.readline(MAX_BODY_BYTES)
                    yield number, None
                elif (text := line.removeprefix("\ufeff").rstrip("\r\n")).strip():  # joined files keep their marks
                    yield number, text

    def fault_of(self, text: str | None, place: str) -> str | None:
        if text is None:
            return f"{place} is longer than {MAX_BODY_BYTES >> 20} MiB"
        if not text.isascii() and _UNDECODED.search(text):
            return f"{place} is not {self._encoding} text; name the file's encoding, as in --encoding windows-1252"
        return None


class Lines(_Text):
    def rows(self) -> Iterator[Row]:
        return (Row({"inputs": text}, self.fault_of(text, f"line {number}")) for number, text in self.lines())


class JsonLines(_Text):
    def rows(self) -> Iterator[Row]:
        if (listed := self._whole_array()) is not None:
            return map(_json_row, listed)
        return (self.row(number, text) for number, text in self.lines())

    def row(self, number: int, text: str | None) -> Row:
        place = f"line {number}"
        if fault := self.fault_of(text, place):
            return Row({}, fault)
        try:
            return _json_row(_parse(text or "", place))
        except BadInput as error:
            return Row({}, str(error))

    def _whole_array(self) -> list[Any] | None:
        """A .json file may be one array of rows, or one row over several lines."""
        if not self.path.name.lower().endswith((".json", ".json.gz")):
            return None
        with self.open() as file:
            text = file.read(MAX_BODY_BYTES)
        if fault := self.fault_of(text, "it"):
            raise BadInput(fault)
        try:
            value = _parse(text, "it")
        except BadInput as error:
            if "Extra data" in str(error):
                return None
            raise BadInput(f"{error}. Past {MAX_BODY_BYTES >> 20} MiB, use JSON Lines") from None
        if isinstance(value, dict) and all(isinstance(each, dict) for each in value.values()) and "inputs" not in value:
            raise BadInput('it is not a list of rows; from pandas, save it with orient="records"')
        return value if isinstance(value, list) else [value]


def _parse(text: str, place: str) -> Any:
    require_within_limits(text, place)
    try:
        # Python writes NaN for a missing value. Unlike orjson, this also keeps long integers whole.
        return json.loads(text, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}" if "\n" in text else f"column {error.colno}"
        raise BadInput(f"{place} is not valid JSON: {error.msg.removesuffix(' at')} at {where}") from None
    except ValueError:
        raise BadInput(f"{place} has a number that is too long") from None


def _json_row(value: Any) -> Row:
    return Row(value if isinstance(value, dict) else {"inputs": value})


class Csv(_Text):
    def __init__(self, path: Path, encoding: str | None, column_sets: Sequence[Sequence[str]]) -> None:
        super().__init__(path, encoding)
        self._table = Table(self.open, column_sets, "; --column names another")
        self._names: list[str] = []
        for at, name in enumerate(self._table.header):
            while not name or name in self._names:
                name = f"{name or 'column'}_{at + 1}"
            self._names.append(name)

    def rows(self) -> Iterator[Row]:
        header = self._table.header
        for cells, fault in self._table.rows():
            named = zip(self._names, header, cells, strict=False)
            columns = {name: cell for name, heading, cell in named if heading or cell}
            yield Row(columns, fault or self.fault_of("".join(cells), "the row"))


class Parquet(Source):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._open() as file:
            self.types = {field.name: field.type for field in file.schema_arrow}

    def rows(self) -> Iterator[Row]:
        with self._open() as file:
            for group in range(file.num_row_groups):  # asked for all at once, it would keep what it has read
                for batch in file.iter_batches(_PARQUET_ROWS, [group], use_threads=False):
                    yield from map(Row, batch.to_pylist())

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
    """Its images and recordings, and those of its folders, as they were at first. Hidden files are left out."""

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
            with suppress(OSError):  # it becomes that row's error
                digest.update(file_digest(row.file).encode() if row.file and row.file.is_file() else b"")
        return digest.hexdigest()

    def require_unchanged(self) -> None:
        """Each file is checked as it is read."""


def _visible_files(root: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(root, onerror=fail):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and not name.endswith(".tiffin"))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))
