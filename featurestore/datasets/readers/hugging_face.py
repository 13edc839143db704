"""Hugging Face's `datasets`: a Dataset in memory, a folder from `save_to_disk`, and an id on the hub."""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from featurestore.datasets.readers.parquet import batch_rows, rows_of
from featurestore.datasets.readers.source import IN_MEMORY, Opener, ReadOptions, Source
from featurestore.errors import InputError, reason_of, suggest
from featurestore.util.names import split_name

SCHEME = "hf://datasets/"
_HUB_ID = re.compile(r"(?P<path>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>[\w./-]+))?(:(?P<name>[\w. -]+))?")
_FILE_ENDING = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,6}$")

Part = TypeVar("Part")


def is_dataset(value: Any) -> bool:
    """Whether it is a `datasets.Dataset`. That library is slow to import, and whoever has one has imported it."""
    return isinstance(value, getattr(sys.modules.get("datasets"), "Dataset", ()))


def read_dataset(dataset: Any, path: Path, options: ReadOptions) -> Source:
    """A Dataset's rows as Arrow holds them, so that no image is decoded."""
    schema = dataset.features.arrow_schema
    tables = dataset.with_format("arrow").iter(batch_rows(dataset.data.nbytes, dataset.data.num_rows))
    batches = (batch for table in tables for batch in table.select(schema.names).to_batches())
    source = Source(path, schema.names, rows_of(path, schema, batches, options))
    source.folder = IN_MEMORY.parent
    return source


def is_saved(folder: Path) -> bool:
    if (folder / "dataset_dict.json").is_file():
        return True
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def saved_splits(folder: Path, split: str | None) -> list[tuple[str | None, Opener]]:
    """The tables in a folder that `save_to_disk` wrote. They are read with Arrow alone."""
    if not (folder / "dataset_dict.json").is_file():
        return [(split, partial(_read_saved, folder))]
    parts = {name: folder / name for name in _entries(folder / "dataset_dict.json", "splits")}
    return [(name, partial(_read_saved, part)) for name, part in _of_split(str(folder), parts, split)]


def _read_saved(folder: Path, options: ReadOptions) -> Source:
    try:
        files = [folder / entry["filename"] for entry in _entries(folder / "state.json", "_data_files")]
        streams = [pa.ipc.open_stream(pa.memory_map(str(file))) for file in files]
        schema = streams[0].schema
    except (pa.ArrowException, OSError, LookupError, TypeError) as error:
        raise _damaged(folder, error) from error
    batches = chain.from_iterable(map(_small_batches, streams))
    return Source(folder, schema.names, rows_of(folder, schema, batches, options, "Arrow"))


def _small_batches(stream: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    for batch in stream:
        rows = batch_rows(batch.nbytes, len(batch))
        yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))


def _entries(file: Path, key: str) -> list[Any]:
    try:
        return list(json.loads(file.read_bytes())[key])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise _damaged(file.parent, error) from error


def _damaged(folder: Path, error: Exception) -> InputError:
    return InputError(f"{folder} is not as `save_to_disk` wrote it: {reason_of(error)}.\nSave or copy it again.")


def is_hub_id(typed: str) -> bool:
    """Whether a name that is no file stands for the hub. A mistyped path must not reach the network."""
    if typed.startswith(SCHEME):
        return True
    parts = _HUB_ID.fullmatch(typed)
    if not parts or "/" not in parts["path"] or _FILE_ENDING.search(parts["path"]):
        return False
    return not Path(typed.partition("/")[0]).exists()


def hub_splits(typed: str, split: str | None) -> list[tuple[str | None, Opener]]:
    """The tables of ORG/NAME[@REVISION][:CONFIG], which `datasets` downloads and caches."""
    if not (parts := _HUB_ID.fullmatch(typed.removeprefix(SCHEME))):
        raise InputError(f"{typed!r} names no dataset. Write it as {SCHEME}ORG/NAME[@REVISION][:CONFIG].")
    try:
        from datasets import load_dataset
    except ImportError as error:
        raise InputError(
            f"There is no file or folder {typed!r}. Check the path or, for a dataset on the Hugging Face hub, "
            "run `pip install 'fstore[datasets]'`."
        ) from error
    try:
        loaded = load_dataset(parts["path"], name=parts["name"], revision=parts["revision"])
    except Exception as error:  # it raises many kinds, for the network, the repository and each file format
        raise InputError(
            f"{typed!r} is no file or folder, and can't be loaded from the Hugging Face hub: {reason_of(error)}.\n"
            "Check the name. A configuration is given as ORG/NAME:CONFIG, and a gated dataset needs HF_TOKEN."
        ) from error
    return splits_of(loaded, split, Path(typed.removeprefix(SCHEME)))


def splits_of(
    datasets: Mapping[str, Any], split: str | None, path: Path = IN_MEMORY
) -> list[tuple[str | None, Opener]]:
    """The tables of a DatasetDict."""
    return [(name, partial(read_dataset, part, path)) for name, part in _of_split(str(path), datasets, split)]


def _of_split(what: str, parts: Mapping[str, Part], split: str | None) -> list[tuple[str, Part]]:
    """The parts by split; or the one for the split that the user gave."""
    named = [(split_name(str(name)), part) for name, part in parts.items()]
    if not split:
        return named
    if len(named) == 1:
        return [(split, named[0][1])]
    if chosen := [(name, part) for name, part in named if name == split]:
        return chosen
    raise InputError(f"{what} has no split {split!r}. {suggest(split, dict(named))}")
