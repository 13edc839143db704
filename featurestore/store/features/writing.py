"""Writing a version of a feature."""

import json
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from featurestore.store.features.tokens import TOKEN_FORMAT, StoredTokens, ids_name, offsets_name
from featurestore.store.features.versions import DIGESTS, IDS, NOTES, Version, published
from featurestore.store.io.arrays import Array
from featurestore.store.io.blocks import Placed, reorder, with_progress
from featurestore.store.io.documents import Document, digest
from featurestore.store.io.publishing import Reservation, publish
from featurestore.store.io.root import METADATA, group_metadata, parent_groups, require_format
from featurestore.store.io.storage import Storage
from featurestore.store.keys import Key
from featurestore.util.names import check_name


@dataclass
class NewRows:
    """The rows of a version. Each view has its width, and its vectors in any order."""

    ids: np.ndarray
    digests: np.ndarray
    views: Mapping[str, tuple[int, Iterable[Placed]]]
    skipped: Mapping[str, str]
    unreadable: Mapping[str, str] = field(default_factory=dict)
    truncated: list[int] = field(default_factory=list)
    tokens: Mapping[str, StoredTokens] = field(default_factory=dict)  # the token views, which `views` lacks


def write_version(storage: Storage, key: Key, rows: NewRows, after: int | None = None, **facts: Any) -> Version:
    """Publish the key's next version. `facts` are the manifest's fields that don't follow from the rows.

    With `after`, no other version may have come since the one of that number.
    """
    widths = {check_name("view", view): width for view, (width, _) in rows.views.items()}
    widths |= {check_name("view", view): tokens.width for view, tokens in rows.tokens.items()}
    if rows.tokens:
        require_format(storage, TOKEN_FORMAT)
    counts = {"rows": len(rows.ids), "n_skipped": len(rows.skipped), "n_cut": len(rows.truncated)}
    fields = {**facts, "views": widths, **counts}
    reservation = publish(storage, key.path, lambda reservation: fields | _write_files(reservation, rows), after)
    version = next(published([reservation]), None)
    if version is None:
        reservation.check_present()
    return (version or Version(reservation, manifest_damaged=True)).checked()


def _write_tokens(reservation: Reservation, view: str, tokens: StoredTokens) -> list[Array]:
    blocks = with_progress(f"Writing {reservation.path}", tokens.vectors(reservation.storage.scratch), tokens.count)
    with closing(blocks):
        vectors = Array.write(reservation, view, tokens.data_type, (tokens.count, tokens.width), blocks)
    ids = Array.write(reservation, ids_name(view), "int32", (tokens.count,), tokens.ids())
    offsets = Array.write(reservation, offsets_name(view), "int64", tokens.offsets.shape, [tokens.offsets])
    return [vectors, ids, offsets]


def _write_files(reservation: Reservation, rows: NewRows) -> Document:
    storage = reservation.storage
    count = len(rows.ids)
    arrays = []
    for view, (width, placed) in rows.views.items():
        blocks = with_progress(f"Writing {reservation.path}", reorder(placed, count, width, storage.scratch), count)
        with closing(blocks):  # so that a failed write frees the scratch file at once
            arrays.append(Array.write(reservation, view, "float32", (count, width), blocks))
    for view, tokens in rows.tokens.items():
        arrays += _write_tokens(reservation, view, tokens)
    digests = np.ascontiguousarray(rows.digests, "S16").view(np.uint8).reshape(count, 16)
    arrays.append(Array.write(reservation, IDS, "string", (count,), [rows.ids]))
    arrays.append(Array.write(reservation, DIGESTS, "uint8", digests.shape, [digests]))

    notes = {"skipped": rows.skipped, "unreadable": rows.unreadable, "cut": rows.truncated}
    files = dict(array.metadata_file() for array in arrays)
    files |= {METADATA: group_metadata(), NOTES: json.dumps(notes).encode()}
    everything = {f"{reservation.path}/{name}": data for name, data in files.items()}
    everything |= {path: group_metadata() for path in parent_groups(reservation.path) if not storage.read(path)}
    storage.each(lambda file: storage.write(*file), everything.items())
    return {
        "files": {name: digest(data) for name, data in files.items()},
        "arrays": {array.name: array.describe() for array in arrays},
    }
