"""A folder of images: CLASS/IMAGE or SPLIT/CLASS/IMAGE, or images that metadata files describe."""

from collections.abc import Callable
from pathlib import Path, PurePosixPath

from featurestore.datasets import vocabulary
from featurestore.datasets.images.finding import Parts, files_under
from featurestore.datasets.readers.source import Source
from featurestore.errors import InputError, warn
from featurestore.util.names import usual_split

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_FILE_NAME = "file_name"

Cells = dict[str, str | bytes]


def read(folder: Path, read_table: Callable[[Path], Source]) -> Source:
    files = list(files_under(str(folder)))
    for parts in files:
        if (name := "/".join(parts)) != name.encode(errors="replace").decode():
            raise InputError(f"The name of {str(folder / name)!a} is not UTF-8. Rename it.")
    images = [parts for parts in files if parts[-1].lower().endswith(vocabulary.IMAGE_ENDINGS)]
    if not images:
        raise InputError(
            f"{folder} holds no images. Name a table file instead, or give --format mocheg or --format factify2."
        )
    tables = {parts[:-1]: read_table(folder.joinpath(*parts)) for parts in files if parts[-1] in _METADATA}
    if described := {place: table for place, table in tables.items() if _image_columns(table)}:
        return _read_described(folder, described, images)
    _refuse_published(folder, files)
    columns, rows = _by_folder(folder, images)
    if tables and len({row[-2] for row in rows}) < 2:
        raise InputError(
            f"{next(iter(tables.values())).path} has no column {_FILE_NAME!r}, and the folders name no classes.\n"
            "Call its column of images so, or name that file in place of the folder."
        )
    if others := [parts for parts in files if not parts[-1].lower().endswith(vocabulary.IMAGE_ENDINGS)]:
        warn(f"Skipped {len(others):,} files that are not named as images, such as {'/'.join(others[0])!r}.")
    return Source(folder, columns, rows)


def _by_folder(folder: Path, images: list[Parts]) -> tuple[list[str], list[list[str]]]:
    """The columns and rows that the images' paths give by themselves."""
    if not _has_splits(folder, images):
        return ["id", "label", "image"], [_row(parts, parts) for parts in images]
    return ["split", "id", "label", "image"], [[parts[0], *_row(parts, parts[1:])] for parts in images]


def _read_described(folder: Path, tables: dict[Parts, Source], images: list[Parts]) -> Source:
    """Hugging Face's ImageFolder: each metadata file has a row for images in and below its own folder."""
    rows = [_with_paths(table, place, cells) for place, table in tables.items() for cells in _cells(table)]
    image_columns = list(dict.fromkeys(name for table in tables.values() for name in _image_columns(table).values()))
    named = {row.get(column) for row in rows for column in image_columns}
    if others := [path for parts in images if (path := "/".join(parts)) not in named]:
        warn(f"Skipped {len(others):,} images that no metadata file names, such as {others[0]!r}.")
    columns = list(dict.fromkeys(name for row in rows for name in row))
    firsts = [next((str(row[column]) for column in image_columns if row.get(column)), "") for row in rows]
    implied = _implied(folder, [tuple(path.split("/")) for path in firsts], columns)
    cells = [
        [*(each[at] for each in implied.values()), *(row.get(name, "") for name in columns)]
        for at, row in enumerate(rows)
    ]
    source = Source(folder, [*implied, *columns], cells)
    source.typed |= {name: typed for table in tables.values() for name, typed in table.typed.items()}
    return source


def _implied(folder: Path, paths: list[Parts], columns: list[str]) -> dict[str, list[str]]:
    """The splits, ids and classes that the paths give, where the metadata has none and they tell rows apart."""
    if all(len(parts) > 2 and parts[0] == paths[0][0] and usual_split(parts[1]) for parts in paths):
        paths = [parts[1:] for parts in paths]  # as in data/train/
    names, rows = _by_folder(folder, paths)
    implied = dict(zip(names[:-1], map(list, zip(*rows, strict=True)), strict=False))
    if len(set(paths)) < len(paths):
        del implied["id"]
    if len(set(implied["label"])) < 2:
        del implied["label"]
    given = {role for role in implied if set(columns) & {*vocabulary.SURE[role], *vocabulary.LIKELY[role]}}
    return {role: cells for role, cells in implied.items() if role not in given}


def _image_columns(table: Source) -> dict[str, str]:
    """`file_name` becomes the column `image`, and `mask_file_name` becomes `mask`."""
    named = [column for column in table.columns if column == _FILE_NAME or column.endswith(f"_{_FILE_NAME}")]
    return {column: column.removesuffix(_FILE_NAME).rstrip("_") or "image" for column in named}


def _cells(table: Source) -> list[Cells]:
    return [dict(zip(table.columns, row, strict=True)) for batch in table.batches for row in batch]


def _with_paths(table: Source, place: Parts, cells: Cells) -> Cells:
    for column, name in _image_columns(table).items():
        typed = str(cells.pop(column)).strip().replace("\\", "/")
        cells[name] = typed and str(PurePosixPath(*place, typed))
    return cells


def _refuse_published(folder: Path, files: list[Parts]) -> None:
    """Refuse Mocheg and Factify2, whose image folders would pass for classes."""
    names = {parts[-1] for parts in files}
    if "Corpus2.csv" in names:
        raise InputError(f"{folder} looks like Mocheg, not like class folders. Give --format mocheg.")
    if "train.csv" in names and any(part in ("images", "images-train") for parts in files for part in parts[:-1]):
        raise InputError(f"{folder} has tables, not class folders. Name them as train=FILE, or give --format factify2.")


def _has_splits(folder: Path, images: list[Parts]) -> bool:
    """A folder called test may be a class; it is a split beside train, or when all folders are named as splits."""
    tops = {usual_split(parts[0]) for parts in images}
    if "train" not in tops and None in tops:
        return False
    if None in tops and not any(len(parts) > 2 for parts in images if usual_split(parts[0]) == "train"):
        return False  # trains, among other vehicles
    if loose := next((parts[0] for parts in images if len(parts) == 1), None):
        raise InputError(f"{folder / loose} stands beside the split folders. Move it into one, or remove it.")
    return True


def _row(path: Parts, within_split: Parts) -> list[str]:
    return ["/".join(within_split), within_split[0] if len(within_split) > 1 else "", "/".join(path)]
