"""Image files that are away for now. Their rows keep the vectors that the store has, and the others wait for them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from featurestore.datasets import Dataset
from featurestore.engine.targets import Target
from featurestore.errors import InputError, warn
from featurestore.store import ReusableVectors

WAITING = "waiting for the file "

Away = Mapping[str, np.ndarray]  # by column: which rows of the whole table


def report_absent(dataset: Dataset, away: Away, force: bool) -> None:
    if not away:
        return
    paths = {path for column, rows in away.items() for path in _paths(dataset, column, np.flatnonzero(rows))}
    problem = f"{len(paths):,} image files are missing, such as {min(paths)!r}."
    fix = f"If they moved or are gone for good, run `fstore dataset add {dataset.name}` again."
    if force:
        raise InputError(f"{problem} Bring them back, or leave out --force.\n{fix}")
    warn(f"{problem} Their rows keep any stored vectors, and are otherwise skipped until they are back. {fix}")


def wait_for_absent(targets: Sequence[Target], away: Away, reusable: ReusableVectors) -> None:
    """Skip the rows that can't be computed now, and reopen the versions whose awaited files are back."""
    for target in targets:
        awaited = _awaited(target)
        if target.version and not awaited:
            continue
        if (waiting := _waiting(target, away, reusable)) != awaited:
            target.version = None
        if waiting:
            contents = target.contents
            kept = np.array([row not in waiting for row in contents.ids], bool)
            rows = {name: getattr(contents, name)[kept] for name in ("ids", "positions", "digests")}
            target.contents = replace(contents, **rows, skipped=contents.skipped | waiting)
    if away:
        _check_some_left(targets)


def _awaited(target: Target) -> dict[str, str]:
    """The rows that the target's version went without."""
    dataset = target.dataset
    (_, _, input, split) = target.key
    version = target.version
    if not version or version.rows == dataset.usable(input, split):
        return {}
    return {row: reason for row, reason in version.skipped().items() if reason.startswith(WAITING)}


def _waiting(target: Target, away: Away, reusable: ReusableVectors) -> dict[str, str]:
    """The rows that have neither a vector nor their file, each with the reason."""
    dataset = target.dataset
    waiting = dict[str, str]()
    for column in (column for column in dataset.columns(target.key.input) if column in away):
        contents = target.contents
        rows = dataset.table_positions(target.key.split)[contents.positions]
        if len(absent := np.flatnonzero(away[column][rows])):
            lacking = absent[reusable.missing(contents.digests[absent], target.views)]
            reasons = (WAITING + path for path in _paths(dataset, column, rows[lacking]))
            waiting.update(zip(contents.ids[lacking].tolist(), reasons, strict=True))
    return waiting


def _check_some_left(targets: Sequence[Target]) -> None:
    for input in dict.fromkeys(target.key.input for target in targets):
        splits = [target for target in targets if target.key.input == input]
        if any(target.version or len(target.contents.ids) for target in splits):
            continue
        if any(reason.startswith(WAITING) for target in splits for reason in target.contents.skipped.values()):
            raise InputError(
                f"Every image of {input!r} is gone. If the folder moved, run "
                f"`fstore dataset add {splits[0].key.dataset}` on the table in its new place."
            )


def _paths(dataset: Dataset, column: str, rows: np.ndarray) -> list[str]:
    return dataset.table.take(f"path:{column}", rows)
