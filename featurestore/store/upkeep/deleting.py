"""Deleting safely: what `rm` and `gc` share."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING

from featurestore.errors import DamagedError, NotFoundError
from featurestore.store.catalog.pins import pinned_paths
from featurestore.store.catalog.runs import Runs
from featurestore.store.catalog.tags import TAGS, read_tag, tag_names
from featurestore.store.io.documents import Document
from featurestore.store.io.publishing import Reservation
from featurestore.store.io.storage import Entry, Storage
from featurestore.util.arrays.frames import Records

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Item:
    """Something to free. It has a reservation if it is a version, whole or not."""

    path: str
    kind: str
    files: list[Entry] = field(repr=False)
    reservation: Reservation | None = field(default=None, repr=False)

    @property
    def bytes(self) -> int:
        return sum(file.size for file in self.files)

    def to_json(self) -> Document:
        return {"path": self.path, "kind": self.kind, "bytes": self.bytes}


@dataclass(frozen=True)
class Cleanup:
    """The result of `Store.rm` or `Store.gc`.

    Attributes:
        items: What was freed, or would be. Each has a `path`, a `kind` and `bytes`.
        bytes: Their total size.
        kept: What was spared, and why.
        done: False after a dry run, or if `confirm` declined.
    """

    items: list[Item]
    kept: list[str] = field(default_factory=list)
    done: bool = False

    @property
    def bytes(self) -> int:
        return sum(item.bytes for item in self.items)

    def to_json(self) -> Document:
        return {"items": self.items, "bytes": self.bytes, "kept": self.kept, "done": self.done}

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each item, with its path, kind and bytes."""
        return Records(self.items).to_pandas()


Confirm = Callable[[Cleanup], bool]


@dataclass(frozen=True)
class Pins:
    """For each pinned table or version, the tags and the runs that need it."""

    tags: dict[str, list[str]]
    runs: dict[str, list[str]]

    @classmethod
    def read(cls, storage: Storage, without: Collection[str] = ()) -> "Pins":
        """Read all tags and runs, except those in `without`: runs by id, and tags as DATASET@NAME."""
        runs = Runs(storage)
        tags = [(d, name) for d in storage.folders(TAGS) for name in tag_names(storage, d)]
        loaders: dict[str, Callable[[str], Document]] = dict.fromkeys(runs.ids(), runs.load)
        loaders |= {f"{d}@{name}": lambda pin: asdict(read_tag(storage, *pin.split("@"))) for d, name in tags}

        def needs(pin: str) -> list[str]:
            try:
                return [] if pin in without else pinned_paths(loaders[pin](pin))
            except NotFoundError:
                return []  # removed since the listing
            except DamagedError as error:
                word = pin[max(0, pin.find("@")) :]
                raise DamagedError(
                    f"{word} is damaged, so what it needs is unknown. Restore it, or run `fstore rm {word}` first."
                ) from error

        pins = cls(defaultdict(list), defaultdict(list))
        for pin, paths in zip(loaders, storage.map_small(needs, loaders), strict=True):
            for path in paths:
                (pins.tags if "@" in pin else pins.runs)[path].append(pin)
        return cls(dict(pins.tags), dict(pins.runs))


def version_items(storage: Storage, reservations: Iterable[Reservation], kind: str) -> list[Item]:
    return list(
        storage.map_small(
            lambda reservation: Item(reservation.path, kind, storage.walk(reservation.path), reservation), reservations
        )
    )


def carry_out(
    storage: Storage, plan: Callable[[], Cleanup], *, dry_run: bool, confirm: Confirm | None, runs_count: bool = True
) -> Cleanup:
    """Plan, ask, and free. With `runs_count` false, only tags protect a feature's versions."""
    cleanup = plan()
    if dry_run or (cleanup.items and confirm and not confirm(cleanup)):
        return cleanup
    if cleanup.items and confirm:  # the store may have changed while the user was thinking
        agreed = {item.path for item in cleanup.items}
        cleanup = replace(cleanup, items=[item for item in plan().items if item.path in agreed])

    loose = [item for item in cleanup.items if not item.reservation]
    storage.delete(file.path for item in loose for file in item.files)
    reservations = [item.reservation for item in cleanup.items if item.reservation]
    freed: set[str] = set()
    # Fencing an unfinished version makes a file, for which a full disk has room only once the others are freed.
    for batch in (
        [reservation for reservation in reservations if not reservation.is_open],
        [reservation for reservation in reservations if reservation.is_open],
    ):
        withdrawn = _withdraw(storage, batch, runs_count)
        storage.each(_erase, withdrawn)
        freed.update(reservation.path for reservation in withdrawn)
    return replace(
        cleanup, items=[item for item in cleanup.items if not item.reservation or item.path in freed], done=True
    )


def _withdraw(storage: Storage, reservations: list[Reservation], runs_count: bool) -> list[Reservation]:
    """Mark the reservations as removed, except those that were published or pinned since the plan was made."""
    reservations = [reservation for reservation in reservations if not reservation.is_open or reservation.fence()]
    fresh = [reservation for reservation in reservations if "removed" not in reservation.marks]
    spared = {reservation.path for reservation in fresh}
    try:
        storage.each(Reservation.mark_removed, fresh)
        pins = Pins.read(storage) if fresh else Pins({}, {})
        spared &= {*pins.tags, *(path for path in pins.runs if runs_count or path.startswith("_fstore/"))}
    finally:
        storage.each(Reservation.unmark_removed, [reservation for reservation in fresh if reservation.path in spared])
    return [reservation for reservation in reservations if reservation.path not in spared]


def _erase(reservation: Reservation) -> None:
    # The empty manifest of a reservation that was never published stays, as the fence against its writer.
    fence = None if "published" in reservation.marks else reservation.manifest_path
    files = [entry.path for entry in reservation.storage.walk(reservation.path) if entry.size or entry.path != fence]
    reservation.storage.delete([*files, reservation.mark_path("damaged")])
