"""Measurements kept on disk. Several kernels may share it, and it may be missing or damaged."""

import os
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import platformdirs

_FILE = "measurements-1.sqlite"
_SCHEMA = """CREATE TABLE IF NOT EXISTS measurements (
    scope TEXT, key BLOB, value BLOB, expires REAL, PRIMARY KEY (scope, key)) WITHOUT ROWID"""
# A doubtful measurement is kept briefly, and must not replace another kernel's sound one.
_WRITE = """INSERT INTO measurements VALUES (?, ?, ?, ?) ON CONFLICT (scope, key) DO UPDATE
    SET value = excluded.value, expires = excluded.expires WHERE excluded.expires >= expires"""


def cache_folder() -> Path:
    return Path(os.environ.get("DLPROF_CACHE") or platformdirs.user_cache_dir("dlprof-jupyter"))


def recall(scope: str) -> dict[bytes, bytes]:
    with _database() as database:
        query = "SELECT key, value FROM measurements WHERE scope = ? AND expires > ?"
        return dict(database.execute(query, (scope, time.time())))
    return {}


def remember(scope: str, values: Mapping[bytes, bytes], seconds: float) -> None:
    if not values:
        return
    now = time.time()
    rows = [(scope, key, value, now + seconds) for key, value in values.items()]
    with _database() as database, database:
        database.execute("DELETE FROM measurements WHERE expires < ?", (now,))
        database.executemany(_WRITE, rows)


@contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    """A store that cannot be used acts as an empty one: everything in it can be measured again."""
    path = cache_folder() / _FILE
    try:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            database = _opened(path)
        except (OSError, sqlite3.OperationalError):
            database = _opened(":memory:")
        except sqlite3.DatabaseError:
            _discard(path)
            database = _opened(":memory:")
        with closing(database):
            yield database
    except sqlite3.OperationalError:
        pass
    except sqlite3.DatabaseError:
        _discard(path)


def _opened(path: Path | str) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=5)
    try:
        database.execute(_SCHEMA)
    except BaseException:
        database.close()
        raise
    return database


def _discard(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
