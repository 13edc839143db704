"""Scoring predictions and keeping them as a run, and finding a run that needs no repeat."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from xxhash import xxh3_128

from featurestore.datasets import digests
from featurestore.datasets.dataset import Dataset
from featurestore.datasets.families import linked
from featurestore.errors import InputError, StorageError
from featurestore.probes.metrics import NO_ANSWER, count_labels, score
from featurestore.probes.resampling import interval
from featurestore.probes.runs import PREDICTIONS, Predictions, Run, from_record, load_run, pack
from featurestore.store import Store, Version
from featurestore.store.joins import examples, locate

REVISION = 2  # raised when our own code changes what would be fitted or predicted
SCORING = 1  # and this when it scores the same predictions differently; trained adapters then stay valid
LARGEST_SET = 0.2  # of the rows, that shared cells may link


def save_predictions(
    store: Store,
    dataset: Dataset,
    *,
    split: str,
    ids: Sequence[str] | np.ndarray,
    predicted: Sequence[str] | np.ndarray,
    probabilities: np.ndarray | None = None,
    classes: Sequence[str] | None = None,
    versions: Sequence[Version] = (),
    files: Mapping[str, bytes] | None = None,
    columns: Sequence[str] = (),
    **facts: Any,
) -> Run:
    """Score labels that were predicted for some rows of a split, and save the run.

    "" is no answer, and counts as a miss. Unlabelled rows are not scored. `facts` are further fields of `Run`;
    `setup` and `classifier` are needed. `columns` are those that were shown, by default all.
    """
    rows = _labelled(dataset, split, np.asarray(ids, str), np.asarray(predicted, str), probabilities, columns)
    record = facts | _scores(rows) | {"test_split": split, "classes": list(classes or dataset.classes)}
    record["key"] = facts.get("key") and _as_saved(facts["key"])
    record["baseline"] = _baseline(dataset, facts.get("train_split") or "train", rows.labels)
    # JSON has no NaN or infinity, and a diverged probe's curves do.
    record = json.loads(json.dumps(record, default=repr), parse_constant=lambda _: None)
    files = {**(files or {}), PREDICTIONS: pack(vars(rows))}
    read = {"dataset": dataset.name, "dataset_version": dataset.version, "versions": [each.path for each in versions]}
    unsaved = Run(**record, **read, id=None, file=files.__getitem__)  # type: ignore[arg-type]
    try:
        return load_run(store, store.runs.save(record, files, dataset=dataset, versions=versions))
    except StorageError as error:
        return replace(unsaved, notes=[*unsaved.notes, f"The run is not saved: {error}"])


def run_key(dataset: Dataset, splits: Sequence[str], what: object) -> str:
    """A digest of the splits' ids, labels, groups and cells, and of `what`, which is any JSON."""
    key = xxh3_128(json.dumps([REVISION, dataset.name, list(splits), what], sort_keys=True, default=repr).encode())
    for split in splits:
        for column in vars(dataset.rows(split)).values():
            key.update(json.dumps(None if column is None else column.tolist()).encode())
        for name in (*dataset.text_columns, *dataset.image_columns):
            key.update(dataset.cell_digests(name, split).tobytes())
    return key.hexdigest()


def find_run(store: Store, key: str) -> Run | None:
    """The newest run that was saved under a key."""
    found = (each for each in reversed(store.runs.list()) if each.get("key") == _as_saved(key))
    return next((from_record(store, each) for each in found), None)


def groups_of(dataset: Dataset, split: str, positions: np.ndarray, columns: Sequence[str] = ()) -> np.ndarray | None:
    """A number for each set of rows linked by a group, or by a cell in one of the columns. None if no rows are.

    A column that would chain too many rows into one set links none, since a few huge sets can't be resampled.
    """
    cells = [dataset.cell_digests(column, split)[positions] for column in columns or dataset.roles.content]
    keys = [np.where(np.logical_or.reduce([each != b"" for each in cells]), digests.of_rows(*cells), b"")]
    if (names := dataset.rows(split).groups) is not None:
        keys.append(digests.of_texts(names[positions].tolist()))
    groups = linked(*keys)
    most = max(np.bincount(groups).max(), LARGEST_SET * len(groups))
    for by_cell in sorted(map(linked, cells), key=np.max):  # the column that joins the most rows goes first
        if np.bincount(joined := linked(groups, by_cell)).max() <= most:
            groups = joined
    return groups if groups.max() + 1 < len(groups) else None


def _as_saved(key: str) -> str:
    return f"{key}-{SCORING}"


def _labelled(
    dataset: Dataset,
    split: str,
    ids: np.ndarray,
    predicted: np.ndarray,
    probabilities: np.ndarray | None,
    columns: Sequence[str],
) -> Predictions:
    rows = dataset.rows(split)
    positions = locate(ids, rows.ids)
    if (positions < 0).any():
        raise InputError(f"The {split} split has no row {examples(ids[positions < 0])}.")
    if not (kept := rows.labels[positions] != "").any():
        raise InputError(f"No {split} row has a label to score against. Choose a labelled split.")
    positions = positions[kept]
    shares = None if probabilities is None else probabilities[kept]
    groups = groups_of(dataset, split, positions, columns)
    return Predictions(ids[kept], rows.labels[positions], predicted[kept], groups, shares)


def _scores(rows: Predictions) -> dict[str, Any]:
    answered = rows.predicted != NO_ANSWER
    scores = {"n_test": len(answered), "n_answered": int(answered.sum()), **vars(score(rows.labels, rows.predicted))}
    if answered.any() and not answered.all():
        scores["answered_macro_f1"] = score(rows.labels[answered], rows.predicted[answered]).macro_f1
    return scores | {"interval": interval(rows.labels, rows.predicted, rows.groups)}


def _baseline(dataset: Dataset, train: str, truth: np.ndarray) -> dict[str, Any]:
    counts = dataset.label_counts(train) if train in dataset.splits else {}
    counts.pop("", None)
    counts = counts or count_labels(truth)
    label = max(sorted(counts), key=counts.__getitem__)
    scores = score(truth, np.full(len(truth), label))
    return {"label": label, "macro_f1": scores.macro_f1, "accuracy": scores.accuracy, "f1": scores.f1}
