"""The files and batches of /v1/files and /v1/batches, in TIFFIN_DATA_DIR. Several servers may share it."""

import json
import os
import re
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from tiffin.errors import BadInput, NotFound, TooLarge, quoted
from tiffin.jobs.disk import sync
from tiffin.messages import Json
from tiffin.system.database import Database, owner_of

ObjectKind = Literal["file", "batch"]

FORMAT = 2
DAY = 86_400
RETENTION_SECONDS = 30 * DAY
MAX_STORED_BYTES = 20 << 30
MAX_OPEN_BATCHES = 1000
OPEN = ("validating", "in_progress", "finalizing", "cancelling")

# An object is kept as the API shows it. `keep_until` is null while a batch is open. `owner` is a digest of the API
# key, empty for a server without one, and null for an object of format 1, which any server may show.
_TABLES = """
CREATE TABLE objects (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE NOT NULL, kind TEXT NOT NULL, keep_until INTEGER,
    shown TEXT NOT NULL, private TEXT NOT NULL DEFAULT '{}', owner TEXT);
CREATE INDEX by_age ON objects (keep_until)
"""
_MIGRATIONS = {1: "ALTER TABLE objects ADD COLUMN owner TEXT"}
_OWNED = "coalesce(owner = ?, true)"
_OWN_NAME = re.compile(r"(file-|batch_)[0-9a-f]{32}")


def new_id(kind: ObjectKind) -> str:
    """Returns a new id. Ids sort by age, so a listing can continue after one that has been deleted."""
    return ("file-" if kind == "file" else "batch_") + f"{time.time_ns():016x}{secrets.token_hex(8)}"


def now() -> int:
    return int(time.time())


class Store:
    """The stored files and batches. Any method may block on the disk. Nothing is created before the first upload."""

    def __init__(self, root: Path, api_key: str | None = None) -> None:
        self._owner = owner_of(api_key)
        self._root = root
        self.index = root / "index.sqlite"
        self._database: Database | None = None
        self._opening = threading.Lock()

    def path(self, object_id: str) -> Path:
        """Returns the path of a file's content, or of the folder that holds a batch's progress."""
        return self._root / "content" / object_id

    def _open(self) -> Database:
        with self._opening:
            if not self._database:
                self._root.mkdir(0o700, parents=True, exist_ok=True)
                (self._root / "content").mkdir(exist_ok=True)
                self._database = Database(self.index, FORMAT, _TABLES, _MIGRATIONS)
            return self._database

    def _exists(self) -> bool:
        return bool(self._database) or os.path.exists(self.index)

    def _select(self, query: str, *values: object) -> list[Any]:
        return self._open().select(query, *values) if self._exists() else []

    def get(self, kind: ObjectKind, object_id: str) -> Json:
        found = self._select("SELECT shown FROM objects WHERE kind = ? AND id = ?", kind, object_id)
        if not found:
            raise _not_found(kind, object_id)
        return json.loads(found[0][0])

    def owned(self, kind: ObjectKind, object_id: str) -> Json:
        """Returns an object for a caller. An object that belongs to another API key is reported as not found."""
        if not self._select(f"SELECT 1 FROM objects WHERE id = ? AND {_OWNED}", object_id, self._owner):
            raise _not_found(kind, object_id)
        return self.get(kind, object_id)

    def private(self, batch_id: str) -> Json:
        return json.loads(self._select("SELECT private FROM objects WHERE id = ?", batch_id)[0][0])

    def page(self, kind: ObjectKind, after: str | None, limit: int, ascending: bool = False, purpose: str = "") -> Json:
        query = f"SELECT shown FROM objects WHERE {_OWNED} AND kind = ? "
        query += "AND ? IN ('', json_extract(shown, '$.purpose')) AND id "
        query += "> ? ORDER BY id LIMIT ?" if ascending else "< ? ORDER BY id DESC LIMIT ?"
        found = self._select(query, self._owner, kind, purpose, after or ("" if ascending else "~"), limit + 1)
        data = [json.loads(shown) for (shown,) in found[:limit]]
        ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
        return {"object": "list", "data": data, **ends, "has_more": len(found) > limit}

    def room(self) -> int:
        """Returns how many more bytes may be uploaded."""
        ((stored,),) = self._open().select("SELECT total(json_extract(shown, '$.bytes')) FROM objects")
        return max(0, MAX_STORED_BYTES - int(stored))

    def file_object(self, file_id: str, filename: str, purpose: str, keep_seconds: int) -> Json:
        """Flushes content that has been written to the file's path, and returns the API's object for it."""
        path = self.path(file_id)
        sync(path)
        sync(path.parent)
        return {
            "id": file_id,
            "object": "file",
            "bytes": path.stat().st_size,
            "created_at": now(),
            "expires_at": now() + keep_seconds,
            "filename": filename,
            "purpose": purpose,
            "status": "processed",
        }

    def add_file(self, file: Json) -> None:
        with self._open().transaction() as sql:
            _insert(sql, file, file["expires_at"], self._owner)

    def delete_file(self, file_id: str) -> None:
        self.owned("file", file_id)
        with self._open().transaction() as sql:
            if users := [batch["id"] for batch in _open_batches(sql.execute) if batch["input_file_id"] == file_id]:
                raise BadInput(f"{users[0]} is reading this file; cancel it or let it end")
            sql.execute("DELETE FROM objects WHERE id = ?", (file_id,))
        self.path(file_id).unlink(missing_ok=True)

    def add_batch(self, batch: Json, private: Json) -> None:
        if self.owned("file", batch["input_file_id"])["purpose"] != "batch":
            raise BadInput("input_file_id must name a file whose purpose is batch")
        with self._open().transaction() as sql:
            if not sql.execute("SELECT 1 FROM objects WHERE id = ?", (batch["input_file_id"],)).fetchone():
                raise NotFound("the input file has just been deleted")
            if len(_open_batches(sql.execute)) >= MAX_OPEN_BATCHES:
                raise TooLarge(f"{MAX_OPEN_BATCHES} batches are open already")
            _insert(sql, batch, None, self._owner, private)

    def open_batches(self) -> list[Json]:
        """Returns the batches that have not ended, oldest first."""
        return _open_batches(self._select)

    def update(self, batch_id: str, change: Callable[[Json], Json], files: Iterable[Json] = ()) -> Json:
        """Updates a batch in one transaction. `change` gets the current batch, and returns the fields to set."""
        self.get("batch", batch_id)
        with self._open().transaction() as sql:
            shown, owner = sql.execute("SELECT shown, owner FROM objects WHERE id = ?", (batch_id,)).fetchone()
            batch = json.loads(shown)
            if not (fields := change(batch)):
                return batch
            if fields.get("status", batch["status"]) != batch["status"]:
                batch[f"{fields['status']}_at"] = now()
            batch |= fields
            keep_until = None if batch["status"] in OPEN else now() + RETENTION_SECONDS
            values = (json.dumps(batch), keep_until, batch_id)
            sql.execute("UPDATE objects SET shown = ?, keep_until = ? WHERE id = ?", values)
            for file in files:
                _insert(sql, file, file["expires_at"], owner)
        return batch

    def sweep(self) -> None:
        """Removes what has expired, and what a crash left behind."""
        if not self._exists():
            return
        with self._open().transaction() as sql:
            batches = _open_batches(sql.execute)
            read = {batch["input_file_id"] for batch in batches}
            expired = {name for (name,) in sql.execute("SELECT id FROM objects WHERE keep_until <= ?", (now(),))}
            sql.executemany("DELETE FROM objects WHERE id = ?", [(name,) for name in expired - read])
            kept = {name for (name,) in sql.execute("SELECT id FROM objects WHERE kind = 'file' OR keep_until IS NULL")}
        for path in self.path("").iterdir():
            with suppress(FileNotFoundError):  # Another server removed it first.
                # A recent file may be an upload that is still arriving.
                unwanted = path.name in expired or path.stat().st_mtime < now() - DAY
                if unwanted and path.name not in kept and _OWN_NAME.fullmatch(path.name):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()


def _not_found(kind: ObjectKind, object_id: str) -> NotFound:
    return NotFound(f"there is no {kind} {quoted(object_id, 60)}")


def _insert(sql: Any, shown: Json, keep_until: int | None, owner: str | None, private: Json | None = None) -> None:
    values = (shown["id"], shown["object"], keep_until, json.dumps(shown), json.dumps(private or {}), owner)
    sql.execute("INSERT INTO objects (id, kind, keep_until, shown, private, owner) VALUES (?, ?, ?, ?, ?, ?)", values)


def _open_batches(select: Callable[[str], Any]) -> list[Json]:
    found = select("SELECT shown FROM objects WHERE keep_until IS NULL ORDER BY number")
    return [json.loads(shown) for (shown,) in found]
