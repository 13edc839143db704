"""Matching imported vectors to today's rows. They belong to an id for as long as its row shows the same."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from featurestore.datasets import digests
from featurestore.datasets.dataset import Dataset
from featurestore.errors import DamagedError, NotFoundError
from featurestore.store.features.versions import Version, published, version_reservations
from featurestore.store.io.blocks import Placed, fetch, grouped
from featurestore.store.io.documents import well_formed
from featurestore.store.io.storage import Storage
from featurestore.store.tables.versions import Tables
from featurestore.util.arrays.joins import positions_of

VIEW = "vectors"
UNKNOWN_CONTENT = b"\xff" * 16  # equals no row's digest


@dataclass(frozen=True, eq=False)
class Matches:
    """For each row of a split, where its imported vector is stored."""

    versions: Sequence[Version]
    owners: np.ndarray  # the index in `versions`, or -1
    positions: np.ndarray  # within that version
    digests: np.ndarray  # what the row showed when its vector was imported
    edited: np.ndarray  # whether it shows something else now

    @property
    def found(self) -> np.ndarray:
        return self.owners >= 0

    def vectors(self, rows: np.ndarray, places: np.ndarray) -> Iterator[Placed]:
        """The vectors of some found rows, each with its place."""
        for owner, members in grouped(self.owners[rows]):
            yield from stored_vectors(self.versions[owner], self.positions[rows[members]], places[members])


def stored_vectors(version: Version, positions: np.ndarray, places: np.ndarray) -> Iterator[Placed]:
    return fetch(version.reservation.storage, version.arrays[version.default_view].pieces(positions, places))


def newest_versions(storage: Storage, dataset: str, model: str, input: str) -> dict[str, Version]:
    """A feature's newest version on each split, also on those that today's table lacks."""
    lines = groupby(version_reservations(storage, f"{dataset}/{model}/{input}"), lambda reservation: reservation.line)
    newest = [next(published(reservations), None) for _, reservations in lines]
    return {version.key.split: version for version in newest if version}


def input_columns(dataset: Dataset, input: str) -> list[str]:
    """The columns that vectors imported under this name depend on: all, unless it is an input of the dataset."""
    return list(dataset.inputs.get(input) or sorted(dataset.roles.content))


def row_digests(dataset: Dataset, input: str, split: str, columns: Sequence[str]) -> np.ndarray:
    """A digest of each row's cells in the columns. It is blank where an image of a known input is not at hand."""
    kinds = [dataset.roles.kind(column) for column in columns]
    cells = [dataset.cell_digests(column, split) for column in columns]
    contents = digests.of_contents(kinds, cells)
    for kind, column in zip(kinds, cells, strict=True):
        if kind == "image" and input in dataset.inputs:
            contents[column == b""] = b""
    return contents


def recorded_contents(version: Version) -> tuple[list[str], np.ndarray]:
    """The columns that a version's vectors depend on, if it names them, and each row's digest at the time."""
    if "columns" in version.provenance or version.signature:
        with well_formed(version.reservation.manifest_path):
            return list(map(str, version.provenance.get("columns", []))), version.digests()
    # This version of an unknown input has blank digests, so its table is asked.
    name, _, input, split = version.key
    ids = version.ids()
    try:
        table = Tables(version.reservation.storage).get(name, version.dataset_version)
        columns = input_columns(table, input)
        return columns, row_digests(table, input, split, columns)[positions_of(ids, table.rows(split).ids)]
    except (DamagedError, NotFoundError):
        return [], np.full(version.rows, UNKNOWN_CONTENT, "S16")


def match_rows(dataset: Dataset, split: str, versions: Sequence[Version]) -> Matches:
    """Find a split's rows in its own version, and those that have changed split in the others."""
    ids = dataset.rows(split).ids
    matches = Matches(
        versions,
        owners=np.full(len(ids), -1),
        positions=np.zeros(len(ids), np.int64),
        digests=np.zeros(len(ids), "S16"),
        edited=np.zeros(len(ids), bool),
    )
    for owner in np.argsort([version.key.split != split for version in versions], kind="stable"):
        if not matches.found.all():
            _match_version(matches, dataset, split, owner)
    return matches


def _match_version(matches: Matches, dataset: Dataset, split: str, owner: int) -> None:
    version = matches.versions[owner]
    _, _, input, stored_split = version.key
    ids = dataset.rows(split).ids
    rows = np.flatnonzero(~matches.found)
    if stored_split != split and stored_split in dataset.splits:  # ids are unique only within a split
        rows = rows[positions_of(ids[rows], dataset.rows(stored_split).ids) < 0]
    positions = positions_of(ids[rows], version.ids())
    rows = rows[positions >= 0]
    positions = positions[positions >= 0]
    if not len(rows):
        return
    columns, recorded = recorded_contents(version)
    if not columns or not set(columns) <= set(dataset.roles.content):
        columns = input_columns(dataset, input)
    then = recorded[positions]
    now = row_digests(dataset, input, split, columns)[rows]
    known = (then != b"") & (now != b"")
    taken = np.ones(len(rows), bool) if stored_split == split else known & (then == now)
    matches.owners[rows[taken]] = owner
    matches.positions[rows[taken]] = positions[taken]
    matches.digests[rows[taken]] = then[taken]
    matches.edited[rows[taken]] = (known & (then != now))[taken]


def is_up_to_date(version: Version, dataset: Dataset) -> bool:
    """Whether no row of the split is new to the version, and none shows something else."""
    if version.dataset_version == dataset.version:
        return not version.provenance.get("edited")
    split = version.key.split
    try:
        matches = match_rows(dataset, split, [version])
        missing = dataset.rows(split).ids[~matches.found]
        return not matches.edited.any() and version.skipped().keys() >= set(missing.tolist())
    except DamagedError:
        return True  # so that the read fails on the damage, and names it


def count_retained(version: Version, dataset: Dataset) -> int:
    """How many of an import's vectors belong to rows that its split no longer has. They wait for those rows' return."""
    split = version.key.split
    if not version.imported or version.damaged or split not in dataset.splits:
        return 0
    if version.dataset_version == dataset.version:
        return version.rows + version.n_skipped - dataset.size(split)
    try:
        return int((positions_of(version.ids(), dataset.rows(split).ids) < 0).sum())
    except DamagedError:
        return 0  # a read names the damage


def removed_after(version: Version) -> int | None:
    """The number of a later version of its split that was published and then removed, if there is one."""
    reservations = version_reservations(version.reservation.storage, version.key.path, removed=True)
    gone = (each.number for each in reservations if {"published", "removed"} <= each.marks.keys())
    return next((number for number in gone if number > version.number), None)


def stopped_import(versions: Sequence[Version]) -> set[str]:
    """The splits of an import that was stopped between two of them, which leaves new vectors beside old ones."""
    splits: set[str] = set()
    for version in versions:
        made = version.provenance if version.imported else {}
        with well_formed(version.reservation.manifest_path):
            if any(each.key.split in made.get("splits", ()) and each.created < made["started"] for each in versions):
                splits.update(made["splits"])
    return splits


def unchanged_since(version: Version) -> int:
    """The number of the oldest version of this split whose vectors this one only adds to."""
    with well_formed(version.reservation.manifest_path):
        return int(version.provenance.get("unchanged_since") or version.number)


def last_replaced(version: Version) -> str:
    """When an import last replaced a vector of this split, or "" if none has."""
    return str(version.provenance.get("replaced", version.created if version.number > 1 else ""))
