"""The publish protocol, for tables and vectors alike: reserve a number, write, create the manifest, mark it."""

import functools
import itertools
import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, ParamSpec, TypeVar

from featurestore.errors import NotFoundError, StorageError
from featurestore.store.io.documents import DamagedFileError, Document, read_document, seal
from featurestore.store.io.heartbeat import heartbeat
from featurestore.store.io.root import make_root
from featurestore.store.io.storage import Storage
from featurestore.store.keys import version_number
from featurestore.util.files import TEMPORARY

RESERVATIONS = "_fstore/claims"
MANIFEST = "manifest.json"
ATTEMPTS = 10
Mark = Literal["claim", "published", "damaged", "removed"]
_MARK = re.compile(r"([\w./-]+)/v([1-9][0-9]{0,17})\.(claim|published|damaged|removed)", re.ASCII)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class RemovedError(NotFoundError):
    """What was listed a moment ago has since been freed by another process."""


class FencedError(StorageError):
    """Another process took this writer's manifest name."""


@dataclass
class Reservation:
    """A version number that a writer has reserved. Its state is a set of marks, which are files.

    `line` is the folder that holds the versions, and `marks` the time of each mark when it was listed.
    The mark of the reservation itself is stored as `.claim`.
    """

    storage: Storage
    line: str
    number: int
    marks: dict[str, float] = field(default_factory=dict)

    @property
    def path(self) -> str:
        return f"{self.line}/v{self.number}"

    @property
    def manifest_path(self) -> str:
        return f"{self.path}/{MANIFEST}"

    @property
    def is_open(self) -> bool:
        return self.marks.keys().isdisjoint(("published", "removed"))

    def mark_path(self, mark: Mark) -> str:
        return f"{_marks_folder(self.path)}.{mark}"

    def mark(self, mark: Mark) -> None:
        self.storage.write(self.mark_path(mark), f"{mark}\n".encode())

    def mark_removed(self) -> None:
        """Mark the version as removed. This needs no free space."""
        self.storage.touch(self.mark_path("removed"), spare=self.mark_path("claim"))

    def unmark_removed(self) -> None:
        if self.storage.read(self.mark_path("claim")) is None:  # a full disk took it for the mark
            self.storage.touch(self.mark_path("claim"), spare=self.mark_path("removed"))
        self.storage.delete([self.mark_path("removed")])

    def as_published(self) -> "Reservation":
        """For a version that is known to exist, even if its writer stopped before the mark."""
        return replace(self, marks={"published": 0.0, **self.marks})

    def manifest(self) -> Document | None:
        """None if the version doesn't exist yet. One that is marked and has no manifest is damaged."""
        manifest = read_document(self.storage, self.manifest_path)
        if manifest is None and "published" in self.marks:
            self.check_present()
            raise DamagedFileError(self.manifest_path)
        return manifest

    def check_present(self) -> None:
        if self.storage.read(self.mark_path("removed")) is not None:
            raise RemovedError(
                f"{self.path} was removed by `fstore rm` or `fstore gc`. `fstore ls` shows what is left."
            )

    def fence(self) -> bool:
        """Make sure that this reservation's writer never publishes. False if it already has."""
        if not self.storage.create(self.manifest_path, b""):
            # Its writer may be paused between taking the name and moving the manifest into it.
            self.storage.delete(entry.path for entry in self.storage.walk(self.path) if entry.path.endswith(TEMPORARY))
        return not self.storage.read(self.manifest_path)


def list_reservations(storage: Storage, folder: str = "", *, removed: bool = False) -> list[Reservation]:
    """The reservations below a folder, newest first within each line. The root has those of all vectors."""
    reservations: dict[tuple[str, int], Reservation] = {}
    for entry in storage.walk(_marks_folder(folder)):
        if match := _MARK.fullmatch(entry.path):
            line = match[1].removeprefix(f"{RESERVATIONS}/")
            number = int(match[2])
            reservation = reservations.setdefault((line, -number), Reservation(storage, line, number))
            reservation.marks[match[3]] = entry.modified
    return [
        reservation for _, reservation in sorted(reservations.items()) if removed or "removed" not in reservation.marks
    ]


def publish(
    storage: Storage, line: str, write: Callable[[Reservation], Mapping[str, Any]], after: int | None = None
) -> Reservation:
    """Publish the next version of a line. `write` puts its files under the reservation's path and returns its manifest.

    A version that builds on an earlier one gives that number as `after`, and fails if another has come in between.
    """
    make_root(storage)
    reservation = _reserve_next(storage, line)
    try:
        with heartbeat(storage, reservation.mark_path("claim")):
            manifest = seal(reservation.manifest_path, write(reservation))
            if after is not None:
                _fence_rivals(reservation, after)
            if not storage.create(reservation.manifest_path, manifest):
                raise FencedError(
                    f"Another process overtook {reservation.path}, or took it for abandoned. Run this again."
                )
    except BaseException:
        with suppress(StorageError):  # `gc` clears up what is left
            if not storage.read(reservation.manifest_path):
                storage.erase(reservation.path)
                reservation.mark_removed()
        raise
    reservation.mark("published")
    return reservation


def again_if_removed(action: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Start over when `gc` frees something under the action's feet, since something newer has taken its place."""

    @functools.wraps(action)
    def retry(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        for _ in range(ATTEMPTS):
            with suppress(RemovedError):
                return action(*args, **kwargs)
        return action(*args, **kwargs)

    return retry


def _fence_rivals(reservation: Reservation, after: int) -> None:
    """Of two writers that started from one version, only one may publish: the other's rows would be lost."""
    rivals = [
        rival
        for rival in list_reservations(reservation.storage, reservation.line)
        if after < rival.number < reservation.number
    ]
    if not all(rival.fence() for rival in rivals):
        raise FencedError(f"Another process has just changed {reservation.line}. Run this again.")


def _reserve_next(storage: Storage, line: str) -> Reservation:
    # A folder counts even without a reservation, so that a copy which lost its reservations is never overwritten.
    taken = [version_number(name) or 0 for name in storage.folders(line)]
    taken += [reservation.number for reservation in list_reservations(storage, line, removed=True)]
    candidates = (Reservation(storage, line, number) for number in itertools.count(max(taken, default=0) + 1))
    token = secrets.token_hex().encode()
    return next(candidate for candidate in candidates if storage.create(candidate.mark_path("claim"), token))


def _marks_folder(folder: str) -> str:
    """Marks lie beside their versions, except in the Zarr tree, which holds nothing but Zarr."""
    return folder if folder.startswith("_fstore/") else f"{RESERVATIONS}/{folder}".rstrip("/")
