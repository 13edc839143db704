"""The next version of an imported split: the file's vectors, and the stored ones of the rows that it doesn't name."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from featurestore.datasets.dataset import Dataset
from featurestore.errors import DamagedError, InputError, warn
from featurestore.store.features import imported
from featurestore.store.features.versions import Version
from featurestore.store.features.writing import NewRows
from featurestore.store.io.blocks import Placed
from featurestore.store.io.documents import Document
from featurestore.store.keys import Key
from featurestore.store.transfer.vector_files import VectorFile, vector_hashes
from featurestore.util.arrays.joins import examples, positions_of


class Merge:
    """Combines a file's vectors with the stored ones of a split.

    `sources` has, for each row of the split, its row in the file or -1. `earlier` is the feature as it stands.
    """

    def __init__(
        self,
        dataset: Dataset,
        key: Key,
        file: VectorFile,
        sources: np.ndarray,
        earlier: Sequence[Version],
        replace: bool,
    ) -> None:
        self._dataset = dataset
        self._key = key
        self._file = file
        self._sources = sources
        self._replace = replace
        self._ids = dataset.rows(key.split).ids
        self._own = next((version for version in earlier if version.key.split == key.split), None)
        self.named = sources >= 0
        self.matches = imported.match_rows(dataset, key.split, earlier)
        self.kept = np.zeros_like(self.named) if replace else self.matches.found & ~self.named
        compared = self.named & self.matches.found & ~self.matches.edited
        same = self._same_vectors(np.flatnonzero(compared))
        self._changed = int((compared & ~same).sum())
        self._continued = bool((same | self.kept).any())
        self._outside = self._outside_positions()

    @cached_property
    def supersedes(self) -> bool:
        """Whether the file takes the place of what the split had, rather than add to it."""
        resized = self._own is not None and self._own.views != {imported.VIEW: self._file.width} and self.named.any()
        return self._replace or (bool(self._changed or resized) and not self._continued)

    @property
    def is_needed(self) -> bool:
        """Whether the split gets a new version."""
        return bool(self.named.any() or self._moved_rows or (self._replace and self._own))

    def give_up_moved_rows(self, merges: Sequence["Merge"]) -> None:
        """Drop the rows that other splits now hold, so that the feature has one vector for each."""
        for other in merges:
            for owner, version in enumerate(other.matches.versions):
                if version == self._own:
                    self._outside = np.setdiff1d(self._outside, other.matches.positions[other.matches.owners == owner])

    def check(self) -> None:
        """Refuse to put vectors of two widths side by side."""
        holders = [self.matches.versions[owner] for owner in np.unique(self.matches.owners[self.kept])]
        for version in holders:
            if (width := version.views[version.default_view]) != self._file.width:
                raise InputError(
                    f"{self._file.path} has vectors of {self._file.width:,} numbers, and the other rows of "
                    f"{self._key.feature} have {width:,}. Import under another name, or drop those with --replace."
                )

    def report(self) -> None:
        """Warn of the rows that get no vector or keep a doubtful one."""
        where = f"In {self._key.split}, {self._file.path}"
        if len(missing := self._ids[~self.named & ~self.kept]):
            warn(f"{where} has no vector for {examples(missing)}.")
        if len(edited := self._ids[self.kept & self.matches.edited]):
            warn(f"{where} has no vector for the edited {examples(edited)}, so {self._key.feature} stays stale.")
        if self._changed and self.kept.any():
            warn(
                f"{where} replaces {self._changed:,} vectors, and {self.kept.sum():,} earlier ones stay. "
                "If the two come from different models, import it again with --replace."
            )
        if self.supersedes and len(self._outside):
            warn(f"{where} replaces the earlier import, so {len(self._outside):,} rows outside the table lose theirs.")

    def rows(self) -> NewRows:
        """The split's rows in table order, and then the stored ones that the table lacks for now."""
        held = self.named | self.kept
        ids = self._ids[held]
        digests = self._digests()[held]
        outside = self._kept_outside
        if self._own and len(outside):
            ids = np.concatenate([ids, self._own.ids()[outside]])
            digests = np.concatenate([digests, imported.recorded_contents(self._own)[1][outside]])
        skipped = dict.fromkeys(self._ids[~held].tolist(), "not in the imported file")
        return NewRows(ids, digests, {imported.VIEW: (self._file.width, self._vectors(held))}, skipped)

    def provenance(self, started: str) -> Document:
        """How the version stands to the earlier ones."""
        own = self._own
        extends = not self._changed and (self._continued or len(self._kept_outside) > 0)
        replaced = imported.last_replaced(own) if own else ""
        if self._changed or (own and self.supersedes and not extends):
            replaced = started
        return {
            "edited": int((self.kept & self.matches.edited).sum()),
            "unchanged_since": imported.unchanged_since(own) if own and extends else None,
            "replaced": replaced,
        }

    @property
    def _kept_outside(self) -> np.ndarray:
        return self._outside[:0] if self.supersedes else self._outside

    @property
    def _moved_rows(self) -> bool:
        """Whether rows came from another split, or left for one."""
        owners = np.unique(self.matches.owners[self.matches.found])
        if any(self.matches.versions[owner] != self._own for owner in owners):
            return True
        return self._own is not None and self._own.rows != self.matches.found.sum() + len(self._outside)

    def _outside_positions(self) -> np.ndarray:
        if self._own is None:
            return np.empty(0, np.int64)
        return np.flatnonzero(positions_of(self._own.ids(), self._ids) < 0)

    def _same_vectors(self, rows: np.ndarray) -> np.ndarray:
        """For each row of the split, whether it is among `rows` and the file repeats its stored vector."""
        same = np.zeros(len(self._ids), bool)
        try:
            for places, vectors in self.matches.vectors(rows, rows):
                same[places] = vector_hashes(vectors) == self._file.hashes[self._sources[places]]
        except DamagedError:
            same[:] = False
        return same

    def _digests(self) -> np.ndarray:
        _, _, input, split = self._key
        now = imported.row_digests(self._dataset, input, split, imported.input_columns(self._dataset, input))
        return np.where(self.kept & (self.matches.edited | (now == b"")), self.matches.digests, now)

    def _vectors(self, held: np.ndarray) -> Iterator[Placed]:
        places = np.cumsum(held) - 1
        if self.named.any():
            by_file_row = np.full(self._file.rows, -1)
            by_file_row[self._sources[self.named]] = places[self.named]
            for span, vectors in self._file.blocks():
                wanted = by_file_row[span] >= 0
                yield by_file_row[span][wanted], vectors if wanted.all() else vectors[wanted]
        try:
            yield from self.matches.vectors(np.flatnonzero(self.kept), places[self.kept])
            if self._own:
                outside = self._kept_outside
                yield from imported.stored_vectors(self._own, outside, held.sum() + np.arange(len(outside)))
        except DamagedError as error:
            raise cannot_keep(self._key.feature) from error


def cannot_keep(feature: str) -> DamagedError:
    return DamagedError(
        f"The stored vectors of {feature} are damaged, so the rows that the file lacks can't keep theirs. "
        "Import every row, or add --replace."
    )
