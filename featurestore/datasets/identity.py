"""What makes a row itself: its id and its content."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from featurestore.datasets import digests
from featurestore.datasets.cells import is_url
from featurestore.datasets.readers.source import Source
from featurestore.datasets.roles import Roles
from featurestore.datasets.table import Table
from featurestore.errors import InputError

_ID_BYTES = 8


def cell_keys(table: Table, roles: Roles) -> dict[str, np.ndarray]:
    """Each cell's digest. An image that is not at hand stands for itself by its URL or file name."""
    keys = {column: table.digests(column) for column in sorted(roles.content)}
    for column in roles.image:
        missing = np.flatnonzero(keys[column] == b"")
        paths = table.column(f"path:{column}").take(missing).to_pylist()
        keys[column] = keys[column].copy()
        keys[column][missing] = digests.of_texts(
            path and (path if is_url(path) else path.rpartition("/")[2]) for path in paths
        )
    return keys


def with_content_ids(table: Table, roles: Roles) -> Table:
    """Ids from each row's texts and images. Repeats in a split get -2, -3 and so on, in the order of their labels."""
    contents = digests.of_rows(*cell_keys(table, roles).values())
    ids = [digest[:_ID_BYTES].hex() for digest in digests.as_bytes(contents)]
    keys = digests.of_rows(table.text_digests("split"), contents)
    repeats = _repeated(keys)
    seen: Counter[bytes] = Counter()
    for row in repeats[np.lexsort([table.strings(name, repeats) for name in ("group", "label")])].tolist():
        seen[keys[row]] += 1
        if seen[keys[row]] > 1:
            ids[row] += f"-{seen[keys[row]]}"
    return table.replacing({"id": ids})


def check_unique_ids(table: Table, sources: Sequence[Source]) -> None:
    keys = digests.of_rows(table.text_digests("split"), table.text_digests("id"))
    if len(repeats := _repeated(keys)):
        first, second = np.flatnonzero(keys == keys[repeats[0]])[:2].tolist()
        example = table.column("id")[first].as_py()
        places = f"{place_of(sources, first)} and {place_of(sources, second)}"
        raise InputError(
            f"Duplicate id {example!r}: {places} "
            f"({len(repeats):,} rows share an id).\nIds must be unique within a split. Name another column with --id, "
            "or give --id '' for ids made from each row's content."
        )


def _repeated(keys: np.ndarray) -> np.ndarray:
    _, codes, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.flatnonzero(counts[codes] > 1)


def place_of(sources: Sequence[Source], row: int) -> str:
    """Where a row of the table came from, for a message."""
    for source in sources:
        if row < source.rows_read:
            break
        row -= source.rows_read
    return f"row {row + 1} of {source.path}"
