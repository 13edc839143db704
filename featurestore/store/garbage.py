"""What `gc` frees: old versions that nothing names, and what stopped writers left behind."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby

from featurestore.errors import InputError
from featurestore.store.backend import TEMPORARY, Backend, Entry
from featurestore.store.claims import Claim, list_claims
from featurestore.store.cleanup import Cleanup, Item, Pins, version_items
from featurestore.store.current import list_features
from featurestore.store.heartbeat import expired
from featurestore.store.parts import ALIVE, INDEX, PARTS
from featurestore.store.pool import Pool
from featurestore.store.runs import DRAFTS, RECORD, RUNS
from featurestore.store.tables import TABLES, Tables, table_path
from featurestore.store.versions import Version, list_versions, version_claims


def plan_gc(backend: Backend, tables: Tables, dataset: str | None, keep_last: int | None, parts: bool) -> Cleanup:
    if keep_last is not None and keep_last < 1:
        raise InputError("--keep-last takes 1 or more. To delete a whole feature, use `fstore rm`.")
    pins, files = Pins.read(backend), backend.walk("_fstore")
    claims = version_claims(backend, removed=True) + list_claims(backend, TABLES, removed=True)
    busy = {_folder(entry) for entry in files if entry.path.endswith(ALIVE) and not expired(entry.modified)}
    writing = busy or any(claim.is_open and not _is_idle(claim) for claim in claims)

    items, kept = _unfinished(backend, claims) + list(_strays(files)), []
    for name in [dataset] if dataset else tables.names():
        versions = list_versions(backend, name)
        current = {v.path for feature in list_features(backend, tables.get(name)) for v in feature.splits.values()}
        old = []
        for version in _superseded(versions, keep_last or 1):
            if version.path in current:
                continue
            if reason := _why_kept(version, pins, busy, runs_count=keep_last is None):
                kept.append(f"{version.path}: {reason}")
            else:
                old.append(version)
        items += version_items(backend, [version.claim.as_published() for version in old], "old version")
        if not writing:  # a writer may be embedding an older table
            needed = {table_path(name, version.dataset_version) for version in set(versions).difference(old)}
            needed.update(pins.tags, pins.runs)
            unused = [
                claim.as_published() for claim in tables.claims(name)[keep_last or 1 :] if claim.path not in needed
            ]
            items += version_items(backend, unused, "old table")

    for item, in_use in _unpublished(backend, files, busy, items):
        if parts and not in_use:
            items.append(item)
        else:
            kept.append(f"{item.path}: {item.kind}, " + ("in use" if in_use else "to resume from (--parts frees them)"))
    return Cleanup(items, kept)


def _superseded(versions: list[Version], keep: int) -> Iterator[Version]:
    """Those older than each key's last `keep` sound versions."""
    for _, line in groupby(versions, lambda version: version.claim.line):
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


def _is_idle(claim: Claim) -> bool:
    return expired(max(claim.marks.values()))


def _unfinished(backend: Backend, claims: list[Claim]) -> list[Item]:
    idle = [claim for claim in claims if _is_idle(claim)]
    abandoned = [claim for claim in idle if claim.is_open and not backend.read(claim.manifest_path)]
    remains = version_items(backend, [claim for claim in idle if "removed" in claim.marks], "remains of a version")
    return version_items(backend, abandoned, "unfinished version") + [item for item in remains if item.bytes]


def _strays(files: list[Entry]) -> Iterator[Item]:
    """Old files that are no part of anything whole."""
    paths = {entry.path for entry in files}
    for entry in files:
        folder, _, name = entry.path.rpartition("/")
        lone_part = folder.startswith(f"{PARTS}/") and f"{folder}/{name.partition('.')[0]}{INDEX}" not in paths
        lone_run = folder.startswith(f"{RUNS}/") and "/".join([*folder.split("/")[:3], RECORD]) not in paths
        if (name.endswith(TEMPORARY) or lone_part or lone_run) and expired(entry.modified):
            yield Item(entry.path, "stray file", [entry])


def _unpublished(
    backend: Backend, files: list[Entry], busy: set[str], items: list[Item]
) -> Iterator[tuple[Item, bool]]:
    """The parts and drafts that hold unpublished work, and whether they are in use. Spent parts go to `items`."""
    taken = {file.path for item in items for file in item.files}
    for folder, entries in _by_folder((entry for entry in files if entry.path not in taken), PARTS).items():
        spent = {path for part in Pool(backend, folder.rpartition("/")[2]).spent_parts() for path in part.paths}
        if spent:
            items.append(Item(folder, "published parts", [entry for entry in entries if entry.path in spent]))
        if rest := [entry for entry in entries if entry.path not in spent and not entry.path.endswith(ALIVE)]:
            yield Item(folder, "unpublished parts", rest), folder in busy
    for folder, entries in _by_folder(files, DRAFTS).items():
        yield Item(folder, "parts of an unfinished run", entries), not expired(max(e.modified for e in entries))


def _by_folder(files: Iterable[Entry], parent: str) -> dict[str, list[Entry]]:
    folders = defaultdict(list)
    for entry in files:
        if entry.path.startswith(f"{parent}/") and entry.path.count("/") > 2:
            folders[_folder(entry)].append(entry)
    return folders


def _folder(entry: Entry) -> str:
    return "/".join(entry.path.split("/")[:3])
