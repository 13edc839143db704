"""What changed from each version to the next, and why."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import groupby, pairwise
from typing import Any

from featurestore.errors import DamagedError
from featurestore.store.catalog.pins import pinned_paths
from featurestore.store.catalog.tags import list_tags
from featurestore.store.features.versions import Version, list_versions
from featurestore.store.io.documents import Document
from featurestore.store.io.publishing import Reservation, list_reservations
from featurestore.store.io.storage import Storage
from featurestore.store.tables.files import name_of
from featurestore.store.tables.versions import Tables
from featurestore.util.arrays.joins import positions_of

LONGEST_VALUE = 40


@dataclass
class Event:
    """One version of a dataset or a feature, compared with the last one before it that the store has.

    Attributes:
        name: The dataset's name, or MODEL:INPUT.
        split: The feature's split, or None for a dataset.
        version: Its number.
        path: Where it is in the store.
        created: When it was published, in ISO 8601 and UTC.
        rows: How many rows it has.
        added: How many of them are new.
        changed: How many were edited.
        removed: How many rows it no longer has.
        recipe: Each field of the recipe that changed, before and after.
        notes: What else changed.
        tags: The tags that pin it.
        why: All the changes, in one line.
    """

    name: str
    split: str | None
    version: int
    path: str
    created: str = ""
    rows: int = 0
    added: int = 0
    changed: int = 0
    removed: int = 0
    recipe: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)

    @property
    def why(self) -> str:
        counts = {"added": self.added, "edited": self.changed, "removed": self.removed}
        rows = [f"{count:,} {'rows' if count > 1 else 'row'} {verb}" for verb, count in counts.items() if count]
        recipe = [f"{name}: {_short(old)} -> {_short(new)}" for name, (old, new) in self.recipe.items()]
        return "; ".join([*rows, *recipe, *self.notes])

    def to_json(self) -> Document:
        return {**asdict(self), "why": self.why}


def history(storage: Storage, tables: Tables, dataset: str, folder: str | None, split: str | None) -> list[Event]:
    """A dataset's events, oldest first. With a folder, only those of the feature in it."""
    events = [] if folder or split else list(_table_events(tables, tables.reservations(dataset)[::-1]))
    versions = [version for version in list_versions(storage, folder or dataset) if split in (None, version.key.split)]
    for _, line in groupby(versions[::-1], lambda version: version.reservation.line):
        events += _version_events(list(line))
    tags = {tag.name: set(pinned_paths(asdict(tag))) for tag in list_tags(storage, dataset)}
    for event in events:
        event.tags = [name for name, paths in tags.items() if event.path in paths]
    return sorted(events, key=lambda event: event.created or "unknown")


def _table_events(tables: Tables, reservations: list[Reservation]) -> Iterator[Event]:
    from featurestore.datasets import compare, other_changes

    old = None
    numbers = _ever_published(reservations[0]) if reservations else []
    for reservation in reservations:
        event = Event(name_of(reservation), None, reservation.number, reservation.path)
        try:
            new = tables.load(reservation)
            event.created = (reservation.manifest() or {})["created"]
            event.rows = sum(map(new.size, new.splits))
            gap = _gap(numbers, reservation.number, old.version if old else 0)
            if old or not gap:
                event.added, event.changed, event.removed = asdict(compare(old, new)).values()
            if old:
                event.notes = other_changes(old, new)
            event.notes += gap
            if not event.why:
                event.notes.append("same rows, in another order or with other image paths")
            old = new
        except DamagedError:
            event.notes.append("damaged")
        yield event


def _version_events(line: list[Version]) -> list[Event]:
    numbers = _ever_published(line[0].reservation)
    return [_version_event(old, new, numbers) for old, new in pairwise([None, *line]) if new]


def _version_event(old: Version | None, new: Version, numbers: list[int]) -> Event:
    event = Event(new.key.feature, new.key.split, new.number, new.path, new.created, new.rows)
    gap = _gap(numbers, new.number, old.number if old else 0)
    if old is None:
        event.added = 0 if gap else new.rows
    elif not (old.manifest_damaged or new.manifest_damaged):
        before = _flat(old.recipe)
        after = _flat(new.recipe)
        fields = [name for name in before | after if before.get(name) != after.get(name)]
        event.recipe = {name: (before.get(name), after.get(name)) for name in fields}
        event.notes = [f"view {view} added" for view in new.views if view not in old.views]
        with suppress(DamagedError):
            _count_rows(event, old, new)
    event.notes += gap
    if old and old.damaged:
        event.notes.append(f"repairs v{old.number}")
    if new.imported:
        event.notes.append(f"imported from {new.provenance.get('file')}")
    if new.damaged:
        event.notes.append("damaged")
    if not event.why:
        event.notes.append("made again from the same rows and recipe")
    return event


def _ever_published(member: Reservation) -> list[int]:
    """The numbers of a version's whole line, with those that were removed."""
    line = list_reservations(member.storage, member.line, removed=True)
    return [each.number for each in line if "published" in each.marks]


def _gap(numbers: list[int], number: int, compared: int) -> list[str]:
    """A note, if a version's predecessor is not the one that it is compared with."""
    before = [each for each in numbers if compared < each < number]
    if not before:
        return []
    if compared:
        return [f"against v{compared}, as v{max(before)} was removed"]
    return [f"follows v{max(before)}, which was removed"]


def _count_rows(event: Event, old: Version, new: Version) -> None:
    positions = positions_of(new.ids(), old.ids())
    kept = positions[positions >= 0]
    event.added = new.rows - len(kept)
    event.removed = old.rows - len(kept)
    before = old.digests()[kept]
    after = new.digests()[positions >= 0]
    event.changed = int(((before != after) & (before != b"") & (after != b"")).sum())  # blank stands for unknown
    if (kept[1:] < kept[:-1]).any():
        event.notes.append("rows reordered")


def _flat(document: Document, prefix: str = "") -> Document:
    flat: Document = {}
    for name, value in document.items():
        flat |= _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= LONGEST_VALUE else f"{text[: LONGEST_VALUE - 3]}..."
