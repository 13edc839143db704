"""What `gc` frees: old versions that nothing names, and what stopped writers left behind."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby

from featurestore.errors import InputError
from featurestore.store.catalog.runs import DRAFTS, RECORD, RUNS
from featurestore.store.features.current import list_features
from featurestore.store.features.parts import ALIVE, INDEX, PARTS
from featurestore.store.features.reuse import ReusableVectors
from featurestore.store.features.versions import Version, list_versions, version_reservations
from featurestore.store.io.heartbeat import expired
from featurestore.store.io.publishing import Reservation, list_reservations
from featurestore.store.io.storage import Entry, Storage
from featurestore.store.tables.versions import TABLES, Tables, table_path
from featurestore.store.upkeep.deleting import Cleanup, Item, Pins, version_items
from featurestore.util.files import TEMPORARY


def plan_gc(storage: Storage, tables: Tables, dataset: str | None, keep_last: int | None, parts: bool) -> Cleanup:
    """List what `gc` would free and what it would keep. Nothing is deleted."""
    if keep_last is not None and keep_last < 1:
        raise InputError("--keep-last takes 1 or more. To delete a whole feature, use `fstore rm`.")
    pins = Pins.read(storage)
    files = storage.walk("_fstore")
    reservations = version_reservations(storage, removed=True) + list_reservations(storage, TABLES, removed=True)
    busy = {_folder(entry) for entry in files if entry.path.endswith(ALIVE) and not expired(entry.modified)}
    writing = busy or any(reservation.is_open and not _is_idle(reservation) for reservation in reservations)
    strays = list(_strays(files))
    keep = keep_last or 1
    items = _unfinished(storage, reservations) + strays
    kept = []

    for name in [dataset] if dataset else tables.names():
        versions = list_versions(storage, name)
        current = {v for feature in list_features(storage, tables.get(name)) for v in feature.splits.values()}
        old = [version for version in _superseded(versions, keep) if version not in current]
        reasons = {version: _why_kept(version, pins, busy, runs_count=keep_last is None) for version in old}
        kept += [f"{version.path}: {reason}" for version, reason in reasons.items() if reason]
        freed = [version for version in old if not reasons[version]]
        items += version_items(storage, [version.reservation.as_published() for version in freed], "old version")
        if not writing:  # a writer may be embedding an older table
            needed = {table_path(name, version.dataset_version) for version in set(versions).difference(freed)}
            needed.update(pins.tags, pins.runs)
            unused = [
                reservation.as_published()
                for reservation in tables.reservations(name)[keep:]
                if reservation.path not in needed
            ]
            items += version_items(storage, unused, "old table")

    taken = {item.path for item in strays}
    for item, reason in _parts(storage, [entry for entry in files if entry.path not in taken], busy, parts):
        if reason:
            kept.append(f"{item.path}: {item.kind}, {reason}")
        else:
            items.append(item)
    return Cleanup(items, kept)


def _superseded(versions: list[Version], keep: int) -> Iterator[Version]:
    """The versions older than each key's last `keep` intact versions."""
    for _, line in groupby(versions, lambda version: version.reservation.line):
        newer = 0
        for version in line:
            if newer >= keep:
                yield version
            newer += not version.damaged


def _why_kept(version: Version, pins: Pins, busy: set[str], runs_count: bool) -> str | None:
    if tags := pins.tags.get(version.path):
        return f"tagged @{tags[0].partition('@')[2]}"
    if runs_count and (runs := pins.runs.get(version.path)):
        return f"read by run {runs[-1]} (--keep-last frees it)"
    return "a running writer may reuse it" if f"{PARTS}/{version.fingerprint}" in busy else None


def _is_idle(reservation: Reservation) -> bool:
    return expired(max(reservation.marks.values()))


def _unfinished(storage: Storage, reservations: list[Reservation]) -> list[Item]:
    idle = [reservation for reservation in reservations if _is_idle(reservation)]
    abandoned = [
        reservation for reservation in idle if reservation.is_open and not storage.read(reservation.manifest_path)
    ]
    remains = version_items(
        storage, [reservation for reservation in idle if "removed" in reservation.marks], "remains of a version"
    )
    return version_items(storage, abandoned, "unfinished version") + [item for item in remains if item.bytes]


def _strays(files: list[Entry]) -> Iterator[Item]:
    """Old files that are no part of anything whole."""
    paths = {entry.path for entry in files}
    for entry in files:
        folder, _, name = entry.path.rpartition("/")
        lone_part = folder.startswith(f"{PARTS}/") and f"{folder}/{name.partition('.')[0]}{INDEX}" not in paths
        lone_run = folder.startswith(f"{RUNS}/") and "/".join([*folder.split("/")[:3], RECORD]) not in paths
        if (name.endswith(TEMPORARY) or lone_part or lone_run) and expired(entry.modified):
            yield Item(entry.path, "stray file", [entry])


def _parts(storage: Storage, files: list[Entry], busy: set[str], free: bool) -> Iterator[tuple[Item, str | None]]:
    """Parts and drafts, each with the reason to keep it, if there is one."""
    when_idle = None if free else "to resume from (--parts frees them)"
    for folder, entries in _by_folder(files, PARTS).items():
        spent = {
            path for part in ReusableVectors(storage, folder.rpartition("/")[2]).spent_parts() for path in part.paths
        }
        if spent:
            yield Item(folder, "published parts", [entry for entry in entries if entry.path in spent]), None
        if rest := [entry for entry in entries if entry.path not in spent and not entry.path.endswith(ALIVE)]:
            yield Item(folder, "unpublished parts", rest), "in use" if folder in busy else when_idle
    for folder, entries in _by_folder(files, DRAFTS).items():
        idle = expired(max(entry.modified for entry in entries))
        yield Item(folder, "parts of an unfinished run", entries), when_idle if idle else "in use"


def _by_folder(files: Iterable[Entry], parent: str) -> dict[str, list[Entry]]:
    folders = defaultdict(list)
    for entry in files:
        if entry.path.startswith(f"{parent}/") and entry.path.count("/") > 2:
            folders[_folder(entry)].append(entry)
    return folders


def _folder(entry: Entry) -> str:
    return "/".join(entry.path.split("/")[:3])
