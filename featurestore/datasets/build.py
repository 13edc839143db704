"""From files to a Dataset."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from featurestore.errors import InputError

from . import inputs, readers
from .appending import appended
from .completeness import check_usable, complete_rows
from .dataset import Dataset
from .description import describe
from .detect import choose_roles, without_leaks
from .download import with_downloads
from .identity import check_unique_ids, with_content_ids, with_one_spelling
from .locations import fresh_digests
from .names import check_name, slug
from .placements import Placements
from .readers import published
from .readers.source import ReadOptions, Source
from .roles import Roles
from .splitting import sampled, with_splits
from .spool import spool, stored_batches
from .table import Table
from .vocabulary import KNOWN

log = logging.getLogger(__name__)


def read_dataset(
    name: str,
    sources: readers.Sources,
    *,
    previous: Dataset | None = None,
    placements: Placements | None = None,
    lost: str | None = None,
    append: bool = False,
    sample: int | None = None,
    format: str | None = None,
    id: str | None = None,
    split: str | None = None,
    label: str | None = None,
    group: str | None = None,
    text: str | Sequence[str] = (),
    image: str | Sequence[str] = (),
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
    `placements` has the splits that rows had, by default in `previous`; those of the version `lost` are unknown.
    `keep_empty_rows` gives a row for each row of a table that has no id column, so that positions match.
    """
    check_name("dataset", name)
    if sample is not None and sample < 1:
        raise InputError(f"A sample of {sample} rows is empty. Give --sample 1 or more.")
    named: dict[str, Any] = {"id": id, "split": split, "label": label, "group": group, "text": text, "image": image}
    paths = readers.located(sources)
    if previous and not format and all(isinstance(path, Path) and path.is_dir() for _, path in paths):
        format = previous.roles.format
    keep_empty_rows = keep_empty_rows and format not in readers.PUBLISHED
    expected = _expected_names(named, previous)
    options = ReadOptions(separator, encoding, header_row, sheet, quotes, expected, keep_empty_rows)
    opened = [readers.open_source(path, its_split, format, options) for its_split, path in paths]
    roles = _roles(opened, named, format, previous, append)
    if keep_empty_rows and roles.id:
        for source in opened:
            source.drop_empty_rows()
    folder = Path(image_folder) if image_folder else None
    table = _identified(opened, roles, folder, previous)
    if not (previous or text):
        roles = without_leaks(roles, table)
    _note_unused(opened, roles)

    # A sample downloads only its own images. Otherwise they come first, so that the split sees repeated pictures.
    fetch_late = download and sample is not None
    left_out: list[dict[str, Any]] = []
    if not fetch_late:
        table, left_out = _with_images(table, roles, download)
    base = previous if append else None
    if base:
        table = appended(base, table, roles)
    if previous and not (placements or lost):
        placements = Placements.of(previous.table, previous.roles)
    table = with_splits(table, roles, placements, lost)
    if sample is not None:
        table = sampled(table, sample, spared=len(base.table) if base else 0)
    if fetch_late:
        table, left_out = _with_images(table, roles, download)
    if placements:
        Placements.of(table, roles).warn_of_moves(placements)
    known_inputs = inputs.still_possible(previous.inputs if previous else {}, roles.content)
    return Dataset(describe(table, roles, known_inputs, left_out), table, name=name)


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
    usual = replace(published.ROLES, image=tuple(name for name in published.ROLES.image if name in sources[0].columns))
    earlier = previous.roles if previous and previous.roles.format == format else usual
    return replace(choose_roles(sources, named, earlier), format=format)


def _identified(sources: Sequence[Source], roles: Roles, image_folder: Path | None, previous: Dataset | None) -> Table:
    """All rows, each with its class, its images' digests and a unique id."""
    table = spool((batch for source in sources for batch in stored_batches(source, roles, image_folder)), roles)
    table = fresh_digests(with_one_spelling(table, previous.classes if previous else ()), roles.image)
    if not roles.id:
        return with_content_ids(table, roles)
    check_unique_ids(table, sources)
    return table


def _with_images(table: Table, roles: Roles, download: bool) -> tuple[Table, list[dict[str, Any]]]:
    table = with_downloads(table, roles.image, download)
    check_usable(table, roles)
    return complete_rows(table, roles) if roles.format else (table, [])


def _note_unused(sources: Sequence[Source], roles: Roles) -> None:
    used = {*(getattr(roles, role) for role in Roles.SINGLE), *roles.content}
    if unused := dict.fromkeys(column for source in sources for column in source.columns if column not in used):
        log.info("Columns not used: %s.", ", ".join(list(unused)[:20]) + ", ..." * (len(unused) > 20))
    for source in sources:
        if source.split and roles.split in source.columns:
            log.warning("All rows of %s go to %s, whatever its column %r says.", source.path, source.split, roles.split)
