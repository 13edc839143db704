"""A published version of one feature on one split."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from featurestore.errors import DamagedError, InputError
from featurestore.store.features.tokens import ids_name, offsets_name
from featurestore.store.io.arrays import HOW_TO_REPAIR, Array
from featurestore.store.io.documents import DamagedFileError, Document, digest, read_document, seal, well_formed
from featurestore.store.io.publishing import MANIFEST, Reservation, list_reservations
from featurestore.store.io.storage import Storage
from featurestore.store.keys import Key
from featurestore.util.arrays.tokens import is_token_view
from featurestore.util.names import check_name

IDS = "ids"
DIGESTS = "digests"
NOTES = "notes.json"
MANIFEST_FIELDS = {
    "created": str,
    "fingerprint": str | None,
    "recipe": dict,
    "settings": dict,
    "provenance": dict,
    "views": dict,
    "default_view": str,
    "rows": int,
    "n_skipped": int,
    "n_cut": int,
    "signature": str,
    "dataset_version": int,
}


@dataclass(eq=False)
class Version:
    """An immutable version of one feature on one split, as its manifest describes it.

    Attributes:
        path: Where it is in the store: DATASET/MODEL/INPUT/SPLIT/vN.
        number: The N of its path.
        created: When it was published, in ISO 8601 and UTC.
        fingerprint: The hash of its recipe, or None for imported vectors.
        recipe: All that decides the vectors.
        settings: What was asked for.
        provenance: Where and how the vectors were computed, or imported from.
        views: The width of each view.
        default_view: The view that a read takes if it names none.
        rows: How many rows have a vector.
        n_skipped: How many have none. `skipped()` gives the reasons.
        n_cut: How many texts were truncated. `cut()` gives their ids.
        signature: A digest of its rows' ids and contents.
        dataset_version: The version of the dataset that it was made from.
        damaged: Whether any of its files is known to be damaged.
        manifest_damaged: Whether the manifest is missing or damaged, which leaves the other fields blank.
    """

    reservation: Reservation = field(repr=False)
    manifest_damaged: bool = False
    created: str = ""
    fingerprint: str | None = None  # None for imported vectors
    recipe: Document = field(default_factory=dict)
    settings: Document = field(default_factory=dict)
    provenance: Document = field(default_factory=dict)
    views: dict[str, int] = field(default_factory=dict)
    default_view: str = ""
    rows: int = 0
    n_skipped: int = 0
    n_cut: int = 0
    signature: str = ""
    dataset_version: int = 0
    arrays: dict[str, Array] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # the digests of all but the chunks

    def __repr__(self) -> str:
        return f"<Version {self.path}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Version) and (self.path, self.created) == (other.path, other.created)

    def __hash__(self) -> int:
        return hash(self.path)

    @property
    def key(self) -> Key:
        return Key(*self.reservation.line.split("/"))

    @property
    def number(self) -> int:
        return self.reservation.number

    @property
    def path(self) -> str:
        return self.reservation.path

    @property
    def damaged(self) -> bool:
        return self.manifest_damaged or "damaged" in self.reservation.marks

    @property
    def imported(self) -> bool:
        return self.fingerprint is None and not self.manifest_damaged

    @property
    def bytes(self) -> int:
        """The size of the vectors."""
        return sum(self.arrays[view].shape[0] * self.arrays[view].row_bytes for view in self.views)

    def ids(self) -> np.ndarray:
        return self.arrays[IDS].read()

    def digests(self) -> np.ndarray:
        return self.arrays[DIGESTS].read().view("S16")[:, 0]

    def skipped(self) -> dict[str, str]:
        """The reason for each id that has no vector."""
        return self._notes["skipped"] if self.n_skipped else {}

    def unreadable(self) -> dict[str, str]:
        """The reason for each content digest, in hex, that the model could not be shown."""
        return self._notes["unreadable"] if self.n_skipped else {}

    def truncated_positions(self) -> np.ndarray:
        return self._notes["cut"] if self.n_cut else np.empty(0, np.int64)

    def cut(self) -> np.ndarray:
        """The ids whose text was truncated to the length limit."""
        return self.ids()[self.truncated_positions()] if self.n_cut else np.empty(0, object)

    def checked(self) -> "Version":
        if self.manifest_damaged:
            raise DamagedFileError(self.reservation.manifest_path, HOW_TO_REPAIR)
        return self

    def damaged_files(self) -> set[str]:
        """What the last check found."""
        try:
            record = (
                read_document(self.reservation.storage, self.reservation.mark_path("damaged")) if self.damaged else None
            )
            with well_formed(self.path):
                return set(record["files"]) if record else set()
        except DamagedError:
            return set()  # whatever reads a damaged file finds out again

    def find_damage(self) -> list[str]:
        """Check every file against its digest."""
        expected = dict(self.files)
        for array in self.arrays.values():
            expected.update((array.chunk_file(index), chunk) for index, chunk in enumerate(array.chunks))
        storage = self.reservation.storage
        found = storage.map(lambda name: digest(storage.read(f"{self.path}/{name}") or b""), expected)
        names = [name for name, actual in zip(expected, found, strict=True) if actual != expected[name]]
        if names:
            self.reservation.check_present()
        return [MANIFEST] if self.manifest_damaged else names

    def record_damage(self, files: list[str]) -> None:
        path = self.reservation.mark_path("damaged")
        if files:
            self.reservation.storage.write(path, seal(path, {"files": files}))
        elif "damaged" in self.reservation.marks:
            self.reservation.storage.delete([path])

    def to_json(self) -> Document:
        facts = {name: getattr(self, name) for name in MANIFEST_FIELDS}
        return {"path": self.path, **self.key._asdict(), "version": self.number, "damaged": self.damaged, **facts}

    @cached_property
    def _notes(self) -> Document:
        path = f"{self.path}/{NOTES}"
        data = self.reservation.storage.read(path) or b""
        if digest(data) != self.files.get(NOTES):
            self.reservation.check_present()
            raise DamagedFileError(path, HOW_TO_REPAIR)
        with well_formed(path):
            notes = json.loads(data)
            truncated = np.arange(self.rows)[np.array(notes["cut"], np.int64)]
            return {"skipped": dict(notes["skipped"]), "unreadable": dict(notes["unreadable"]), "cut": truncated}


def load_version(reservation: Reservation) -> Version | None:
    """None while the reservation is unpublished."""
    try:
        if (manifest := reservation.manifest()) is None:
            return None
        with well_formed(reservation.manifest_path):
            return _parse(reservation, manifest)
    except (DamagedError, InputError):
        return Version(reservation, manifest_damaged=True)


def published(reservations: Iterable[Reservation]) -> Iterator[Version]:
    """The versions among the reservations, loaded one by one as they are needed."""
    return filter(None, map(load_version, reservations))


def version_reservations(storage: Storage, folder: str = "", *, removed: bool = False) -> list[Reservation]:
    reservations = list_reservations(storage, folder, removed=removed)
    return [reservation for reservation in reservations if reservation.line.count("/") == len(Key._fields) - 1]


def list_versions(storage: Storage, folder: str = "") -> list[Version]:
    """Every version below a folder, newest first within each key."""
    return list(filter(None, storage.map_small(load_version, version_reservations(storage, folder))))


def _parse(reservation: Reservation, manifest: Document) -> Version:
    if not all(isinstance(manifest[name], kind) for name, kind in MANIFEST_FIELDS.items()):
        raise TypeError("a field has the wrong type")
    arrays = {name: Array.described(reservation, name, entry) for name, entry in manifest["arrays"].items()}
    fields = {name: manifest[name] for name in MANIFEST_FIELDS}
    version = Version(reservation, arrays=arrays, files=dict(manifest["files"]), **fields)
    expected: dict[str, tuple[str, tuple[int, ...]]] = {
        IDS: ("string", (version.rows,)),
        DIGESTS: ("uint8", (version.rows, 16)),
    }
    for view, width in version.views.items():
        expected[check_name("view", view)] = ("float32", (version.rows, width))
        if is_token_view(view):
            tokens = arrays[view].shape[0]
            expected[view] = ("float16" if arrays[view].data_type == "float16" else "float32", (tokens, width))
            expected[ids_name(view)] = ("int32", (tokens,))
            expected[offsets_name(view)] = ("int64", (version.rows + 1,))
    found = {name: (array.data_type, array.shape) for name, array in arrays.items()}
    if found != expected or version.default_view not in version.views:
        raise ValueError("the arrays don't fit the views")
    return version
