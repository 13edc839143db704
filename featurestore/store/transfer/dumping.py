"""Writing a feature to a file that other tools read, a block at a time."""

import zipfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from featurestore.datasets.tasks import as_numbers, as_sets, as_values
from featurestore.errors import InputError
from featurestore.store.features.selection import Selection
from featurestore.store.io.blocks import BLOCK_BYTES, with_progress
from featurestore.util.arrays.tokens import end_to_end, is_token_view, offsets_of
from featurestore.util.files import output_file


@dataclass(frozen=True)
class Dumped:
    """The result of `Store.dump`.

    Attributes:
        out: The file of vectors.
        ids: The file of ids, if they have one of their own.
        rows: How many rows were written.
        width: The length of each vector.
        versions: The paths of the versions that were read.
        tokens: Of a token view, how many vectors those rows have.
        offsets: The file of a token view's offsets, if they have one of their own.
    """

    out: Path
    ids: Path | None
    rows: int
    width: int
    versions: list[str]
    tokens: int | None = None
    offsets: Path | None = None


def dump(selection: Selection, out: Path, ids: Path | None) -> Dumped:
    writers = {".npy": _write_npy, ".npz": _write_npz, ".parquet": _write_parquet}
    if (suffix := out.suffix.lower()) not in writers:
        raise InputError(f"Can't tell the format of {out}. End its name with .npz, .parquet or .npy.")
    ids = ids or (out.with_suffix(".ids.txt") if suffix == ".npy" else None)
    if ids and ids.resolve() == out.resolve():
        raise InputError("--ids and --out name the same file. Give each its own.")
    tokens = selection.tokens().count if is_token_view(selection.view) else None
    offsets = out.with_suffix(".offsets.npy") if suffix == ".npy" and tokens is not None else None
    with ExitStack() as files:
        if ids:
            _write_ids(selection, files.enter_context(output_file(ids)), as_npy=ids.suffix.lower() == ".npy")
        if offsets:
            npy.write_array(files.enter_context(output_file(offsets)), selection.tokens().offsets)
        writers[suffix](selection, files.enter_context(output_file(out)))
    versions = [version.path for version in selection.versions]
    return Dumped(out, ids, len(selection), selection.width, versions, tokens, offsets)


def _write_ids(selection: Selection, file: IO[bytes], as_npy: bool) -> None:
    if as_npy:
        return _write_strings(selection.ids, file)
    text = "".join(f"{name}\n" for name in selection.ids.tolist())
    if text.count("\n") + text.count("\r") != len(selection):
        raise InputError("Some ids hold a line break, so they don't fit a text file. Dump to .npz or .parquet.")
    file.write(text.encode())
    return None


def _write_strings(strings: np.ndarray, file: IO[bytes]) -> None:
    """Write a .npy of strings. The format pads them to the longest, so they are padded a block at a time."""
    dtype = np.dtype(f"<U{max([1, *map(len, strings.tolist())])}")
    npy.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": strings.shape})
    size = BLOCK_BYTES // dtype.itemsize
    for start in range(0, len(strings), size):
        file.write(strings[start : start + size].astype(dtype).tobytes())


def _write_npy(selection: Selection, file: IO[bytes]) -> None:
    if is_token_view(selection.view):
        tokens = selection.tokens()
        _write_blocks(
            "<f4", (tokens.count, tokens.width), with_progress("Writing", tokens.vectors(), tokens.count), file
        )
    else:
        blocks = with_progress("Writing", selection.blocks(), len(selection))
        _write_blocks("<f4", (len(selection), selection.width), blocks, file)


def _write_blocks(data_type: str, shape: tuple[int, ...], blocks: Iterable[np.ndarray], file: IO[bytes]) -> None:
    npy.write_array_header_1_0(file, {"descr": data_type, "fortran_order": False, "shape": shape})
    for block in blocks:
        file.write(block.data.cast("B"))


def _write_npz(selection: Selection, file: IO[bytes]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        writers = {
            "ids": partial(_write_strings, selection.ids),
            "labels": partial(_write_labels, selection),
            "splits": partial(_write_strings, selection.splits),
            "vectors": partial(_write_npy, selection),
        }
        if selection.dataset.task == "multilabel":
            writers["classes"] = partial(_write_strings, np.array(selection.dataset.classes, object))
        if is_token_view(selection.view):
            tokens = selection.tokens()
            writers["offsets"] = partial(_write_blocks, "<i8", tokens.offsets.shape, [tokens.offsets])
            writers["token_ids"] = partial(_write_blocks, "<i4", (tokens.count,), tokens.ids())
        for name, write in writers.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write(member)


def _write_labels(selection: Selection, file: IO[bytes]) -> None:
    """Write a .npy of class names, of floats, or of a 0/1 column for each label with -1 in unlabelled rows."""
    labels = selection.labels
    if selection.dataset.task == "classes":
        _write_strings(labels, file)
    elif selection.dataset.task == "regression":
        npy.write_array(file, as_numbers(labels))
    else:
        columns = {name: column for column, name in enumerate(selection.dataset.classes)}
        npy.write_array_header_1_0(file, {"descr": "|i1", "fortran_order": False, "shape": (len(labels), len(columns))})
        for label, names in zip(labels, as_sets(labels), strict=True):
            row = np.full(len(columns), 0 if label else -1, np.int8)
            row[[columns[name] for name in names]] = 1
            file.write(row.tobytes())


def _write_parquet(selection: Selection, file: IO[bytes]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    task = selection.dataset.task
    label_type = {"classes": pa.string(), "regression": pa.float64(), "multilabel": pa.list_(pa.string())}[task]
    vector_type = pa.list_(pa.float32(), selection.width)
    types = {"ids": pa.string(), "labels": label_type, "splits": pa.string(), "vectors": vector_type}
    if is_token_view(selection.view):
        types |= {"vectors": pa.list_(vector_type), "token_ids": pa.list_(pa.int32())}
    schema = pa.schema(types)
    splits = selection.splits
    # Vectors neither repeat nor compress.
    with pq.ParquetWriter(file, schema, use_dictionary=["labels", "splits"], compression="none") as writer:
        end = 0
        blocks = selection.tokens().columns() if is_token_view(selection.view) else selection.blocks()
        for block in with_progress("Writing", blocks, len(selection)):
            rows = slice(end, end + len(block))
            end = rows.stop
            columns = [selection.ids[rows].tolist(), as_values(task, selection.labels[rows]), splits[rows].tolist()]
            writer.write_table(pa.table([*columns, *_in_arrow(block, selection.width)], schema=schema))


def _in_arrow(block: np.ndarray, width: int) -> list[Any]:
    """Some rows' vectors as an Arrow array. For a token view, their tokens' vectors and then their ids."""
    import pyarrow as pa

    if block.dtype != object:
        return [pa.FixedSizeListArray.from_arrays(block.ravel(), width)]
    tokens = end_to_end(block)
    offsets = offsets_of([len(row) for row in block[:, 0]]).astype(np.int32)
    return [pa.ListArray.from_arrays(offsets, each) for each in (*_in_arrow(tokens.vectors, width), tokens.ids)]
