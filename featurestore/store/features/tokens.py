"""Token views in the store: all rows' tokens end to end, with their ids and with each row's offset."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import BinaryIO, Protocol

import numpy as np

from featurestore.store.io.blocks import Piece, block_rows, fetch, grouped, reorder
from featurestore.store.io.storage import Storage
from featurestore.util.arrays.matrices import allocate, fill
from featurestore.util.arrays.tokens import as_column, offsets_of

TOKEN_FORMAT = 2  # of a store that holds any
SEGMENT_TOKENS = 1 << 21  # whose places are worked out at a time


def ids_name(view: str) -> str:
    return f"{view}.ids"


def offsets_name(view: str) -> str:
    return f"{view}.offsets"


class TokenSource(Protocol):
    """A version or a part. The positions of its token arrays count tokens, not rows."""

    def offsets(self, view: str) -> np.ndarray: ...

    def data_type(self, view: str) -> str: ...

    def pieces(self, name: str, positions: np.ndarray, places: np.ndarray) -> Iterable[Piece]: ...


class StoredTokens:
    """Some rows' tokens, still in the store. Row i is at `positions[i]` of `sources[owners[i]]`."""

    def __init__(
        self,
        storage: Storage,
        view: str,
        width: int,
        sources: Sequence[TokenSource],
        owners: np.ndarray,
        positions: np.ndarray,
    ) -> None:
        self.width = width
        self._storage = storage
        self._view = view
        self._sources = sources
        self._owners = owners
        self._starts = np.zeros(len(owners), np.int64)
        self._lengths = np.zeros(len(owners), np.int64)
        data_types = set()
        for owner, rows in grouped(owners):
            offsets = sources[owner].offsets(view)
            self._starts[rows] = offsets[positions[rows]]
            self._lengths[rows] = offsets[positions[rows] + 1] - self._starts[rows]
            data_types.add(sources[owner].data_type(view))
        self.data_type = "float16" if data_types == {"float16"} else "float32"
        self.offsets = offsets_of(self._lengths)
        self.count = int(self.offsets[-1])

    def vectors(self, scratch: Callable[[], BinaryIO] = tempfile.TemporaryFile) -> Iterator[np.ndarray]:
        """The vectors in order, in float32 blocks that may end within a row."""
        for rows in self._spans(SEGMENT_TOKENS):
            placed = fetch(self._storage, self._pieces(self._view, rows))
            yield from reorder(placed, int(self._lengths[rows].sum()), self.width, scratch)

    def ids(self) -> Iterator[np.ndarray]:
        """The token ids in order, in blocks."""
        for rows in self._spans(SEGMENT_TOKENS):
            ids = np.empty(self._lengths[rows].sum(), np.int32)
            for places, found in fetch(self._storage, self._pieces(ids_name(self._view), rows)):
                ids[places] = found
            yield ids

    def whole(self, spill: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """All the vectors and all the ids. With `spill`, vectors that outgrow memory go to a temporary file."""
        vectors = allocate(self.count, self.width) if spill else np.empty((self.count, self.width), np.float32)
        return fill(vectors, self.vectors()), fill(np.empty(self.count, np.int32), self.ids())

    def batches(self, size: int | None = None) -> Iterator[tuple[slice, np.ndarray, np.ndarray, np.ndarray]]:
        """Whole rows, `size` or else about a block at a time: which they are, and their vectors, ids and offsets."""
        count = len(self._owners)
        if size is None:
            spans = list(self._spans(block_rows(self.width)))
        else:
            spans = [slice(start, min(start + size, count)) for start in range(0, count, size)]
        sizes = [int(self._lengths[rows].sum()) for rows in spans]
        for rows, vectors, ids in zip(spans, _cut(self.vectors(), sizes), _cut(self.ids(), sizes), strict=True):
            yield rows, vectors, ids, offsets_of(self._lengths[rows])

    def columns(self) -> Iterator[np.ndarray]:
        """The rows as `Tokens`, about a block at a time."""
        return (as_column(vectors, ids, offsets) for _, vectors, ids, offsets in self.batches())

    def _spans(self, tokens: int) -> Iterator[slice]:
        """Runs of whole rows that hold about so many tokens."""
        starts = np.unique(self.offsets[:-1] // tokens, return_index=True)[1]
        return (slice(start, stop) for start, stop in pairwise([*starts.tolist(), len(self._owners)]))

    def _pieces(self, name: str, rows: slice) -> Iterator[Piece]:
        lengths = self._lengths[rows]
        places = offsets_of(lengths)[:-1]
        for owner, members in grouped(self._owners[rows]):
            positions = _ranges(self._starts[rows][members], lengths[members])
            yield from self._sources[owner].pieces(name, positions, _ranges(places[members], lengths[members]))


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The numbers of several ranges, one range after another."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def _cut(blocks: Iterator[np.ndarray], sizes: Iterable[int]) -> Iterator[np.ndarray]:
    """The same rows in new blocks of these sizes."""
    block = np.empty(0)
    for size in sizes:
        pieces = []
        while size:
            block = block if len(block) else next(blocks)
            pieces.append(block[:size])
            block = block[size:]
            size -= len(pieces[-1])
        yield np.concatenate(pieces)
