"""Image files that are missing for now. Their rows keep their stored vectors, or are skipped until they are back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from featurestore.datasets import Dataset
from featurestore.engine.targets import Target
from featurestore.errors import InputError, warn
from featurestore.store import ReusableVectors
from featurestore.store.features.faults import fault_of

MISSING_FILE = "waiting for the file "  # starts the reason that a version stores

MissingFiles = Mapping[str, np.ndarray]  # by column: which rows of the whole table


def report_missing(dataset: Dataset, missing_files: MissingFiles, force: bool) -> None:
    """Warn of missing files; or refuse to go on if their rows were to be computed again."""
    if not missing_files:
        return
    paths = {path for column, rows in missing_files.items() for path in _paths(dataset, column, np.flatnonzero(rows))}
    problem = f"{len(paths):,} image files are missing, such as {min(paths)!r}."
    fix = f"If they moved or are gone for good, run `fstore dataset add {dataset.name}` again."
    if force:
        raise InputError(f"{problem} Bring them back, or leave out --force.\n{fix}")
    warn(f"{problem} Their rows keep any stored vectors, and are otherwise skipped until they are back. {fix}")


def skip_missing(targets: Sequence[Target], missing_files: MissingFiles, reusable: ReusableVectors) -> None:
    """Skip the rows that can't be computed now, and reopen the versions whose missing files are back."""
    for target in targets:
        before = _skipped_before(target)
        if target.version and not before:
            continue
        skipped = _skipped_now(target, missing_files, reusable)
        if skipped != before:
            target.version = None
        if skipped:
            _check_none_lost(target, skipped)
            target.keep(np.array([row not in skipped for row in target.contents.ids], bool))
            target.contents = replace(target.contents, skipped=target.contents.skipped | skipped)
    if missing_files:
        _check_some_left(targets)


def _skipped_before(target: Target) -> dict[str, str]:
    """The rows that the target's version skipped for a missing file."""
    dataset = target.dataset
    (_, _, input, split) = target.key
    version = target.version
    if not version or version.rows == dataset.usable(input, split):
        return {}
    return {row: reason for row, reason in version.skipped().items() if reason.startswith(MISSING_FILE)}


def _skipped_now(target: Target, missing_files: MissingFiles, reusable: ReusableVectors) -> dict[str, str]:
    """The rows that have neither a vector nor their file, each with the reason."""
    dataset = target.dataset
    skipped: dict[str, str] = {}
    for column in (column for column in dataset.columns(target.key.input) if column in missing_files):
        contents = target.contents
        rows = dataset.table_positions(target.key.split)[contents.positions]
        no_file = np.flatnonzero(missing_files[column][rows])
        if len(no_file):
            target.without_file = np.union1d(target.without_file, contents.positions[no_file])
            no_vector = no_file[reusable.missing(contents.digests[no_file], target.views)]
            reasons = (MISSING_FILE + path for path in _paths(dataset, column, rows[no_vector]))
            skipped.update(zip(contents.ids[no_vector].tolist(), reasons, strict=True))
    return skipped


def _check_none_lost(target: Target, skipped: Mapping[str, str]) -> None:
    """Refuse a new view or recipe that would leave out rows whose vectors are stored, since `gc` would free those."""
    previous = target.previous
    if not previous or previous.damaged or fault_of(previous):
        return
    contents = target.contents
    stored = contents.ids[np.isin(contents.digests, previous.digests())].tolist()
    if lost := [row for row in stored if row in skipped]:
        raise InputError(
            f"{len(lost):,} {target.key.split} rows of {target.key.feature} would lose their vectors, since they "
            f"must be computed again and files such as {skipped[lost[0]].removeprefix(MISSING_FILE)!r} are "
            f"missing. Bring them back, or run `fstore dataset add {target.key.dataset}` again."
        )


def _check_some_left(targets: Sequence[Target]) -> None:
    for input in dict.fromkeys(target.key.input for target in targets):
        splits = [target for target in targets if target.key.input == input]
        if any(target.version or len(target.contents.ids) for target in splits):
            continue
        if any(reason.startswith(MISSING_FILE) for target in splits for reason in target.contents.skipped.values()):
            raise InputError(
                f"Every image of {input!r} is gone. If the folder moved, run "
                f"`fstore dataset add {splits[0].key.dataset}` on the table in its new place."
            )


def _paths(dataset: Dataset, column: str, rows: np.ndarray) -> list[str]:
    return dataset.table.take(f"path:{column}", rows)
