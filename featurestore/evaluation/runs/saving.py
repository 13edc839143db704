"""Scoring predictions and keeping them as a run, and finding a run that needs no repeat."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from xxhash import xxh3_128

from featurestore.datasets.dataset import Dataset
from featurestore.errors import InputError, StorageError
from featurestore.evaluation.groups import groups_of
from featurestore.evaluation.runs.run import PREDICTIONS, VAL, Predictions, Run, ValAnswers, from_record, load_run, pack
from featurestore.scores.intervals import group_numbers, interval
from featurestore.scores.metrics import NO_ANSWER, count_labels, score, strings
from featurestore.store import Store, Version
from featurestore.util.joins import examples, positions_of

REVISION = 2  # raised when our own code changes what would be fitted or predicted
SCORING = 1  # and this when it scores the same predictions differently; trained adapters then stay valid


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
    copied: np.ndarray | None = None,
    val: ValAnswers | None = None,
    **facts: Any,
) -> Run:
    """Score labels that were predicted for some rows of a split, and save the run.

    "" is no answer, and counts as a miss. Unlabelled rows are not scored. `facts` are further fields of `Run`;
    `setup` and `classifier` are needed. `copied` marks the rows that show just what a train row shows.
    """
    rows, kept = _labelled(dataset, split, strings(ids), strings(predicted), probabilities)
    record = facts | _scores(rows) | {"test_split": split, "classes": list(classes or dataset.classes)}
    if copied is not None:
        record |= _without_copies(rows, copied[kept])
    record["key"] = facts.get("key") and _as_saved(facts["key"])
    record["baseline"] = _baseline(dataset, facts.get("train_split") or "train", rows.labels)
    # JSON has no NaN or infinity, and a diverged probe's curves do.
    record = json.loads(json.dumps(record, default=repr), parse_constant=lambda _: None)
    files = {**(files or {}), PREDICTIONS: pack(vars(rows))}
    if val:
        files[VAL] = pack(vars(val))
    read = {"dataset": dataset.name, "dataset_version": dataset.version, "versions": [each.path for each in versions]}
    unsaved = Run(**record, **read, id=None, store=store, file=files.__getitem__)  # type: ignore[arg-type]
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


def uncertainty(rows: Predictions) -> dict[str, Any]:
    """The fields of a run that depend on how its rows are grouped."""
    n_groups = int(group_numbers(rows.groups, len(rows.ids)).max()) + 1
    return {"interval": list(interval(rows.labels, rows.predicted, rows.groups)), "n_groups": n_groups}


def _as_saved(key: str) -> str:
    return f"{key}-{SCORING}"


def _labelled(
    dataset: Dataset, split: str, ids: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray | None
) -> tuple[Predictions, np.ndarray]:
    """The rows that have a label, and which of the given ones those are."""
    rows = dataset.rows(split)
    positions = positions_of(ids, rows.ids)
    if (positions < 0).any():
        raise InputError(f"The {split} split has no row {examples(ids[positions < 0])}.")
    if not (kept := rows.labels[positions] != "").any():
        raise InputError(f"No {split} row has a label to score against. Choose a labelled split.")
    positions = positions[kept]
    shares = None if probabilities is None else probabilities[kept]
    groups = groups_of(dataset, split, positions)
    return Predictions(ids[kept], strings(rows.labels[positions]), predicted[kept], groups, shares), kept


def _scores(rows: Predictions) -> dict[str, Any]:
    answered = rows.predicted != NO_ANSWER
    scores = {"n_test": len(answered), "n_answered": int(answered.sum()), **vars(score(rows.labels, rows.predicted))}
    if answered.any() and not answered.all():
        scores["answered_macro_f1"] = score(rows.labels[answered], rows.predicted[answered]).macro_f1
    return scores | uncertainty(rows)


def _without_copies(rows: Predictions, copied: np.ndarray) -> dict[str, Any]:
    found: dict[str, Any] = {"n_copies": int(copied.sum())}
    if copied.any() and not copied.all():
        truth = rows.labels[~copied]
        predicted = rows.predicted[~copied]
        bounds = interval(truth, predicted, None if rows.groups is None else rows.groups[~copied])
        found["without_copies"] = {"macro_f1": score(truth, predicted).macro_f1, "interval": bounds}
    return found


def _baseline(dataset: Dataset, train: str, truth: np.ndarray) -> dict[str, Any]:
    counts = dataset.label_counts(train) if train in dataset.splits else {}
    counts.pop("", None)
    counts = counts or count_labels(truth)
    label = max(sorted(counts), key=counts.__getitem__)
    scores = score(truth, np.repeat(strings([label]), len(truth)))
    return {"label": label, "macro_f1": scores.macro_f1, "accuracy": scores.accuracy, "f1": scores.f1}
