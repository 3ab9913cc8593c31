"""Keeps recent responses, each with its conversation, in a file that all the front workers share."""

import json
import threading
import time
from pathlib import Path
from typing import Any

from tiffin.config.settings import Settings
from tiffin.system.database import Database, owner_of

FORMAT = 1
MAX_STORED_BYTES = 256 << 20
RETENTION_SECONDS = 30 * 86_400

# `start` counts the bytes of all earlier rows, so the oldest rows past the limit are found without a scan.
_TABLES = """
CREATE TABLE responses (
    start INTEGER PRIMARY KEY, size INTEGER NOT NULL, id TEXT UNIQUE NOT NULL, owner TEXT NOT NULL,
    keep_until INTEGER NOT NULL, response TEXT NOT NULL, input TEXT NOT NULL);
CREATE INDEX by_age ON responses (keep_until)
"""
_READABLE = "id = ? AND owner = ? AND keep_until > ?"


class ResponseStore:
    """Any method may block on the disk. Nothing is created before the first use."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._database: Database | None = None
        self._owner = ""
        self._opening = threading.Lock()

    def add(self, response: dict[str, Any], items: list[Any]) -> bool:
        """Stores a response and the items that it answered, unless they would push out most of the others."""
        texts = json.dumps(response), json.dumps(items)
        if (size := sum(map(len, texts))) > MAX_STORED_BYTES // 4:
            return False
        now = int(time.time())
        with self._open().transaction() as sql:
            newest = sql.execute("SELECT start + size FROM responses ORDER BY start DESC LIMIT 1").fetchone()
            start = newest[0] if newest else 0
            sql.execute("DELETE FROM responses WHERE start < ?", (start + size - MAX_STORED_BYTES,))
            sql.execute("DELETE FROM responses WHERE keep_until <= ?", (now,))
            row = (start, size, response["id"], self._owner, now + RETENTION_SECONDS, *texts)
            sql.execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        return True

    def response(self, response_id: str) -> dict[str, Any] | None:
        found = self._open().select(f"SELECT response FROM responses WHERE {_READABLE}", *self._key(response_id))
        return json.loads(found[0][0]) if found else None

    def conversation(self, response_id: str) -> list[Any] | None:
        """Returns all the items up to the response's end."""
        found = self._open().select(f"SELECT input, response FROM responses WHERE {_READABLE}", *self._key(response_id))
        return json.loads(found[0][0]) + json.loads(found[0][1])["output"] if found else None

    def delete(self, response_id: str) -> bool:
        with self._open().transaction() as sql:
            return bool(sql.execute(f"DELETE FROM responses WHERE {_READABLE}", self._key(response_id)).rowcount)

    def _key(self, response_id: str) -> tuple[str, str, float]:
        return response_id if response_id.isascii() else "", self._owner, time.time()

    def _open(self) -> Database:
        """Conversations outlast the server only if the operator has named a folder for its data."""
        with self._opening:
            if not self._database:
                lasting = self._settings.tiffin_data_dir
                if folder := lasting or self._settings.tiffin_run_dir:
                    folder.mkdir(0o700, parents=True, exist_ok=True)
                    (folder / "responses.sqlite").touch(0o600)
                self._owner = owner_of(self._settings.api_key)
                self._database = Database(folder / "responses.sqlite" if folder else Path(":memory:"), FORMAT, _TABLES)
                self._database.select(f"PRAGMA synchronous = {'FULL' if lasting else 'OFF'}")
                self._database.select("PRAGMA secure_delete = ON")
            return self._database
