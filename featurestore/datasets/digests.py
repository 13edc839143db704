"""xxh3-128 digests, held in arrays of dtype S16. All zeros, which NumPy shows as b"", stands for no content."""

from collections.abc import Iterable, Sequence

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

SIZE = 16
NOTHING = bytes(SIZE)
_LONGEST_GROUP = 64
_KIND_MARKS = {"text": ord("T"), "image": ord("I")}


def as_array(digests: Iterable[bytes | None]) -> np.ndarray:
    return np.fromiter((digest or NOTHING for digest in digests), "S16")


def as_bytes(digests: np.ndarray) -> list[bytes]:
    """Whole 16-byte values: indexing an S16 array would drop their trailing zeros."""
    return digests.view("V16").tolist()


def of_texts(texts: Iterable[str | None]) -> np.ndarray:
    return as_array(xxh3_128_digest(text.encode()) if text else None for text in texts)


def shortened(group: str) -> str:
    """A group as it is stored. Only equality matters, and a group may be a whole document."""
    return group if len(group) <= _LONGEST_GROUP else xxh3_128_digest(group.encode()).hex()


def of_rows(*columns: np.ndarray) -> np.ndarray:
    """One digest per row of several columns of digests."""
    return _of_lines(np.hstack([_matrix(column) for column in columns]))


def of_contents(kinds: Sequence[str], columns: Sequence[np.ndarray]) -> np.ndarray:
    """The digest of what each row shows: every cell's kind and digest in order, a repeated picture only once."""
    shown = np.ones((len(columns[0]), len(columns)), bool)
    pictures = [index for index, kind in enumerate(kinds) if kind == "image"]
    for count, later in enumerate(pictures):
        for earlier in pictures[:count]:
            shown[:, later] &= columns[later] != columns[earlier]
    cells = np.empty((*shown.shape, 1 + SIZE), np.uint8)
    for index, (kind, column) in enumerate(zip(kinds, columns, strict=True)):
        cells[:, index, 0] = _KIND_MARKS[kind]
        cells[:, index, 1:] = _matrix(column)
    result = np.empty(len(shown), "S16")
    counts = shown.sum(axis=1)
    for count in np.unique(counts):
        rows = counts == count
        result[rows] = _of_lines(cells[shown & rows[:, None]].reshape(rows.sum(), -1))
    return result


def summary(*columns: np.ndarray) -> str:
    """One digest, in hex, of whole columns of digests."""
    digest = xxh3_128()
    for column in columns:
        digest.update(column.tobytes())
    return digest.hexdigest()


def _matrix(digests: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(digests).view(np.uint8).reshape(-1, SIZE)


def _of_lines(matrix: np.ndarray) -> np.ndarray:
    return np.fromiter(map(xxh3_128_digest, matrix.view(f"V{matrix.shape[1]}").ravel().tolist()), "S16", len(matrix))
