"""The user's cache of digests, so that an unchanged file is read once."""

import logging
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing

from featurestore.util.cache import cache_folder

log = logging.getLogger(__name__)

Digests = list[bytes | None]
_SCHEMA = "CREATE TABLE IF NOT EXISTS digests (name BLOB PRIMARY KEY, stamp BLOB, digest BLOB) WITHOUT ROWID"


def remembered(
    names: Sequence[bytes], stamps: Sequence[bytes | None], compute: Callable[[list[int]], Digests], rehash: bool
) -> Digests:
    """Each name's digest: from the cache while its stamp is the same, or else from `compute`, given the indices.

    What has no stamp is always computed, and never kept.
    """
    query = f"SELECT name, stamp, digest FROM digests WHERE name IN ({','.join('?' * len(names))})"
    found = [] if rehash else _ask(lambda db: db.execute(query, names))
    known: dict[tuple[bytes, bytes | None], bytes] = {(name, stamp): digest for name, stamp, digest in found}
    digests: Digests = [known.get(key) for key in zip(names, stamps, strict=True)]
    if unknown := [index for index, digest in enumerate(digests) if digest is None]:
        for index, digest in zip(unknown, compute(unknown), strict=True):
            digests[index] = digest
        fresh = [(names[index], stamps[index], digests[index]) for index in unknown if stamps[index] and digests[index]]
        _ask(lambda db: db.executemany("INSERT OR REPLACE INTO digests VALUES (?, ?, ?)", fresh))
    return digests


def _ask(statement: Callable[[sqlite3.Connection], sqlite3.Cursor]) -> list[tuple[bytes, bytes, bytes]]:
    try:
        with closing(sqlite3.connect(cache_folder("digests") / "digests.sqlite", timeout=10)) as db, db:
            db.execute("PRAGMA synchronous = OFF")
            db.execute(_SCHEMA)
            return statement(db).fetchall()
    except (sqlite3.Error, OSError) as error:
        # A read-only home or a broken cache costs time, and nothing else.
        log.debug("The digest cache can't be used: %s", error)
        return []
