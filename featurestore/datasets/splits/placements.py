"""The split that each row was last in, also for rows that have since left the table."""

from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.datasets import digests
from featurestore.datasets.identity import cell_keys
from featurestore.datasets.roles import Roles
from featurestore.datasets.table import Table, factorize, to_arrow
from featurestore.errors import warn
from featurestore.util.arrays.joins import positions_of

_CELL = "digest:"


@dataclass(frozen=True, eq=False)
class Placements:
    """Digests of rows' ids, groups and cells, the latest rows first."""

    splits: pa.Array
    ids: np.ndarray
    groups: np.ndarray
    cells: dict[str, np.ndarray]

    @classmethod
    def of(cls, table: Table, roles: Roles) -> "Placements":
        ids, groups = map(table.text_digests, ("id", "group"))
        return cls(table.column("split"), ids, groups, cell_keys(table, roles))

    @classmethod
    def read(cls, file: pa.NativeFile) -> "Placements":
        table = pq.ParquetFile(file).read(use_threads=False)
        names = [name for name in table.column_names if name != "split"]
        keys = {name: np.frombuffer(table[name].combine_chunks().buffers()[1], "S16", len(table)) for name in names}
        ids = keys.pop("id")
        groups = keys.pop("group")
        cells = {name.removeprefix(_CELL): column for name, column in keys.items()}
        return cls(table["split"].combine_chunks(), ids, groups, cells)

    def write(self, file: BinaryIO) -> None:
        keys = {"id": self.ids, "group": self.groups} | {_CELL + name: column for name, column in self.cells.items()}
        table = pa.table({"split": self.splits} | {name: to_arrow(column) for name, column in keys.items()})
        pq.write_table(table, file, use_dictionary=["split"], write_statistics=False)

    def before(self, older: "Placements | None") -> "Placements":
        """These rows, then the older ones that are not among them."""
        if older is None:
            return self
        now, then = self._contents(older)
        removed = np.flatnonzero(~np.isin(_pairs(older.ids, then), _pairs(self.ids, now)))
        blank = np.zeros(len(older.ids), "S16")
        return Placements(
            pa.concat_arrays([self.splits, older.splits.take(removed)]),
            np.concatenate([self.ids, older.ids[removed]]),
            np.concatenate([self.groups, older.groups[removed]]),
            {name: np.concatenate([ours, older.cells.get(name, blank)[removed]]) for name, ours in self.cells.items()},
        )

    def positions_in(self, older: "Placements") -> np.ndarray:
        """Each row's older row or -1. Content counts for more than the id, as ids may have been renumbered."""
        now, then = self._contents(older)
        same = positions_of(_pairs(self.ids, now), _pairs(older.ids, then))
        by_content = np.where(now == b"", -1, positions_of(now, then))
        return np.select([same >= 0, by_content >= 0], [same, by_content], positions_of(self.ids, older.ids))

    def same_as(self, older: "Placements", old_rows: np.ndarray) -> np.ndarray:
        """Whether each row has the group and the cells that its older row had."""
        if not self.cells.keys() <= older.cells.keys():
            return np.zeros(len(old_rows), bool)
        same = [ours == older.cells[name][old_rows] for name, ours in self.cells.items()]
        return np.logical_and.reduce([old_rows >= 0, self.groups == older.groups[old_rows], *same])

    def warn_of_moves(self, older: "Placements") -> None:
        now, then = self._contents(older)
        known = (now != b"") & (positions_of(now, then) >= 0)
        moved = np.where(known, self._moved(older, now, then), self._moved(older, self.ids, older.ids))
        if count := int(moved.sum()):
            warn(f"{count:,} rows changed split, so scores from before and after don't compare.")

    def _moved(self, older: "Placements", now: np.ndarray, then: np.ndarray) -> np.ndarray:
        """A key may stand in several splits: it moved if it is new to this split and has left its old one."""
        here = _pairs(now, self.split_keys())
        there = _pairs(then, older.split_keys())
        old_rows = positions_of(now, then)
        return (old_rows >= 0) & ~np.isin(here, there) & ~np.isin(there[old_rows], here)

    def split_keys(self) -> np.ndarray:
        """A digest of each row's split."""
        names, codes = factorize(self.splits)
        return digests.of_texts(names)[codes]

    def _contents(self, older: "Placements") -> list[np.ndarray]:
        """For these rows and the older, a digest of the columns that both have; blank if those are all empty."""
        shared = [name for name in self.cells if name in older.cells]
        found = []
        for rows in (self, older):
            cells = [rows.cells[name] for name in shared] or [np.zeros_like(rows.ids)]
            found.append(np.where(np.logical_or.reduce([each != b"" for each in cells]), digests.of_rows(*cells), b""))
        return found


def _pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """One number for two digests, from the first half of one and the second half of the other."""
    return np.ascontiguousarray(first).view("<u8")[::2] ^ np.ascontiguousarray(second).view("<u8")[1::2]
