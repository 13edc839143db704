"""Running a run's own rows through its package, to compare their vectors and answers."""

from contextlib import suppress
from typing import Any

import numpy as np

from featurestore.engine.onnx import gate
from featurestore.errors import InputError, ModelError, NotFoundError, warn
from featurestore.evaluation.runs.arrays import VAL, ValAnswers
from featurestore.evaluation.runs.run import Run
from featurestore.evaluation.runs.saved_classifier import pinned_selection
from featurestore.scores.targets import Outputs
from featurestore.serving.models.model import ResidentModel
from featurestore.serving.models.vectors import Inputs, VectorModel, comparable
from featurestore.serving.packages.manifest import Replay
from featurestore.serving.rows import WINDOW, table_rows
from featurestore.store import Selection
from featurestore.util.arrays.joins import positions_of
from featurestore.util.arrays.strings import as_objects
from featurestore.util.arrays.tokens import as_column, is_token_view
from featurestore.util.progress import progress_bar

COMPARED_VECTORS = 4096  # of each feature; answers are compared on every row
# The largest `Replay.gap` that rounding explains, by the precision whose bar the gate holds vectors to.
GAPS = {"fp32": 0.002, "fp16": 0.02, "int8": 0.1}
NOTABLE_LOSS = 0.01  # of the val score's size


def bar_for(*precisions: str) -> str:
    """The gate's precision that vectors computed in any of these can be held to."""
    if set(precisions) <= {"fp32"}:
        return "fp32"
    return "fp16" if set(precisions) <= {"fp32", "fp16"} else "int8"


def replay_test(model: VectorModel, run: Run, bars: dict[str, str]) -> Replay:
    """Refuse a package that disagrees with the run on its test rows. `bars` has each encoder's `bar_for`."""
    rows = run.predictions
    replayed = _Replayed(model, run, run.test_split, rows.ids)
    for place, feature in enumerate(model.features):
        verdict = replayed.verdict(place, bars.get(feature.encoder or "", "fp32"))
        if verdict and not verdict.passed:
            raise _disagreement(run, f"the vectors of {feature.name} have a {str(verdict).partition(';')[0]}")
    # Each fold had a classifier of its own, so the saved one is compared on the stored vectors.
    theirs = replayed.from_stored() if run.options.get("cv") else run.outputs(rows, replayed.kept)
    return _within(_compared(run, rows.labels[replayed.kept], theirs, replayed.outputs), run, bar_for(*bars.values()))


def replay_answers(model: ResidentModel, run: Run, bar: str) -> Replay:
    """`replay_test` for a generative run, which has answers and no vectors."""
    rows = run.predictions
    table = run.store.dataset(run.dataset, run.dataset_version)
    positions = positions_of(rows.ids, table.rows(run.test_split).ids)
    results = []
    with progress_bar(f"Replaying {run.test_split}", len(positions)) as progress:
        for window in table_rows(table, model.columns, run.test_split, positions):
            results.append(model.answer(window))
            progress.update(len(window))
    shares = [result.probabilities for result in results if result.probabilities is not None]
    predicted = np.concatenate([result.predicted for result in results])
    ours = Outputs(predicted, np.nan_to_num(np.concatenate(shares)) if shares else None, run.classes)
    return _within(_compared(run, rows.labels, run.outputs(rows), ours), run, bar)


def _compared(run: Run, labels: np.ndarray, theirs: Outputs, ours: Outputs, learnt: bool = False) -> Replay:
    before, after = run.target.answers(labels, theirs, ours)
    same = as_objects(ours.predicted) == as_objects(theirs.predicted)
    if run.task == "regression":
        gaps = np.abs(before.predicted - after.predicted) / (before.truth.std() or 1)
        same = gaps <= GAPS["fp32"]
    elif ours.probabilities is None or theirs.probabilities is None:
        gaps = 1.0 - same
    else:
        gaps = np.abs(ours.probabilities - theirs.probabilities).max(axis=1)
    run_score, own_score = (float(run.scorer(answers)) for answers in (before, after))
    return Replay(len(labels), int(same.sum()), float(gaps.mean()), run_score, own_score, learnt)


def _within(replay: Replay, run: Run, bar: str) -> Replay:
    if not replay.gap <= GAPS[bar]:
        changed = replay.rows - replay.same_answers
        raise _disagreement(run, f"{changed:,} of {replay.rows:,} answers change, and outputs by {replay.gap:.3g}")
    return replay


def val_rows(run: Run) -> ValAnswers:
    """The rows that chose the run's settings, which int8 must be scored on."""
    with suppress(NotFoundError):
        if run.val_split and run.n_val:
            return ValAnswers(**run.arrays(VAL))
    raise InputError(f"The run {run.id} kept no val rows to score int8 on. Fit it again, or leave out --precision.")


def replay_val(model: VectorModel, run: Run) -> Replay:
    """Score the package on val, beside the same classifier on the stored vectors."""
    rows = val_rows(run)
    replayed = _Replayed(model, run, str(run.val_split), rows.ids)
    learnt = run.val_split == run.train_split
    replay = _compared(run, rows.labels[replayed.kept], replayed.from_stored(), replayed.outputs, learnt)
    assert replay.run_score is not None and replay.package_score is not None
    loss = run.scorer.merit(replay.run_score) - run.scorer.merit(replay.package_score)
    if loss > NOTABLE_LOSS * abs(replay.run_score):
        warn(
            f"In int8, {run.scorer.title} on val goes from {replay.run_score:.3f} to {replay.package_score:.3f}. "
            "To keep it, leave out --precision."
        )
    return replay


class _Replayed:
    """What a package computes for some rows of a split."""

    def __init__(self, model: VectorModel, run: Run, split: str, ids: np.ndarray) -> None:
        self.model = model
        self.run = run
        self.ids = as_objects(ids)
        self.stored = [_stored(run, entry, split) for entry in run.features]
        self.places = [None if each is None else positions_of(self.ids, each.ids) for each in self.stored]
        self._windows: list[tuple[np.ndarray, dict[str, np.ndarray]]] = []  # the rows kept, and their cells
        self._samples: list[list[np.ndarray]] = []  # of the first windows, each feature's vectors
        table = run.store.dataset(run.dataset, run.dataset_version)
        windows = table_rows(table, model.columns, split, positions_of(self.ids, table.rows(split).ids))
        probabilities = []
        with progress_bar(f"Replaying {split}", len(ids)) as bar:
            for number, rows in enumerate(windows):
                probabilities.append(self._replay(rows, number * WINDOW + np.arange(len(rows))))
                bar.update(len(rows))
        self.kept = np.concatenate([kept for kept, _ in self._windows])
        self.outputs = model.classifier.outputs(np.concatenate(probabilities))

    def verdict(self, feature: int, bar: str) -> gate.Verdict | None:
        """The gate's verdict on a feature's vectors, unless the stored ones have been freed."""
        if self.stored[feature] is None:
            return None
        got = np.concatenate([vectors[feature] for vectors in self._samples])
        wanted = comparable(self._stored_vectors(feature, self.kept[: len(got)]))
        held = np.isfinite(wanted).all(axis=1)
        if not held.any():
            return None
        theirs = {"vectors": wanted[held]}
        return gate.judge(bar, {"test": ({"vectors": got[held]}, theirs)}, theirs)

    def from_stored(self) -> Outputs:
        """What the classifier gives for the stored vectors of the same rows."""
        probabilities = []
        for kept, cells in self._windows:
            vectors = [self._stored_vectors(feature, kept) for feature in range(len(self.stored))]
            probabilities.append(self.model.probabilities(Inputs(len(kept), vectors, cells)))
        return self.model.classifier.outputs(np.concatenate(probabilities))

    def _replay(self, rows: list[dict[str, Any]], numbers: np.ndarray) -> np.ndarray:
        for place, feature in enumerate(self.model.features):
            if feature.encoder is None:
                for row, vector in zip(rows, self._stored_vectors(place, numbers), strict=True):
                    row[feature.name] = vector if np.isfinite(vector).all() else None
        inputs, skipped = self.model.inputs(rows)
        for place, reason in skipped.items():
            # A run that does without a feature has also answered rows that no encoder can read.
            if not any(places is not None and places[numbers[place]] < 0 for places in self.places):
                raise ModelError(
                    f"The row {self.ids[numbers[place]]!r} can't be replayed: {reason}. "
                    "Put the dataset's files back as the run had them."
                )
        self._windows.append((np.delete(numbers, list(skipped)), inputs.cells))
        if numbers[0] < COMPARED_VECTORS:
            self._samples.append(list(map(comparable, inputs.vectors)))
        return self.model.probabilities(inputs)

    def _stored_vectors(self, feature: int, numbers: np.ndarray) -> np.ndarray:
        """With NaN for a row that has none."""
        selection = self.stored[feature]
        places = self.places[feature]
        if selection is None or places is None:
            name = self.model.features[feature].name
            raise NotFoundError(f"The vectors of {name} that the run read have been freed. Fit the classifier again.")
        if is_token_view(selection.view):
            read: Any = selection.subset(places[numbers]).read()
            return as_column(read.vectors, read.token_ids, read.offsets)
        vectors = np.full((len(numbers), selection.width), np.nan, np.float32)
        held = places[numbers] >= 0
        vectors[held] = selection.take(places[numbers][held])
        return vectors


def _stored(run: Run, feature: dict[str, Any], split: str) -> Selection | None:
    with suppress(NotFoundError, KeyError):
        return pinned_selection(run.store, run, feature, split)
    return None


def _disagreement(run: Run, how: str) -> ModelError:
    return ModelError(
        f"The package disagrees with the run {run.id} on its test rows, beyond its precision: {how}. It was not kept. "
        "Leave out --precision if you gave one, or else materialize with --force and fit the classifier again."
    )
