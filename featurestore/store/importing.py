"""Importing vectors that were made elsewhere. They belong to their ids, and are never reused by content."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from featurestore.datasets.dataset import Dataset
from featurestore.datasets.names import split_name
from featurestore.errors import InputError, suggest
from featurestore.store.backend import Backend
from featurestore.store.blocks import Placed
from featurestore.store.current import row_digests
from featurestore.store.documents import Document, now
from featurestore.store.joins import examples, locate
from featurestore.store.keys import FeatureName, Key
from featurestore.store.vector_files import VectorFile, open_vectors, read_ids
from featurestore.store.versions import Version, list_versions
from featurestore.store.writing import NewRows, write_version

log = logging.getLogger(__name__)

VIEW = "vectors"


def import_vectors(
    backend: Backend,
    dataset: Dataset,
    name: FeatureName,
    vectors: Any,
    *,
    splits: Sequence[str],
    ids: Any,
    table_order: bool,
    skip_unknown: bool,
) -> list[Version]:
    _check_name(backend, dataset, name)
    splits = list(dict.fromkeys(map(split_name, splits))) or dataset.splits
    file = open_vectors(vectors)
    path = file.path
    if (ids is not None) + table_order + (file.ids is not None) != 1:
        if file.ids is not None:
            raise InputError(f"{path} has its own ids. Leave out --ids and --table-order.")
        raise InputError(f"{path} has no ids. Give either --ids FILE, or --table-order if it follows the table's rows.")
    if ids is not None:
        file.ids = read_ids(ids)
    sources = _by_order(file, dataset, splits) if table_order else _by_id(file, dataset, splits, skip_unknown)
    _check_finite(file, sources)
    if name.input not in dataset.inputs:
        hint = suggest(name.input, dataset.inputs)
        log.warning("%r is no input of %s, so edited rows will go unnoticed. %s", name.input, dataset.name, hint)
    covered = [split for split, rows in sources.items() if (rows >= 0).any()]
    provenance = {"file": path.name, "splits": covered, "started": now()}
    keys = [Key(dataset.name, name.model, name.input, split) for split in covered]
    return [_write(backend, dataset, key, file, sources[key.split], provenance) for key in keys]


def _check_name(backend: Backend, dataset: Dataset, name: FeatureName) -> None:
    if name.view or name.ref:
        raise InputError(f"Import under a plain MODEL:INPUT, such as {name.model}:{name.input}.")
    if any(version.fingerprint for version in list_versions(backend, f"{dataset.name}/{name.model}/{name.input}")):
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
    ids = np.strings.strip(file.ids)
    sources = {split: _match_split(file, ids, dataset, split) for split in splits}
    uses = np.bincount(np.concatenate([rows[rows >= 0] for rows in sources.values()]), minlength=file.rows)
    if len(twice := ids[uses > 1]):
        raise InputError(
            f"Several splits have the id {examples(twice)}. Import each with --split, or add `splits` to the file."
        )
    unknown = ids[uses == 0]
    for split in set(dataset.splits).difference(splits):
        unknown = unknown[locate(unknown, dataset.rows(split).ids) < 0]
    if not uses.any():
        raise InputError(
            f"No id of {file.path}, such as {examples(ids)}, is in {', '.join(splits)} of {dataset.name}, "
            f"whose ids look like {examples(dataset.rows(splits[0]).ids[:3])}. Check --dataset and --split."
        )
    if len(unknown):
        problem = f"{dataset.name} has no row for {examples(unknown)} in {file.path}."
        if not skip_unknown:
            raise InputError(f"{problem} Correct the ids, or leave those vectors out with --skip-unknown.")
        log.warning("%s", problem)
    return sources


def _match_split(file: VectorFile, ids: np.ndarray, dataset: Dataset, split: str) -> np.ndarray:
    offered = np.arange(file.rows)
    if file.splits is not None:
        spellings = [typed for typed in np.unique(file.splits).tolist() if split_name(typed) == split]
        offered = np.flatnonzero(np.isin(file.splits, spellings))
    rows = locate(ids[offered], dataset.rows(split).ids)
    offered, rows = offered[rows >= 0], rows[rows >= 0]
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
            raise InputError(f"{which} in {file.path} holds NaN or infinity. Correct it or leave it out.")


def _write(
    backend: Backend, dataset: Dataset, key: Key, file: VectorFile, sources: np.ndarray, provenance: Document
) -> Version:
    ids, held = dataset.rows(key.split).ids, sources >= 0
    places = np.full(file.rows, -1)
    places[sources[held]] = np.arange(held.sum())

    def placed() -> Iterator[Placed]:
        for span, vectors in file.blocks():
            wanted = places[span] >= 0
            yield places[span][wanted], vectors if wanted.all() else vectors[wanted]

    if not held.all():
        log.warning("In %s, %s has no vector for %s.", key.split, file.path, examples(ids[~held]))
    skipped = dict.fromkeys(ids[~held].tolist(), "not in the imported file")
    digests = row_digests(dataset, key.input, key.split)[held]
    return write_version(
        backend,
        key,
        NewRows(ids[held], digests, {VIEW: (file.width, placed())}, skipped),
        fingerprint=None,
        recipe={"precision": "imported"},
        settings={},
        provenance=provenance,
        default_view=VIEW,
        signature=dataset.signature(key.input, key.split) if key.input in dataset.inputs else "",
        dataset_version=dataset.version,
    )
