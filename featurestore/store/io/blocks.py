"""Moving rows of vectors about in bounded memory and linear time."""

import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from featurestore.errors import StorageError
from featurestore.store.io.storage import Storage

BLOCK_BYTES = 32 << 20
READ_AHEAD_THREADS = 4

Placed = tuple[np.ndarray, np.ndarray]  # places, and the vectors that belong there


class Piece(NamedTuple):
    """Some rows of one stored file, `load(name)`, and the places that they go to."""

    load: Callable[[Any], np.ndarray]
    name: Any
    rows: np.ndarray
    places: np.ndarray


def block_rows(width: int) -> int:
    return max(1, BLOCK_BYTES // (4 * max(1, width)))


def grouped(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct value, with the ascending indices at which it stands."""
    if len(values):
        order = np.argsort(values, kind="stable")
        for members in np.split(order, np.flatnonzero(np.diff(values[order])) + 1):
            yield int(values[members[0]]), members


def rebatch(blocks: Iterable[np.ndarray], rows: int) -> Iterator[np.ndarray]:
    """The same rows in blocks of one size, and then the rest."""
    held: list[np.ndarray] = []
    count = 0
    for block in blocks:
        while len(block):
            head = block[: rows - count]
            block = block[rows - count :]
            held.append(head)
            count += len(head)
            if count == rows:
                yield np.concatenate(held) if len(held) > 1 else head
                held = []
                count = 0
    if held:
        yield np.concatenate(held)


def with_progress(title: str, blocks: Iterable[np.ndarray], rows: int) -> Generator[np.ndarray, None, None]:
    from featurestore.util.progress import progress_bar

    with progress_bar(title, rows) as bar:
        for block in blocks:
            yield block
            bar.update(len(block))


def fetch(storage: Storage, pieces: Iterable[Piece]) -> Iterator[Placed]:
    """Load each piece once, starting with those that serve the first places."""
    ordered = sorted(pieces, key=lambda piece: piece.places[0])
    loaded = storage.map(lambda piece: piece.load(piece.name), ordered, READ_AHEAD_THREADS)
    for piece, vectors in zip(ordered, loaded, strict=True):
        step = block_rows(vectors[0].size)  # one stored row may serve any number of places
        for start in range(0, len(piece.rows), step):
            yield piece.places[start : start + step], vectors[piece.rows[start : start + step]]


def reorder(
    placed: Iterable[Placed], rows: int, width: int, scratch: Callable[[], BinaryIO] = tempfile.TemporaryFile
) -> Iterator[np.ndarray]:
    """Vectors that come in any order, each place once, as blocks in the order of their places.

    Rows that come before their block's turn wait in a scratch file, so no source is read twice.
    """
    size = block_rows(width)
    arrivals = iter(placed)
    with scratch() as file:
        spill = _Spill(file, rows, size, width)
        for number, start in enumerate(range(0, rows, size)):
            block = np.empty((min(size, rows - start), width), np.float32)
            filled = spill.move_into(block, number)
            while filled < len(block):
                places, vectors = next(arrivals)
                for target, members in grouped(places // size):
                    chosen = vectors if len(members) == len(vectors) else vectors[members]
                    if target == number:
                        block[places[members] - start] = chosen
                        filled += len(members)
                    else:
                        spill.add(target, places[members] % size, chosen)
            yield block


class _Spill:
    """A sparse file with one region per block, each filled in the order of arrival."""

    def __init__(self, file: BinaryIO, rows: int, size: int, width: int) -> None:
        self._file = file
        self._size = size
        self._width = width
        self._places = np.empty(rows, np.int32)
        self._counts = [0] * -(-rows // size)

    def add(self, number: int, places: np.ndarray, vectors: np.ndarray) -> None:
        start = number * self._size + self._counts[number]
        self._places[start : start + len(places)] = places
        self._counts[number] += len(places)
        try:
            self._file.seek(start * self._width * 4)
            self._file.write(np.ascontiguousarray(vectors, np.float32).data)
            self._file.flush()
        except OSError as error:
            raise StorageError(f"Can't write a scratch file: {error.strerror}. Free some disk space.") from error

    def move_into(self, block: np.ndarray, number: int) -> int:
        start = number * self._size
        count = self._counts[number]
        self._file.seek(start * self._width * 4)
        vectors = np.frombuffer(self._file.read(count * self._width * 4), np.float32)
        block[self._places[start : start + count]] = vectors.reshape(count, self._width)
        return count
