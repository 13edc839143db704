"""From files to a Dataset."""

import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from featurestore.datasets import inputs, readers
from featurestore.datasets.dataset import Dataset
from featurestore.datasets.description import describe
from featurestore.datasets.identity import check_unique_ids, with_content_ids
from featurestore.datasets.images.finding import ImageFolder, with_found_images
from featurestore.datasets.images.locations import fresh_digests
from featurestore.datasets.ingest.appending import appended
from featurestore.datasets.ingest.completeness import check_usable, complete_rows
from featurestore.datasets.ingest.detect import choose_roles, find_image_ids, with_kept, without_leaks
from featurestore.datasets.ingest.download import with_downloads
from featurestore.datasets.ingest.labelling import labelled
from featurestore.datasets.ingest.spool import spool, stored_batches
from featurestore.datasets.labels.numbers import MARKS, Mark
from featurestore.datasets.labels.spelling import CASES
from featurestore.datasets.readers.published import layout
from featurestore.datasets.readers.source import ReadOptions, Source
from featurestore.datasets.roles import Roles
from featurestore.datasets.splits.assign import History, sampled, with_splits
from featurestore.datasets.splits.placements import Placements
from featurestore.datasets.splits.stratify import SHARES
from featurestore.datasets.table import Table, factorize
from featurestore.datasets.tasks import TASKS, Task
from featurestore.datasets.vocabulary import KNOWN
from featurestore.errors import InputError, suggest, warn
from featurestore.util.names import check_name, slug

log = logging.getLogger(__name__)


def read_dataset(
    name: str,
    sources: readers.Sources,
    *,
    previous: Dataset | None = None,
    placements: Placements | None = None,
    damaged: str | None = None,
    append: bool = False,
    resplit: bool = False,
    sample: int | None = None,
    format: str | None = None,
    id: str | None = None,
    split: str | None = None,
    label: str | Sequence[str] | None = None,
    task: Task | None = None,
    label_case: Literal["keep", "merge"] | None = None,
    decimal: Mark | None = None,
    group: str | None = None,
    text: str | Sequence[str] = (),
    image: str | Sequence[str] = (),
    drop: str | Sequence[str] = (),
    download: bool = False,
    image_folder: str | os.PathLike[str] | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    header_row: int | None = None,
    sheet: str | None = None,
    quotes: bool = True,
    keep_empty_rows: bool = False,
) -> Dataset:
    """Read a path, several paths, a table in memory, or those by split, as the version that follows `previous`.

    A role that isn't named is `previous`'s, or else is detected; "" stands for no column.
    `placements` has the splits that rows had, by default in `previous`; those of the version `damaged` are unknown.
    `keep_empty_rows` gives a row for each row of a table that has no id column, so that positions match.
    """
    check_name("dataset", name)
    if sample is not None and sample < 1:
        raise InputError(f"A sample of {sample} rows is empty. Give --sample 1 or more.")
    _check_choice("--task", task, TASKS)
    _check_choice("--label-case", label_case, CASES)
    _check_choice("--decimal", decimal, MARKS)
    if resplit and append:
        raise InputError("--resplit divides a whole table. Give all its rows, and omit --append.")
    named: dict[str, Any] = {"id": id, "split": split, "label": label, "group": group, "text": text, "image": image}
    paths = readers.located(sources, format)
    if previous and not format and all(isinstance(path, Path) and path.is_dir() for _, path in paths):
        format = previous.roles.format
    keep_empty_rows = keep_empty_rows and format not in readers.PUBLISHED
    expected = _expected_names(named, previous)
    options = ReadOptions(separator, encoding, header_row, sheet, quotes, expected, keep_empty_rows)
    opened = [readers.open_source(path, its_split, format, options) for its_split, path in paths]
    folder = ImageFolder(image_folder) if image_folder else None
    if folder and image in (None, (), [], "image", ("image",), ["image"]):
        for source in opened:
            find_image_ids(source, folder)
    roles = _roles(opened, named | {"drop": drop}, format, previous, append)
    roles = replace(roles, task=task, label_case=label_case, decimal=decimal)
    if keep_empty_rows and roles.id:
        for source in opened:
            source.drop_empty_rows()
    table = spool((batch for source in opened for batch in stored_batches(source, roles, folder)), roles)
    table = with_found_images(fresh_digests(table, roles.image), roles.image, folder)
    table, roles = labelled(table, roles, opened, previous, append)
    base = previous if append else None
    if not (text or base or (previous and previous.roles.label_columns == roles.label_columns)):
        table, roles = _with_leaks_kept(table, roles, opened, previous)
    if roles.id:
        check_unique_ids(table, opened)
    else:
        table = with_content_ids(table, roles)
    _note_unused(opened, roles)

    # A sample downloads only its own images. Otherwise they come first, so that the split finds repeated pictures.
    fetch_late = download and sample is not None
    skipped: list[dict[str, Any]] = []
    if not fetch_late:
        table, skipped = _with_images(table, roles, download, previous)
    if previous and not (placements or damaged):
        placements = Placements.of(previous.table, previous.roles)
    history = History() if resplit else _history(previous, placements, damaged)
    if SHARES.keys() & factorize(table.column("split"))[0]:
        history = replace(history, automatic=False)
    if base:
        table = appended(base, table, roles)
    table, automatic = with_splits(table, roles, history)
    origin = {"automatic_split": automatic, "read_rows": len(table)}
    if sample is not None:
        table = sampled(table, roles, sample, history, spared=len(base.table) if base else 0)
    if fetch_late:
        unfetched = Placements.of(table, roles)
        table, skipped = _with_images(table, roles, download, previous)
        if automatic and not base:
            # Two links may have led to one picture.
            unsplit = table.replacing({"split": [""] * len(table)})
            table, _ = with_splits(unsplit, roles, History(unfetched, len(unfetched.ids), roles.group))
    if placements:
        Placements.of(table, roles).warn_of_moves(placements)
    known_inputs = inputs.still_possible(inputs.defined(previous.inputs, previous.roles) if previous else {}, roles)
    return Dataset(describe(table, roles, known_inputs, skipped, origin), table, name=name)


def _check_choice(flag: str, value: str | None, choices: Collection[str]) -> None:
    if value and value not in choices:
        raise InputError(f"{value!r} is no choice for {flag}. {suggest(value, choices)}")


def _with_leaks_kept(
    table: Table, roles: Roles, sources: Sequence[Source], previous: Dataset | None
) -> tuple[Table, Roles]:
    """The table and roles with the text columns that give the label away as kept columns, which are no inputs."""
    safe = without_leaks(roles, table)
    if safe == roles:
        return table, roles
    leaking = [column for column in roles.text if column not in safe.text]
    cells = {f"column:{name}": [cell.strip() for cell in table.read(f"text:{name}").to_pylist()] for name in leaking}
    return table.replacing(cells), with_kept(safe, sources, previous.roles if previous else None, append=False)


def _history(previous: Dataset | None, placements: Placements | None, damaged: str | None) -> History:
    if not previous:
        return History(placements, damaged=damaged)
    rows = sum(map(previous.size, previous.splits))
    return History(
        placements, rows, previous.roles.group, previous.automatic_split, damaged, previous.origin.get("read_rows")
    )


def _expected_names(named: dict[str, Any], previous: Dataset | None) -> set[str]:
    """Column names by which to know the header."""
    chosen = [*named.values(), *(getattr(previous.roles, role) for role in named if previous)]
    return KNOWN | {
        slug(name) for names in filter(None, chosen) for name in ([names] if isinstance(names, str) else names)
    }


def _roles(
    sources: Sequence[Source], named: dict[str, Any], format: str | None, previous: Dataset | None, append: bool
) -> Roles:
    if format not in readers.PUBLISHED:
        return choose_roles(sources, named, previous.roles if previous else None, append)
    usual = replace(layout.ROLES, image=tuple(name for name in layout.ROLES.image if name in sources[0].columns))
    earlier = previous.roles if previous and previous.roles.format == format else usual
    return replace(choose_roles(sources, named, earlier), format=format)


def _with_images(
    table: Table, roles: Roles, download: bool, previous: Dataset | None
) -> tuple[Table, list[dict[str, Any]]]:
    table = with_downloads(table, roles, download, previous)
    check_usable(table, roles)
    return complete_rows(table, roles) if roles.format else (table, [])


def _note_unused(sources: Sequence[Source], roles: Roles) -> None:
    used = {*(getattr(roles, role) for role in Roles.SINGLE), *roles.content, *roles.kept}
    if unused := dict.fromkeys(column for source in sources for column in source.columns if column not in used):
        more = ", ..." if len(unused) > 20 else ""
        log.info("Columns not stored: %s%s.", ", ".join(list(unused)[:20]), more)
    for source in sources:
        if source.split and roles.split in source.columns:
            warn(f"All rows of {source.path} go to {source.split}, whatever its column {roles.split!r} says.")
