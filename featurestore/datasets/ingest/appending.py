"""Add rows to the last version's."""

from itertools import chain

import numpy as np
import pyarrow as pa

from featurestore.datasets import digests
from featurestore.datasets.dataset import Dataset
from featurestore.datasets.ingest.spool import spool
from featurestore.datasets.labels.cells import listed
from featurestore.datasets.roles import Roles
from featurestore.datasets.table import Table
from featurestore.errors import InputError, warn
from featurestore.util.arrays.joins import positions_of


def appended(previous: Dataset, table: Table, roles: Roles) -> Table:
    """The old rows, then the new. A row that is there already is skipped; one that clashes is refused."""
    if (set(roles.text), set(roles.image)) != (set(previous.text_columns), set(previous.image_columns)):
        raise InputError(
            f"--append keeps the columns {', '.join(previous.roles.content)}. To change them, add the whole table."
        )
    if roles.group and not previous.roles.group and (table.text_digests("split") == b"").any():
        raise InputError(
            f"The dataset's rows have no {roles.group!r}, so new rows can't join their groups.\n"
            f"Add the whole table with --group {roles.group!r}, or append with --group ''."
        )
    old = previous.table
    old_rows = _old_rows(old, table)
    known = np.flatnonzero(old_rows >= 0)
    differ = known[_cells(table, roles)[known] != _cells(old, roles)[old_rows[known]]]
    if len(differ):
        raise InputError(
            f"The dataset already has another row with the id {table.column('id')[differ[0]].as_py()!r} "
            f"({len(differ):,} such rows).\nGive the new rows ids of their own, or add the whole table instead."
        )
    if len(known):
        warn(f"{len(known):,} rows are in the dataset already, and are not added again.")
    if added := [column for column in roles.kept if column not in previous.roles.kept]:
        warn(f"The old rows have no {listed(added)}, so they are blank there. To fill them in, add the whole table.")
        blank = pa.repeat("", len(old))
        old = old.replacing({f"column:{column}": blank for column in added})
    names = roles.stored_columns()
    return spool(chain(old.batches(names), table.keeping(old_rows < 0).batches(names)), roles)


def _old_rows(old: Table, new: Table) -> np.ndarray:
    """Each new row's old row of the same id: in its split, or in any if it has no split yet."""
    old_ids = old.text_digests("id")
    new_ids = new.text_digests("id")
    new_splits = new.text_digests("split")
    in_split = positions_of(digests.of_rows(new_splits, new_ids), digests.of_rows(old.text_digests("split"), old_ids))
    return np.where(new_splits == b"", positions_of(new_ids, old_ids), in_split)


def _cells(table: Table, roles: Roles) -> np.ndarray:
    return digests.of_rows(table.text_digests("label"), table.text_digests("group"), *map(table.digests, roles.content))
