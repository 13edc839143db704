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
from featurestore.evaluation.questions.slices import cells_of, slice_scores
from featurestore.evaluation.runs.arrays import DRAWS, PREDICTIONS, VAL, Predictions, ValAnswers, pack
from featurestore.evaluation.runs.rescoring import spread
from featurestore.evaluation.runs.run import Run, from_record, load_run
from featurestore.scores.catalog import measure_all, resolve_score
from featurestore.scores.draws import Draws, mean_interval, mean_scores, scores_by_draw
from featurestore.scores.intervals import group_numbers
from featurestore.scores.metrics import NO_ANSWER
from featurestore.scores.score import Score
from featurestore.scores.targets import CLASSES, Outputs, Target
from featurestore.store import Store, Version
from featurestore.util.arrays.joins import examples, positions_of
from featurestore.util.arrays.strings import as_objects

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
    target: Target = CLASSES,
    score: Score | None = None,
    more_draws: Sequence[Outputs] = (),
    by: Sequence[str] = (),
    train_labels: np.ndarray | None = None,
    **facts: Any,
) -> Run:
    """Score labels that were predicted for some rows of a split, and save the run.

    "" is no answer, and counts as a miss. Unlabelled rows are not scored. `facts` are further fields of `Run`;
    `setup` and `classifier` are needed. `copied` marks the rows that show just what a train row shows.
    `val` gives the val scores, unless `facts` have them. `more_draws` are the outputs of further few-shot draws for
    the same rows: the scores are then means. `by` names the columns to slice by. `train_labels` are those that the
    baseline learns from, if not all of train's.
    """
    score = score or resolve_score(None, target)
    classes = list(dataset.classes if classes is None else classes)
    rows, kept = _labelled(dataset, split, as_objects(ids), as_objects(predicted), probabilities)
    outputs = [Outputs(rows.predicted, rows.probabilities, classes), *(_of_rows(each, kept) for each in more_draws)]
    draws = target.answers(rows.labels, *outputs)
    record = facts | _scores(rows, draws, target, score) | {"test_split": split, "classes": classes}
    record["slices"] = slice_scores(cells_of(dataset, split, rows.ids, by), draws, rows.groups, target, score)
    if copied is not None:
        record |= _without_copies(draws, rows.groups, copied[kept], target, score)
    record["key"] = facts.get("key") and _as_saved(facts["key"])
    if train_labels is None:
        train = facts.get("train_split") or "train"
        train_labels = dataset.rows(train).labels if train in dataset.splits else rows.labels
    record["baseline"] = _baseline(train_labels, rows.labels, target)
    record["baseline"] |= facts.get("baseline", {})
    record["seeds"] = spread(facts.get("seeds"), score)
    files = {**(files or {}), PREDICTIONS: pack(vars(rows))}
    if more_draws:
        record["draws"] = spread({"draws": len(draws), **scores_by_draw(draws, target)}, score)
        record["f1"] = _mean_f1(rows.labels, outputs, target)
        files[DRAWS] = _packed_draws(outputs[1:], score)
    if val:
        files[VAL] = pack(vars(val))
        if "val_scores" not in record:
            [val_answers] = target.answers(val.labels, Outputs(val.predicted, val.probabilities, classes))
            record["val_scores"] = measure_all(val_answers, target)
    # JSON has no NaN or infinity, and a diverged probe's curves do.
    record = json.loads(json.dumps(record, default=repr), parse_constant=lambda _: None)
    record |= {"id": None, "dataset": dataset.name, "dataset_version": dataset.version}
    unsaved = from_record(store, record | {"versions": [each.path for each in versions]}, files.__getitem__)
    try:
        return load_run(store, store.runs.save(unsaved.to_record(), files, dataset=dataset, versions=versions))
    except StorageError as error:
        return replace(unsaved, notes=[*unsaved.notes, f"The run is not saved: {error}"])


def run_key(dataset: Dataset, splits: Sequence[str], what: object, columns: Sequence[str] = ()) -> str:
    """A digest of the splits' ids, labels, groups, contents and other `columns`, and of `what`, which is any JSON."""
    key = xxh3_128(json.dumps([REVISION, dataset.name, list(splits), what], sort_keys=True, default=repr).encode())
    for split in splits:
        for column in vars(dataset.rows(split)).values():
            key.update(json.dumps(None if column is None else column.tolist()).encode())
        for name in (*dataset.text_columns, *dataset.image_columns):
            key.update(dataset.cell_digests(name, split).tobytes())
        for name in columns:
            key.update(json.dumps(dataset.column(name, split).tolist()).encode())
    return key.hexdigest()


def find_run(store: Store, key: str) -> Run | None:
    """The newest run that was saved under a key."""
    found = (each for each in reversed(store.runs.list()) if each.get("key") == _as_saved(key))
    return next((from_record(store, each) for each in found), None)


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
    kept = rows.labels[positions] != ""
    if not kept.any():
        raise InputError(f"No {split} row has a label to score against. Choose a labelled split.")
    positions = positions[kept]
    shares = None if probabilities is None else probabilities[kept]
    groups = groups_of(dataset, split, positions)
    return Predictions(ids[kept], as_objects(rows.labels[positions]), predicted[kept], groups, shares), kept


def _of_rows(outputs: Outputs, kept: np.ndarray) -> Outputs:
    probabilities = None if outputs.probabilities is None else outputs.probabilities[kept]
    return Outputs(outputs.predicted[kept], probabilities, outputs.classes)


def _packed_draws(draws: Sequence[Outputs], score: Score) -> bytes:
    """Probabilities are many, so they are kept only for a score that needs them."""
    arrays: dict[str, np.ndarray | None] = {}
    for number, outputs in enumerate(draws, 1):
        arrays[f"predicted.{number}"] = outputs.predicted
        arrays[f"probabilities.{number}"] = outputs.probabilities if score.needs_probabilities else None
    return pack(arrays)


def _mean_f1(labels: np.ndarray, draws: Sequence[Outputs], target: Target) -> dict[str, float]:
    found = [target.breakdown(labels, outputs.predicted).get("f1", {}) for outputs in draws]
    names = sorted({name for f1 in found for name in f1})
    return {name: float(np.mean([f1.get(name, 0) for f1 in found])) for name in names}


def _scores(rows: Predictions, draws: Draws, target: Target, score: Score) -> dict[str, Any]:
    """The fields of a run that follow from its test rows."""
    for answers in draws:
        score.require(answers)
    answered = rows.predicted != NO_ANSWER
    found = {
        "task": target.task,
        "score": score.name,
        "scores": mean_scores(draws, target),
        "interval": mean_interval(score, draws, rows.groups),
        "n_test": len(answers),
        "n_answered": int(answered.sum()),
        "n_groups": int(group_numbers(rows.groups, len(answers)).max()) + 1,
        **target.breakdown(rows.labels, rows.predicted),
    }
    if answered.any() and not answered.all():
        found["answered_scores"] = measure_all(draws[0].where(answered), target)
    return found


def _without_copies(
    draws: Draws, groups: np.ndarray | None, copied: np.ndarray, target: Target, score: Score
) -> dict[str, Any]:
    found: dict[str, Any] = {"n_copies": int(copied.sum())}
    if copied.any() and not copied.all():
        others = [answers.where(~copied) for answers in draws]
        bounds = mean_interval(score, others, None if groups is None else groups[~copied])
        found["without_copies"] = {**mean_scores(others, target), "interval": bounds}
    return found


def _baseline(known: np.ndarray, labels: np.ndarray, target: Target) -> dict[str, Any]:
    """The scores of always giving train's best blind answer, or without train the test's."""
    known = known[known != ""]
    label = target.majority(known if len(known) else labels)
    predicted = np.repeat(as_objects([label]), len(labels))
    [answers] = target.answers(labels, Outputs(predicted))
    return {"label": label, **measure_all(answers, target), "f1": target.breakdown(labels, predicted).get("f1", {})}
