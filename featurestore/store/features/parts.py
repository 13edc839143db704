"""Parts: finished vectors that are safe on disk, but not yet in a version."""

import secrets
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from featurestore.errors import DamagedError, ModelError, StorageError
from featurestore.store.features.tokens import TOKEN_FORMAT, ids_name
from featurestore.store.io.blocks import Piece
from featurestore.store.io.documents import DamagedFileError, Document, digest, read_document, seal, well_formed
from featurestore.store.io.heartbeat import heartbeat, repeating
from featurestore.store.io.publishing import RemovedError
from featurestore.store.io.root import require_format
from featurestore.store.io.storage import Entry, Storage
from featurestore.util.arrays.tokens import end_to_end, finite_rows, is_token_view, offsets_of
from featurestore.util.names import check_name

PARTS = "_fstore/parts"
INDEX = ".json"
ALIVE = ".alive"
SUFFIXES = {"float32": "f32", "float16": "f16", "int32": "i32"}
FLUSH_SECONDS = 2.0
PART_BYTES = 16 << 20


@dataclass
class Part:
    """Unpublished vectors: an index `NAME.json`, written last, and a float32 file `NAME.VIEW.f32` per view.

    A token view's file may be float16, and has a file of ids beside it.
    """

    storage: Storage
    path: str
    modified: float
    digests: np.ndarray
    truncated: np.ndarray
    views: dict[str, int]
    files: dict[str, str]
    unreadable: dict[str, str]
    tokens: dict[str, tuple[str, np.ndarray]]  # each token view's data type and offsets
    skips_empty: bool = True  # release 0.1 stored zeros for a text with no tokens instead

    @classmethod
    def load(cls, storage: Storage, entry: Entry) -> "Part | None":
        """None if its index is missing or damaged, so that its rows are computed again."""
        with suppress(DamagedError), well_formed(entry.path):
            if index := read_document(storage, entry.path):
                digests = digests_from_hex(index["digests"])
                truncated = np.zeros(len(digests), bool)
                truncated[index["cut"]] = True
                views = {view: int(width) for view, width in index["views"].items()}
                path = entry.path.removesuffix(INDEX)
                tokens = {view: _token_layout(index, view, len(digests)) for view in views if is_token_view(view)}
                files = {name: index["files"][name] for name in (*views, *map(ids_name, tokens))}
                unreadable = dict(index["unreadable"])
                part = cls(storage, path, entry.modified, digests, truncated, views, files, unreadable, tokens)
                part.skips_empty = "skips_empty" in index
                return part
        return None

    @property
    def paths(self) -> list[str]:
        return [self.path + INDEX, *(_file_path(self.path, name, self.data_type(name)) for name in self.files)]

    def usable(self, view: str) -> np.ndarray:
        if self.skips_empty or view in self.tokens:
            return np.ones(len(self.digests), bool)
        return np.asarray(self._array(view).any(axis=1))

    def pieces(self, name: str, positions: np.ndarray, places: np.ndarray) -> list[Piece]:
        return [Piece(self._array, name, positions, places)]

    def offsets(self, view: str) -> np.ndarray:
        return self.tokens[view][1]

    def data_type(self, name: str) -> str:
        if name in self.tokens:
            return self.tokens[name][0]
        return "float32" if name in self.views else "int32"

    def check(self) -> None:
        for name in self.files:
            self._array(name)

    def set_damage_aside(self) -> None:
        try:
            self.check()
        except DamagedError:
            self.storage.delete(self.paths)

    def _array(self, name: str) -> np.ndarray:
        path = _file_path(self.path, name, self.data_type(name))
        view = name.removesuffix(ids_name(""))
        rows = self.offsets(view)[-1] if view in self.tokens else len(self.digests)
        data = self.storage.read(path)
        if data is None and self.storage.read(self.path + INDEX) is None:
            raise RemovedError(f"{path} was freed by another process. Run the command again.")
        if data is None or digest(data) != self.files[name]:
            raise DamagedFileError(path, "Run the command again to compute its rows.")
        with well_formed(path):
            values = np.frombuffer(data, np.dtype(self.data_type(name)).newbyteorder("<"))
            return values.reshape((rows, self.views[name]) if name in self.views else rows)


class _Batch(NamedTuple):
    digests: np.ndarray
    vectors: dict[str, np.ndarray]
    truncated: np.ndarray


class PartWriter:
    """Takes finished batches, and writes them as parts every few seconds and when its `with` block ends."""

    def __init__(self, storage: Storage, folder: str) -> None:
        self._storage = storage
        self._folder = folder
        self._batches: defaultdict[frozenset[tuple[str, int]], list[_Batch]] = defaultdict(list)
        self._unreadable: dict[str, str] = {}
        self._bytes = 0
        self._failing = False

    def __enter__(self) -> "PartWriter":
        self._lock = threading.Lock()  # made here, so that a writer can be sent to another process before use
        with ExitStack() as stack:
            stack.enter_context(at_work(self._storage, self._folder))
            stack.callback(self.flush)
            stack.enter_context(repeating(self.flush, FLUSH_SECONDS))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def add(self, digests: np.ndarray, vectors: Mapping[str, np.ndarray], truncated: np.ndarray) -> None:
        copies = {
            check_name("view", view): rows if is_token_view(view) else np.array(rows, "<f4", order="C")
            for view, rows in vectors.items()
        }
        batch = _Batch(np.array(digests, "S16"), copies, np.array(truncated, bool))
        if any(len(rows) != len(batch.digests) for rows in (batch.truncated, *copies.values())):
            raise ValueError("Each digest needs one vector per view, and one flag for truncation.")
        if not all(finite_rows(rows).all() for rows in copies.values()):
            raise ModelError("The model gave NaN or infinity, which is never stored. Try --precision fp32.")
        if not len(batch.digests):
            return
        with self._lock:
            self._batches[frozenset((view, _width(rows)) for view, rows in copies.items())].append(batch)
            self._bytes += sum(map(_bytes, copies.values()))
        # After a failure in the background this raises, rather than let work pile up that can't be kept.
        if self._bytes >= PART_BYTES or self._failing:
            self.flush()

    def skip(self, digest: bytes, reason: str) -> None:
        """Record that this content can't be shown to the model."""
        with self._lock:
            self._unreadable[bytes(digest).ljust(16, b"\0").hex()] = reason

    def flush(self) -> None:
        with self._lock:
            self._failing = True
            for views in list(self._batches):
                self._write(self._batches[views], {})
                del self._batches[views]
            if self._unreadable:
                self._write([_Batch(np.empty(0, "S16"), {}, np.empty(0, bool))], self._unreadable)
            self._unreadable = {}
            self._bytes = 0
            self._failing = False

    def _write(self, batches: list[_Batch], unreadable: dict[str, str]) -> None:
        path = f"{self._folder}/{secrets.token_hex(12)}"
        arrays = {}
        tokens = {}
        for view in batches[0].vectors:
            rows = np.concatenate([batch.vectors[view] for batch in batches])
            arrays[view] = rows
            if is_token_view(view):
                joined = end_to_end(rows)
                arrays[view] = joined.vectors
                arrays[ids_name(view)] = joined.ids.astype("<i4")
                tokens[view] = {"data_type": joined.vectors.dtype.name, "lengths": list(map(len, rows[:, 0]))}
        if tokens:
            require_format(self._storage, TOKEN_FORMAT)
        for name, array in arrays.items():
            self._storage.write(_file_path(path, name, array.dtype.name), array.data.cast("B"))
        index = {
            "views": {view: arrays[view].shape[1] for view in batches[0].vectors},
            "files": {name: digest(array.data.cast("B")) for name, array in arrays.items()},
            "digests": b"".join(batch.digests.tobytes() for batch in batches).hex(),
            "cut": np.flatnonzero(np.concatenate([batch.truncated for batch in batches])).tolist(),
            "unreadable": unreadable,
            "skips_empty": True,
        }
        if tokens:
            index["tokens"] = tokens
        self._storage.write(path + INDEX, seal(path + INDEX, index))


@contextmanager
def at_work(storage: Storage, folder: str) -> Iterator[None]:
    """Tell `gc` that the parts in a folder are in use."""
    path = f"{folder}/{secrets.token_hex(12)}{ALIVE}"
    storage.write(path, b"alive\n")
    try:
        with heartbeat(storage, path):
            yield
    finally:
        with suppress(StorageError):  # it expires by itself
            storage.delete([path])


def digests_from_hex(text: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(text), "S16")


def _file_path(part: str, name: str, data_type: str) -> str:
    return f"{part}.{name}.{SUFFIXES[data_type]}"


def _token_layout(index: Document, view: str, rows: int) -> tuple[str, np.ndarray]:
    entry = index["tokens"][view]
    lengths = np.array(entry["lengths"], np.int64).reshape(rows)
    if entry["data_type"] not in ("float32", "float16") or (lengths < 1).any():
        raise ValueError("not a token view")
    return entry["data_type"], offsets_of(lengths)


def _width(rows: np.ndarray) -> int:
    return rows[0, 0].vectors.shape[1] if rows.dtype == object else rows.shape[1]


def _bytes(rows: np.ndarray) -> int:
    return sum(row.vectors.nbytes for row in rows[:, 0]) if rows.dtype == object else rows.nbytes
