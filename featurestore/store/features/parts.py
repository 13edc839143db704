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
from featurestore.store.io.blocks import Piece
from featurestore.store.io.documents import DamagedFileError, digest, read_document, seal, well_formed
from featurestore.store.io.heartbeat import heartbeat, repeating
from featurestore.store.io.publishing import RemovedError
from featurestore.store.io.storage import Entry, Storage
from featurestore.util.names import check_name

PARTS = "_fstore/parts"
INDEX = ".json"
ALIVE = ".alive"
FLUSH_SECONDS = 2.0
PART_BYTES = 16 << 20


@dataclass
class Part:
    """Unpublished vectors: an index `NAME.json`, written last, and a float32 file `NAME.VIEW.f32` per view."""

    storage: Storage
    path: str
    modified: float
    digests: np.ndarray
    truncated: np.ndarray
    views: dict[str, int]
    files: dict[str, str]
    unreadable: dict[str, str]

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
                files = {view: index["files"][view] for view in views}
                return cls(storage, path, entry.modified, digests, truncated, views, files, dict(index["unreadable"]))
        return None

    @property
    def paths(self) -> list[str]:
        return [self.path + INDEX, *(_view_path(self.path, view) for view in self.views)]

    def usable(self, view: str) -> np.ndarray:
        return np.ones(len(self.digests), bool)

    def pieces(self, view: str, positions: np.ndarray, places: np.ndarray) -> list[Piece]:
        return [Piece(self._vectors, view, positions, places)]

    def check(self) -> None:
        for view in self.views:
            self._vectors(view)

    def set_damage_aside(self) -> None:
        try:
            self.check()
        except DamagedError:
            self.storage.delete(self.paths)

    def _vectors(self, view: str) -> np.ndarray:
        path = _view_path(self.path, view)
        data = self.storage.read(path)
        if data is None and self.storage.read(self.path + INDEX) is None:
            raise RemovedError(f"{path} was freed by another process. Run the command again.")
        if data is None or digest(data) != self.files[view]:
            raise DamagedFileError(path, "Run the command again to compute its rows.")
        with well_formed(path):
            return np.frombuffer(data, "<f4").reshape(len(self.digests), self.views[view])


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
        copies = {check_name("view", view): np.array(rows, "<f4", order="C") for view, rows in vectors.items()}
        batch = _Batch(np.array(digests, "S16"), copies, np.array(truncated, bool))
        if any(len(rows) != len(batch.digests) for rows in (batch.truncated, *copies.values())):
            raise ValueError("Each digest needs one vector per view, and one flag for truncation.")
        if not all(np.isfinite(rows).all() for rows in copies.values()):
            raise ModelError("The model gave NaN or infinity, which is never stored. Try --precision fp32.")
        if not len(batch.digests):
            return
        with self._lock:
            self._batches[frozenset((view, rows.shape[1]) for view, rows in copies.items())].append(batch)
            self._bytes += sum(rows.nbytes for rows in copies.values())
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
        views = {}
        files = {}
        for view in batches[0].vectors:
            rows = np.concatenate([batch.vectors[view] for batch in batches])
            self._storage.write(_view_path(path, view), rows.data.cast("B"))
            views[view] = rows.shape[1]
            files[view] = digest(rows.data)
        index = {
            "views": views,
            "files": files,
            "digests": b"".join(batch.digests.tobytes() for batch in batches).hex(),
            "cut": np.flatnonzero(np.concatenate([batch.truncated for batch in batches])).tolist(),
            "unreadable": unreadable,
        }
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


def _view_path(part: str, view: str) -> str:
    return f"{part}.{view}.f32"
