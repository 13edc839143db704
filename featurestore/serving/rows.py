"""Rows as a program holds them, such as strings, dicts or a DataFrame, read into cells as a dataset would hold them."""

import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from featurestore.datasets import limits
from featurestore.datasets.cells import Cell, ImageRef
from featurestore.engine.resident import Content
from featurestore.errors import InputError
from featurestore.util.names import slug

if TYPE_CHECKING:
    from featurestore.datasets import Dataset

WINDOW = 256  # rows of a table that are read at a time
# A "value" is a column of the table that a classifier reads itself, and a "vector" is an imported feature's.
Kind = Literal["text", "image", "value", "vector"]


class MissingColumnError(InputError):
    """A row that lacks a column altogether. The message is the reason."""


class EmptyCellError(InputError):
    """A blank where a text, an image or a vector should be. The message is the reason."""


def is_one_row(rows: Any, columns: Collection[str] = ()) -> bool:
    """Whether this is a single text, image or row by name, and not a collection of rows.

    pandas gives a table's row and its column alike as a Series. It is a row if its index has all of `columns`.
    """
    if isinstance(rows, Mapping):
        return not _holds_columns(rows)
    if _is_series(rows):
        if not columns or slug(str(rows.name)) in columns:
            return False
        return set(columns) <= {form for name in rows.index if isinstance(name, str) for form in (name, slug(name))}
    if hasattr(rows, "_asdict"):
        return True
    return isinstance(rows, str | bytes | os.PathLike) or not isinstance(rows, Iterable)


def _holds_columns(given: Mapping[str, Any]) -> bool:
    """Whether a dict has a list of cells for each column. Lists of numbers alone are one row's vectors."""
    if not all(isinstance(cells, list | tuple) or getattr(cells, "ndim", 0) for cells in given.values()):
        return False
    return any(not isinstance(cell, int | float | np.number) for cells in given.values() for cell in cells[:1])


def _is_series(given: Any) -> bool:
    return hasattr(given, "isna") and hasattr(given, "index") and given.ndim == 1


def as_rows(rows: Any, columns: Collection[str] = ()) -> list[Any]:
    """A list of rows. Those of a pandas, Polars or Arrow table, or of a dict of columns, are dicts."""
    if is_one_row(rows, columns):
        return [_by_name(rows)]
    if isinstance(rows, set | frozenset):
        raise InputError("A set has no order, so its rows can't be answered line for line. Give a list.")
    if isinstance(rows, Mapping):
        if len(set(map(len, rows.values()))) > 1:
            raise InputError("The columns differ in length. Give each a cell for every row.")
        return [dict(zip(rows, cells, strict=True)) for cells in zip(*rows.values(), strict=True)]
    if hasattr(rows, "isna"):  # pandas has several marks for a missing cell
        plain = rows.astype(object).where(~rows.isna(), None)
        return plain.to_dict("records") if hasattr(rows, "columns") else plain.tolist()
    for method in ("to_pylist", "to_dicts", "tolist"):
        if hasattr(rows, method):
            return getattr(rows, method)()
    return list(map(_by_name, rows))


def _by_name(row: Any) -> Any:
    """A Series or a named tuple as a dict, so that its cells are found by name and not by place."""
    if _is_series(row):
        return row.to_dict()
    return row._asdict() if hasattr(row, "_asdict") else row


def table_rows(
    table: "Dataset", columns: Mapping[str, Kind], split: str, positions: np.ndarray
) -> Iterator[list[dict[str, Any]]]:
    """Some of a split's rows as a model takes them, a window at a time. Imported vectors are not among their cells."""
    content = [column for column in columns if column in table.roles.content]
    others = {name: table.column(name, split) for name in columns if name not in content and columns[name] != "vector"}
    for start in range(0, len(positions), WINDOW):
        chosen = positions[start : start + WINDOW]
        rows = table.cells(split, chosen, content)
        yield [row | {name: cells[at] for name, cells in others.items()} for row, at in zip(rows, chosen, strict=True)]


def named_cells(row: Any, columns: Mapping[str, Kind]) -> dict[str, Any]:
    """A row's cell in each column. It is a dict, a list in the columns' order, or the cell of the only column."""
    if isinstance(row, Mapping):
        if not columns.keys() <= row.keys():
            row = {slug(str(name)): cell for name, cell in row.items()} | dict(row)
        if missing := [name for name in columns if name not in row]:
            raise MissingColumnError(f"it has no column {missing[0]!r}")
        return {name: row[name] for name in columns}
    cells = row if isinstance(row, list | tuple) and [*columns.values()] != ["vector"] else [row]
    if len(cells) != len(columns):
        raise MissingColumnError(f"it needs a cell for each of {', '.join(columns)}, and has {len(cells)}")
    return dict(zip(columns, cells, strict=True))


def read_cell(cell: Any, column: str, kind: Kind) -> Any:
    """A text, an `ImageRef`, a value's string or a vector. For a cell that is none, the error's message says why."""
    if isinstance(cell, InputError):  # whoever sent the row has found it wanting
        raise cell
    if _is_missing(cell):
        cell = None
    if kind == "vector":
        return _vector(cell, column)
    if kind == "image":
        return _image(cell, column)
    text = cell if isinstance(cell, str) else _as_text(cell, column)
    if kind == "text" and (not text or text.isspace()):
        raise EmptyCellError(f"{column} is empty")
    if len(text) > limits.CELL_CHARACTERS:
        raise InputError(f"{column} is over the limit of {limits.CELL_CHARACTERS:,} characters")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"{column} is not valid Unicode") from None
    return text


def content_of(cells: Sequence[Cell]) -> Content:
    """What a model is shown of some cells. An image that stands twice is given once."""
    return tuple(cell for index, cell in enumerate(cells) if isinstance(cell, str) or cell not in cells[:index])


def _is_missing(cell: Any) -> bool:
    """Whether it is NaN, or pandas' NA or NaT. Those are known by name, so that pandas need not be imported."""
    return (isinstance(cell, float) and math.isnan(cell)) or type(cell).__name__ in ("NAType", "NaTType")


def _as_text(cell: Any, column: str) -> str:
    if cell is not None and not isinstance(cell, int | float | np.number | np.bool_) and not hasattr(cell, "isoformat"):
        raise InputError(f"{column} must be a text or a number, not {type(cell).__name__}")
    from featurestore.datasets.readers.values import as_text

    return as_text(cell.item() if isinstance(cell, np.generic) else cell)


def _image(cell: Any, column: str) -> ImageRef:
    from featurestore.engine.rows.windows import as_image

    if isinstance(cell, Mapping) and cell.keys() == {"bytes", "path"}:  # how Hugging Face stores an image
        cell = cell["bytes"] or cell["path"]
    if isinstance(cell, str):
        cell = cell.strip()
    if cell is None or isinstance(cell, float) or (isinstance(cell, str | bytes) and not cell):
        raise EmptyCellError(f"{column} is empty")
    try:
        return as_image(cell)
    except InputError as error:
        raise InputError(f"{column}: {str(error).rstrip('.')}") from None


def _vector(cell: Any, column: str) -> np.ndarray:
    if cell is None:
        raise EmptyCellError(f"{column} is empty")
    try:
        with np.errstate(over="ignore"):
            vector = np.asarray(cell, np.float32)
    except (TypeError, ValueError, OverflowError):
        vector = np.empty((), np.float32)
    if vector.ndim != 1 or not np.isfinite(vector).all():
        raise InputError(f"{column} must be a list of finite numbers")
    return vector
