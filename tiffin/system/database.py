"""A SQLite file that is stamped with its kind and its format's version."""

import hashlib
import sqlite3
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tiffin.errors import StartupError

_APPLICATION_ID = int.from_bytes(b"Tffn")


def owner_of(api_key: str | None) -> str:
    """Returns the digest that marks a server's rows. It is empty for a server without a key."""
    return hashlib.pbkdf2_hmac("sha256", api_key.encode(), b"tiffin", 20_000).hex() if api_key else ""


class Database:
    """A SQLite connection. It uses the rollback journal, because a write-ahead log does not work over a network."""

    def __init__(self, path: Path, version: int, tables: str, migrations: Mapping[int, str] | None = None) -> None:
        """`migrations` maps a format's version to the statement that upgrades it to the next."""
        migrations = migrations or {}
        self._lock = threading.Lock()
        self._connection = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
        try:
            with self.transaction() as sql:
                (kind,) = sql.execute("PRAGMA application_id").fetchone()
                (found,) = sql.execute("PRAGMA user_version").fetchone()
                if not sql.execute("SELECT 1 FROM sqlite_master").fetchone():
                    for statement in tables.split(";"):
                        sql.execute(statement)
                    sql.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                    sql.execute(f"PRAGMA user_version = {version}")
                elif kind != _APPLICATION_ID:
                    raise StartupError(f"{path} is not Tiffin's")
                elif found < version and all(each in migrations for each in range(found, version)):
                    for each in range(found, version):
                        sql.execute(migrations[each])
                    sql.execute(f"PRAGMA user_version = {version}")
                elif found != version:
                    raise StartupError(f"{path} has format {found}, and this Tiffin reads {version}; upgrade it")
        except BaseException:
            self._connection.close()
            raise

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection

    def select(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            return self._connection.execute(query, values).fetchall()

    def shrink(self) -> None:
        with self._lock:
            self._connection.execute("VACUUM")

    def close(self) -> None:
        with self._lock:
            self._connection.close()
