"""Importing vectors that were made elsewhere. They belong to their ids, and are never reused by content."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from featurestore.datasets.dataset import Dataset
from featurestore.errors import DamagedError, InputError, StaleError, suggest, warn
from featurestore.store.features.imported import VIEW, input_columns, newest_versions, stopped_import
from featurestore.store.features.versions import Version, list_versions
from featurestore.store.features.writing import NewRows, write_version
from featurestore.store.io.documents import Document, now
from featurestore.store.io.storage import Storage
from featurestore.store.keys import FeatureName, Key
from featurestore.store.transfer.merging import Merge, cannot_keep
from featurestore.store.transfer.vector_files import VectorFile, open_vectors, read_ids
from featurestore.util.arrays.joins import examples, positions_of
from featurestore.util.arrays.strings import as_objects
from featurestore.util.names import split_name


def import_vectors(
    storage: Storage,
    dataset: Dataset,
    name: FeatureName,
    vectors: Any,
    *,
    splits: Sequence[str],
    ids: Any,
    table_order: bool,
    skip_unknown: bool,
    replace: bool,
) -> list[Version]:
    """Publish the file's vectors on each split that it concerns, beside the stored ones unless `replace` is set."""
    _check_name(storage, dataset, name)
    all_splits = not splits
    splits = list(dict.fromkeys(map(split_name, splits))) or dataset.splits
    file = open_vectors(vectors)
    path = file.path
    if (ids is not None) + table_order + (file.ids is not None) != 1:
        if file.ids is not None:
            raise InputError(f"{path} has its own ids. Omit --ids and --table-order.")
        raise InputError(f"{path} has no ids. Give either --ids FILE, or --table-order if it follows the table's rows.")
    if ids is not None:
        file.ids = read_ids(ids)
    sources = _by_order(file, dataset, splits) if table_order else _by_id(file, dataset, splits, skip_unknown)
    _check_finite(file, sources)
    if name.input not in dataset.inputs:
        hint = suggest(name.input, dataset.inputs)
        warn(f"{name.input!r} is no input of {dataset.name}, so an edit in any column makes {name} stale. {hint}")
    newest = newest_versions(storage, dataset.name, name.model, name.input)
    merges = _merges(dataset, name, file, sources, newest, replace)
    rows = {split: merge.rows() for split, merge in merges.items() if merge.is_needed}
    if all_splits and _supersede_all(list(merges.values())):
        # Otherwise their old vectors would come back with their rows.
        for split, version in newest.items():
            if split not in dataset.splits and version.rows:
                warn(f"{path} replaces the earlier import, so the rows of the former split {split} lose theirs.")
                rows[split] = NewRows(np.empty(0, object), np.empty(0, "S16"), {VIEW: (file.width, [])}, {})

    started = now()
    shared = {
        "file": path.name,
        "splits": list(rows),
        "started": started,
        "columns": input_columns(dataset, name.input),
    }
    versions = []
    for split in rows:
        provenance = shared
        if split in merges:
            merges[split].report()
            provenance = shared | merges[split].provenance(started)
        key = Key(dataset.name, name.model, name.input, split)
        versions.append(_write(storage, dataset, key, rows[split], provenance, newest.get(split)))
    return versions


def _merges(
    dataset: Dataset,
    name: FeatureName,
    file: VectorFile,
    sources: Mapping[str, np.ndarray],
    newest: Mapping[str, Version],
    replace: bool,
) -> dict[str, Merge]:
    """What each split will hold. Nothing is written until all of them are known to be possible."""
    earlier = [version for version in newest.values() if _can_be_matched(version)]
    merges = {}
    for split, rows in sources.items():
        if split in newest and newest[split] not in earlier and not replace and len(np.unique(rows >= 0)) > 1:
            raise cannot_keep(str(name))
        key = Key(dataset.name, name.model, name.input, split)
        merges[split] = Merge(dataset, key, file, rows, earlier, replace)
    for merge in merges.values():
        merge.give_up_moved_rows(list(merges.values()))
        if merge.is_needed:
            merge.check()
    written = {split for split, merge in merges.items() if merge.is_needed}
    stopped = stopped_import(earlier).intersection(dataset.splits)
    if stopped - written and any(merges[split].kept.any() for split in stopped & written):
        raise StaleError(f"An import of {name} has replaced only some of its splits. Run that one again first.")
    return merges


def _can_be_matched(version: Version) -> bool:
    """Whether the version's manifest, ids and digests are intact."""
    with suppress(DamagedError):
        version.checked().ids()
        version.digests()
        return True
    return False


def _supersede_all(merges: Sequence[Merge]) -> bool:
    """Whether the file takes the place of the earlier import on every split that had vectors."""
    stored = [merge for merge in merges if merge.supersedes or merge.matches.found.any()]
    return bool(stored) and all(merge.supersedes for merge in stored)


def _check_name(storage: Storage, dataset: Dataset, name: FeatureName) -> None:
    if name.view or name.ref:
        raise InputError(f"Import under a plain MODEL:INPUT, such as {name.model}:{name.input}.")
    if any(version.fingerprint for version in list_versions(storage, f"{dataset.name}/{name.model}/{name.input}")):
        raise InputError(f"{name} was made by `fstore materialize`. Import under another model name.")


def _by_order(file: VectorFile, dataset: Dataset, splits: Sequence[str]) -> dict[str, np.ndarray]:
    """For each row of each split, its row in the file."""
    numbers = {split: dataset.table_positions(split) for split in splits}
    chosen = np.sort(np.concatenate(list(numbers.values())))
    if file.rows == sum(map(dataset.size, dataset.splits)):
        return numbers
    if file.rows != len(chosen):
        raise InputError(
            f"{file.path} has {file.rows:,} rows, but {dataset.name} has {len(chosen):,} in {', '.join(splits)}. "
            "Name the rows with --ids FILE, or their split with --split."
        )
    return {split: np.searchsorted(chosen, rows) for split, rows in numbers.items()}


def _by_id(file: VectorFile, dataset: Dataset, splits: Sequence[str], skip_unknown: bool) -> dict[str, np.ndarray]:
    """For each row of each split, its row in the file or -1."""
    assert file.ids is not None
    if any(len(names) != file.rows for names in (file.ids, file.splits) if names is not None):
        raise InputError(f"{file.path} has {file.rows:,} vectors for {len(file.ids):,} ids. Give one id per vector.")
    ids = as_objects(map(str.strip, file.ids))
    sources = {split: _match_split(file, ids, dataset, split) for split in splits}
    uses = np.bincount(np.concatenate([rows[rows >= 0] for rows in sources.values()]), minlength=file.rows)
    if len(twice := ids[uses > 1]):
        raise InputError(
            f"Several splits have the id {examples(twice)}. Import each with --split, or add `splits` to the file."
        )
    unknown = ids[uses == 0]
    for split in set(dataset.splits).difference(splits):
        unknown = unknown[positions_of(unknown, dataset.rows(split).ids) < 0]
    if not uses.any():
        raise InputError(
            f"No id of {file.path}, such as {examples(ids)}, is in {', '.join(splits)} of {dataset.name}, "
            f"whose ids look like {examples(dataset.rows(splits[0]).ids[:3])}. Check --dataset and --split."
        )
    if len(unknown):
        problem = f"{dataset.name} has no row for {examples(unknown)} in {file.path}."
        if not skip_unknown:
            raise InputError(f"{problem} Correct the ids, or skip those vectors with --skip-unknown.")
        warn(problem)
    return sources


def _match_split(file: VectorFile, ids: np.ndarray, dataset: Dataset, split: str) -> np.ndarray:
    offered = np.arange(file.rows)
    if file.splits is not None:
        spellings = {typed for typed in set(file.splits) if split_name(typed) == split}
        offered = np.flatnonzero([typed in spellings for typed in file.splits])
    rows = positions_of(ids[offered], dataset.rows(split).ids)
    offered = offered[rows >= 0]
    rows = rows[rows >= 0]
    if len(repeated := np.flatnonzero(np.bincount(rows) > 1)):
        raise InputError(
            f"{file.path} has several vectors for {examples(dataset.rows(split).ids[repeated])}. "
            "Keep one for each id, or tell them apart with `splits` in the file."
        )
    sources = np.full(dataset.size(split), -1)
    sources[rows] = offered
    return sources


def _check_finite(file: VectorFile, sources: dict[str, np.ndarray]) -> None:
    """A pass of its own, so that a fault late in the file leaves no split half imported."""
    used = np.zeros(file.rows, bool)
    for rows in sources.values():
        used[rows[rows >= 0]] = True
    for span, vectors in file.blocks():
        if len(bad := np.flatnonzero(used[span] & ~np.isfinite(vectors).all(1))):
            row = span.start + bad[0]
            which = f"Row {row + 1:,}" if file.ids is None else f"The vector of {examples(file.ids[row : row + 1])}"
            raise InputError(f"{which} in {file.path} holds NaN or infinity. Correct it or remove it.")


def _write(
    storage: Storage, dataset: Dataset, key: Key, rows: NewRows, provenance: Document, earlier: Version | None
) -> Version:
    has_signature = key.input in dataset.inputs and key.split in dataset.splits
    return write_version(
        storage,
        key,
        rows,
        after=earlier.number if earlier else 0,
        fingerprint=None,
        recipe={"precision": "imported"},
        settings={},
        provenance=provenance,
        default_view=VIEW,
        signature=dataset.signature(key.input, key.split) if has_signature else "",
        dataset_version=dataset.version,
    )
