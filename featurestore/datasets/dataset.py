"""A dataset: a small description, and a table whose rows load when they are first needed."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, BinaryIO, Literal

import numpy as np
from xxhash import xxh3_128_hexdigest

from featurestore.datasets import digests, inputs
from featurestore.datasets.cells import Cell, ImageRef, is_url
from featurestore.datasets.roles import Roles
from featurestore.datasets.tasks import TASKS, Task, as_values
from featurestore.errors import InputError, NotFoundError, suggest
from featurestore.util.arrays.strings import as_objects
from featurestore.util.names import POOLED, check_name, parts_of, slug

if TYPE_CHECKING:
    import pyarrow as pa

    from featurestore.datasets.columns import Where
    from featurestore.datasets.table import Table

Positions = Sequence[int] | np.ndarray
_FEW_ROWS = 20  # an automatic split of so few may lack val or test


@dataclass(frozen=True, eq=False)
class Rows:
    """One split in table order. Labels are strings, as `tasks` describes them, with "" for an unlabelled row."""

    ids: np.ndarray
    labels: np.ndarray
    groups: np.ndarray | None


@dataclass(frozen=True, eq=False)
class Contents:
    """The rows of one split that can be shown for one input, in table order, and why the others can't."""

    ids: np.ndarray
    positions: np.ndarray
    digests: np.ndarray
    skipped: dict[str, str]
    signature: str


class Dataset:
    """One immutable version of a dataset: a table of ids, splits, labels, texts and images.

    Attributes:
        name: Its name in the store.
        version: Its number, or 0 if it is not stored.
        splits: The names of its splits, with train, val and test first.
        task: `"classes"`, `"multilabel"` or `"regression"`.
        classes: Its single labels, sorted. A regression has none.
        target: The column that `with_target` took the labels from, or None if they are the dataset's own.
        column_names: The names of all the table's columns, as `column` takes them.
        inputs: The columns of each input.
        text_columns: The names of its text columns.
        image_columns: The names of its image columns.
        roles: Which column of the user's table has which role.
    """

    def __init__(
        self, description: dict[str, Any], rows: "Table | Callable[[], pa.NativeFile]", *, name: str, version: int = 0
    ) -> None:
        self.name = name
        self.version = version
        self._description = description
        self._source = rows
        self.roles = Roles.load(description)
        self.task: Task = self.roles.task or "classes"
        self.target: str | None = None
        self.text_columns = self.roles.text
        self.image_columns = self.roles.image
        self.splits = tuple(check_name("split", split["name"]) for split in description["splits"])
        self.classes: tuple[str, ...] = tuple(description["classes"])
        self.inputs: dict[str, tuple[str, ...]] = {
            check_name("input", entry["name"]): tuple(entry["columns"]) for entry in description["inputs"]
        }
        self._table_positions: dict[str, np.ndarray] = {}
        self._rows: dict[str, Rows] = {}
        self._original: Dataset | None = None  # what `with_target` made this from
        self._targets: dict[tuple[str, Task | None], Dataset] = {}

    @classmethod
    def load(
        cls, description: dict[str, Any], open_table: "Callable[[], pa.NativeFile]", *, name: str, version: int
    ) -> "Dataset":
        """The dataset that `describe` and `write` saved. `open_table` is called when rows are first needed."""
        return cls(description, open_table, name=name, version=version)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{split} {self.size(split):,}" for split in self.splits)
        return f"<Dataset {self.name} v{self.version}: {sizes}>"

    def describe(self) -> dict[str, Any]:
        """A copy of the description, as the manifest stores it."""
        return json.loads(json.dumps(self._description))

    def write(self, file: BinaryIO) -> None:
        """Write the table as Parquet."""
        self.table.write(file, self.roles.stored_columns())

    @cached_property
    def digest(self) -> str:
        """A digest that is equal for datasets with the same rows, roles and inputs."""
        compared = {key: value for key, value in self._description.items() if key != "origin"}
        return xxh3_128_hexdigest(json.dumps(compared, sort_keys=True).encode())

    @cached_property
    def table(self) -> "Table":
        from featurestore.datasets.table import Table

        return self._source if isinstance(self._source, Table) else Table(self._source)

    @property
    def left_out(self) -> list[dict[str, Any]]:
        """What a published dataset's reader skipped: counts by split, label and reason."""
        return self._description["left_out"]

    @property
    def origin(self) -> dict[str, Any]:
        """How the rows were chosen and divided. A version may not record it."""
        return self._description.get("origin", {})

    @property
    def automatic_split(self) -> bool | None:
        """Whether fstore chose train, val and test, rather than the user. None if the version doesn't show it."""
        if (recorded := self.origin.get("automatic_split")) is not None:
            return bool(recorded)
        lacks_one = not {"val", "test"} <= set(self.splits) and sum(map(self.size, self.splits)) > _FEW_ROWS
        return False if self.roles.split or lacks_one else None

    @property
    def is_retargeted(self) -> bool:
        """Whether `with_target` gave it other labels or another task than the stored version has."""
        return self._original is not None

    @property
    def column_names(self) -> tuple[str, ...]:
        return tuple(self._stored_as)

    def column_name(self, typed: str) -> str:
        """The name of the column that a user means: `Claim OCR` is claim_ocr."""
        if not isinstance(typed, str):
            raise InputError(f"Give one column's name, and not a {type(typed).__name__}.")
        name = slug(typed)
        if name not in self._stored_as:
            hint = suggest(name, self._stored_as)
            if not self.roles.kept and not hint.startswith("Did you mean"):
                hint += " If the file has it, add the dataset again; nothing will be recomputed."
            raise NotFoundError(f"The dataset {self.name!r} has no column {typed!r}. {hint}")
        return name

    def column(self, name: str, split: str) -> np.ndarray:
        """A split's cells in any column of the table, as strings with "" for a blank. An image gives its location."""
        if self._original:
            return self._original.column(name, split)
        cells = self.table.read(self._stored_as[self.column_name(name)])
        return as_objects(cells.take(self.table_positions(split)).to_pylist())

    def matches(self, where: "Where | None", split: str) -> np.ndarray:
        """Which rows of a split meet some conditions: "COL=VALUE", several of those, or {COL: value or values}.

        Several values of a column are alternatives, and every column must match. An empty value matches blanks.
        """
        from featurestore.datasets.columns import conditions, matching

        if self._original:
            return self._original.matches(where, split)
        wanted: dict[str, list[str]] = {}
        for column, value in conditions(where):
            wanted.setdefault(self.column_name(column), []).append(value)
        rows = self.table_positions(split)
        found = np.ones(len(rows), bool)
        for column, values in wanted.items():
            found &= matching(self.table, self.roles, column, self._stored_as[column], values)[rows]
        return found

    def with_target(self, column: str | None, task: Task | None = None) -> "Dataset":
        """The same rows, splits and version, with labels from another column or read for another task.

        With no column, the labels' own is meant. With no task, it is found as `dataset add` finds it.
        """
        if task and task not in TASKS:
            raise InputError(f"{task!r} is no choice for --task. {suggest(task, TASKS)}")
        if not column and task in (None, self.task):
            return self
        if self._original:
            return self._original.with_target(column or self.target, task)
        name = self.column_name(column) if column else None
        if not name or self._stored_as[name] == "label":
            if task in (None, self.task):
                return self
            return self._retargeted(self.roles.label or "label", "label", task)
        if name in self.image_columns:
            raise InputError(f"The column {name!r} holds images, so it can't be the target. Choose another.")
        return self._retargeted(name, self._stored_as[name], task)

    def columns(self, input: str) -> tuple[str, ...]:
        if input not in self.inputs:
            raise NotFoundError(f"The dataset {self.name!r} has no input {input!r}. {suggest(input, self.inputs)}")
        return self.inputs[input]

    def kinds(self, input: str) -> tuple[Literal["text", "image"], ...]:
        return tuple(self.roles.kind(column) for column in self.columns(input))

    def size(self, split: str) -> int:
        return sum(self._split(part)["rows"] for part in parts_of(split))

    def label_counts(self, split: str) -> dict[str, int]:
        """Rows per class, per single label ("[]" for none) or per range of numbers, with "" for the unlabelled."""
        return dict(self._split(split)["labels"])

    def labelled(self, split: str) -> int:
        """How many rows have a label."""
        return self.size(split) - self._split(split)["labels"].get("", 0)

    def usable(self, input: str, split: str) -> int:
        """How many rows have every cell that the input needs."""
        return self._summary(input, split)["rows"]

    def signature(self, input: str, split: str) -> str:
        """A digest of the usable rows' ids and contents, in order. It reads no rows."""
        return self._summary(input, split)["signature"]

    def table_positions(self, split: str) -> np.ndarray:
        """Where a split's rows stand in the whole table, which keeps the order of the files that it came from."""
        from featurestore.datasets.table import factorize

        if split == POOLED:
            return np.concatenate([self.table_positions(part) for part in parts_of(split)])
        self._split(split)
        if split not in self._table_positions:
            names, codes = factorize(self.table.column("split"))
            self._table_positions[split] = np.flatnonzero(codes == names.index(split))
        return self._table_positions[split]

    def rows(self, split: str) -> Rows:
        """The ids, labels and groups of a split."""
        if split not in self._rows:
            positions = self.table_positions(split)
            ids = self.table.strings("id", positions)
            labels = self.table.strings("label", positions)
            groups = self.table.strings("group", positions) if self._description["grouped"] else None
            if split == POOLED:
                parts = parts_of(split)
                ids = self.pooled_ids(ids, np.repeat(parts, [self.size(part) for part in parts]))
            for shared in (ids, labels, groups):
                if shared is not None:
                    shared.flags.writeable = False
            self._rows[split] = Rows(ids, labels, groups)
        return self._rows[split]

    def pooled_ids(self, ids: np.ndarray, splits: np.ndarray) -> np.ndarray:
        """The ids that some rows of train and val have in `POOLED`: "val/7", if the two splits share any id."""
        train, val = (self.rows(part).ids.tolist() for part in parts_of(POOLED))
        if set(train).isdisjoint(val):
            return ids
        return as_objects(f"{split}/{name}" for split, name in zip(splits.tolist(), ids.tolist(), strict=True))

    def cell_digests(self, column: str, split: str) -> np.ndarray:
        """One digest per row of the split; b"" for an empty cell or a missing image."""
        return self.table.digests(self._known(column))[self.table_positions(split)]

    def contents(self, input: str, split: str) -> Contents:
        """The rows of a split that have every cell of an input, with their content digests."""
        ids = self.rows(split).ids
        columns = self.columns(input)
        cells = [self.cell_digests(column, split) for column in columns]
        usable = np.ones(len(ids), bool)
        skipped = dict[str, str]()
        for column, column_cells in zip(columns, cells, strict=True):
            missing = np.flatnonzero(usable & (column_cells == b""))
            skipped.update(zip(ids[missing].tolist(), self._why_missing(column, split, missing), strict=True))
            usable[missing] = False
        found = digests.of_contents(self.kinds(input), [column_cells[usable] for column_cells in cells])
        usable_ids = ids[usable] if skipped else ids
        return Contents(usable_ids, np.flatnonzero(usable), found, skipped, self.signature(input, split))

    def shown(self, input: str, split: str, positions: Positions) -> list[tuple[Cell, ...]]:
        """What the model is shown for some of `contents`' positions. A picture that stands twice is given once."""
        rows = zip(*(self._cells(column, split, positions) for column in self.columns(input)), strict=True)
        if self.kinds(input).count("image") < 2:
            return list(rows)
        return [
            tuple(cell for index, cell in enumerate(row) if isinstance(cell, str) or cell not in row[:index])
            for row in rows
        ]

    def cells(
        self, split: str, positions: Positions, columns: Sequence[str] | None = None
    ) -> list[dict[str, Cell | None]]:
        """Some rows by column; None stands for an empty cell or a missing image."""
        names = self.roles.content if columns is None else columns
        values = {column: self._cells(self._known(column), split, positions) for column in names}
        return [{column: values[column][index] for column in names} for index in range(len(positions))]

    def head(self, split: str, count: int = 5) -> list[dict[str, Any]]:
        """A split's first rows for a person to read, with images as their locations."""
        rows = self.rows(split)
        first = range(min(count, self.size(split)))
        labels = as_values(self.task, rows.labels[: len(first)])
        return [
            {"split": split, "id": str(rows.ids[index]), "label": labels[index]}
            | {column: cell.location if isinstance(cell, ImageRef) else cell for column, cell in cells.items()}
            for index, cells in enumerate(self.cells(split, first))
        ]

    def with_inputs(self, defined: Mapping[str, Sequence[str]]) -> "Dataset":
        """This dataset with more inputs, each a list of its text and image columns."""
        more = {name: inputs.checked(name, columns, self.roles) for name, columns in defined.items()}
        return self if more.items() <= self.inputs.items() else self._remade(self.table, self.inputs | more)

    def with_fresh_images(self, rehash: bool = False, inputs: Sequence[str] | None = None) -> "Dataset":
        """This dataset with the digests that its image files have now: all, or those that some inputs show."""
        if not (columns := self._images_of(inputs)):
            return self
        from featurestore.datasets.images.locations import check_not_moved, fresh_digests

        table = fresh_digests(self.table, columns, rehash)
        if table is self.table:
            return self
        check_not_moved(self.name, self.table, table, columns)
        return self._remade(table, self.inputs)

    def with_changed_images(
        self, rehash: bool = False, inputs: Sequence[str] | None = None
    ) -> tuple["Dataset", dict[str, np.ndarray]]:
        """As `with_fresh_images`, but a file that has vanished keeps its digest. Also those rows, by column."""
        if not (columns := self._images_of(inputs)):
            return self, {}
        from featurestore.datasets.images.locations import changed_digests

        table, missing = changed_digests(self.table, columns, rehash)
        return self if table is self.table else self._remade(table, self.inputs), missing

    def _images_of(self, inputs: Sequence[str] | None) -> list[str]:
        wanted = self.image_columns if inputs is None else {column for name in inputs for column in self.columns(name)}
        return [column for column in self.image_columns if column in wanted]

    def _remade(self, table: "Table", defined: Mapping[str, Sequence[str]]) -> "Dataset":
        from featurestore.datasets.description import describe

        remade = Dataset(describe(table, self.roles, defined, self.left_out, self.origin), table, name=self.name)
        remade.target = self.target
        remade._original = self._original
        return remade

    def _retargeted(self, column: str, stored: str, task: Task | None) -> "Dataset":
        from featurestore.datasets.columns import retargeted
        from featurestore.datasets.description import describe

        if (stored, task) not in self._targets:
            table, roles = retargeted(self.table, self.roles, column, stored, task)
            description = describe(table, roles, self.inputs, self.left_out, self.origin)
            dataset = Dataset(description, table, name=self.name, version=self.version)
            dataset.target = None if stored == "label" else column
            dataset._original = self
            self._targets[stored, task] = dataset
        return self._targets[stored, task]

    @cached_property
    def _stored_as(self) -> dict[str, str]:
        """For each of the user's columns, the Parquet file's. Ids and splits that fstore made count as columns."""
        if self._original:
            return self._original._stored_as
        roles = self.roles
        stored = {getattr(roles, role): role for role in Roles.SINGLE if getattr(roles, role)}
        stored |= {column: f"text:{column}" for column in roles.text}
        stored |= {column: f"path:{column}" for column in roles.image if column != roles.id}
        stored |= {column: f"column:{column}" for column in roles.kept}
        made = ("id", "split", "label") if roles.indicators else ("id", "split")
        return {role: role for role in made if not getattr(roles, role)} | stored

    def _split(self, split: str) -> dict[str, Any]:
        if split not in self.splits:
            raise NotFoundError(f"The dataset {self.name!r} has no split {split!r}. {suggest(split, self.splits)}")
        return self._description["splits"][self.splits.index(split)]

    def _summary(self, input: str, split: str) -> dict[str, Any]:
        self.columns(input)
        return self._split(split)["inputs"][input]

    def _known(self, column: str) -> str:
        if column not in self.roles.showable:
            hint = suggest(column, self.roles.content)
            raise NotFoundError(f"The dataset {self.name!r} has no text or image column {column!r}. {hint}")
        return column

    def _cells(self, column: str, split: str, positions: Positions) -> list[Any]:
        rows = self.table_positions(split)[np.asarray(positions, np.int64)]
        if column not in self.image_columns:
            return [cell or None for cell in self.table.take(self._stored_as[column], rows)]
        found = digests.as_bytes(self.table.digests(column)[rows])
        paths, embedded = (self.table.take(f"{part}:{column}", rows) for part in ("path", "bytes"))
        return [
            None if digest == digests.NOTHING else ImageRef(digest, path or f"in row {row + 1} of {column}", data)
            for digest, path, data, row in zip(found, paths, embedded, rows.tolist(), strict=True)
        ]

    def _why_missing(self, column: str, split: str, positions: np.ndarray) -> list[str]:
        empty = f"{column} is empty"
        if column not in self.image_columns:
            return [empty] * len(positions)
        paths = self.table.take(f"path:{column}", self.table_positions(split)[positions])
        return [
            f"{column} is {'not downloaded' if is_url(path) else 'missing'}: {path}" if path else empty
            for path in paths
        ]
