"""The protocol that every classifier goes through: fit on train, choose on val, score test once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from featurestore.datasets.tasks import as_numbers
from featurestore.evaluation.fitting import Labelled, Learner, Model, Validation
from featurestore.evaluation.groups import groups_of
from featurestore.evaluation.leaks import Side, copies, overlap
from featurestore.evaluation.runs.arrays import WEIGHTS, ValAnswers, pack
from featurestore.evaluation.runs.run import Run
from featurestore.evaluation.runs.saving import find_run, run_key, save_predictions
from featurestore.evaluation.setup_rows import setup_rows
from featurestore.evaluation.setups import Joined, Setup, count_truncated
from featurestore.probes.classifier import Classifier, Settings
from featurestore.probes.inputs.blocks import Cosine
from featurestore.scores.answers import Answers
from featurestore.scores.catalog import measure_all
from featurestore.scores.metrics import describe_counts
from featurestore.scores.score import Score
from featurestore.scores.targets import Outputs, Target
from featurestore.util.joins import positions_of
from featurestore.util.strings import as_objects

REVISION = 1  # raised when the protocol changes what would be fitted; answers of generative models then stay valid
NAMED_LABELS = 5


@dataclass(frozen=True)
class Method:
    """A classifier, and all else that decides its result on a setup."""

    classifier: Classifier
    target: Target
    score: Score
    standardize: bool = False
    seed: int = 0
    seeds: int = 1
    control: bool = False
    target_column: str | None = None  # if the labels are not the dataset's own

    @property
    def options(self) -> Settings:
        """As a run records them. They are part of its key, so the default score and task go unnamed."""
        own = {name: getattr(self, name) for name in ("standardize", "seed", "seeds", "control")}
        if self.score.name != self.target.default_score:
            own["score"] = self.score.name
        if self.target.task != "classes":
            own["task"] = self.target.task
        if self.target_column:
            own["target"] = self.target_column
        return self.classifier.options | own


class _Outcome:
    """What one fit, or one per fold, gave. It keeps the last model alone, since a model may hold all its rows."""

    last: Model

    def __init__(self, rows: int, classes: np.ndarray) -> None:
        self.classes = classes
        self.predicted = np.empty(rows, object)
        self.probabilities = np.zeros((rows, len(classes))) if len(classes) else None
        self.settings: list[Settings] = []
        self.warnings: list[str] = []
        self.val_rows: list[np.ndarray] = []
        self.validations: list[Validation] = []

    def add(self, model: Model, rows: np.ndarray, scored: Labelled, val_rows: np.ndarray) -> None:
        outputs = model.outputs(scored.vectors, scored.cells)
        self.predicted[rows] = outputs.predicted
        if self.probabilities is not None:
            self.probabilities[rows] = self._in_columns(outputs)
        if model.validation:
            self.val_rows.append(val_rows)
            self.validations.append(model.validation)
        self.settings.append(model.fitted.settings)
        self.warnings += model.fitted.warnings
        self.last = model

    @property
    def outputs(self) -> Outputs:
        return Outputs(self.predicted, self.probabilities, self.classes)

    @property
    def val_scores(self) -> dict[str, float]:
        """The mean over the fits."""
        scores = [each.scores for each in self.validations]
        return {name: float(np.mean([each[name] for each in scores])) for name in _common(scores)}

    def val_answers(self, source: Joined) -> ValAnswers:
        """The answers on val. A row that stood in for val in two folds counts once."""
        rows, firsts = np.unique(np.concatenate(self.val_rows), return_index=True)
        predicted = np.concatenate([each.outputs.predicted for each in self.validations])
        losses = np.concatenate([each.losses for each in self.validations])
        probabilities = None
        if self.probabilities is not None:
            columns = [self._in_columns(each.outputs) for each in self.validations]
            probabilities = np.concatenate(columns, dtype=np.float32)[firsts]
        return ValAnswers(source.ids[rows], source.labels[rows], predicted[firsts], losses[firsts], probabilities)

    def _in_columns(self, outputs: Outputs) -> np.ndarray:
        """One fit's probabilities, with a column for every class. A fold's train rows may miss some."""
        probabilities = np.zeros((len(outputs.predicted), len(self.classes)))
        probabilities[:, positions_of(as_objects(outputs.classes), self.classes)] = outputs.probabilities
        return probabilities


class PlannedRun:
    """One method on one setup. Making it checks the setup and reads no vectors."""

    def __init__(self, setup: Setup, method: Method) -> None:
        self.setup = setup
        self.method = method
        self.rows = setup_rows(setup, method.target, method.seed)
        self.folds = self.rows.folds
        self.splits = [rows.split for rows in self.rows.used]
        self.features = setup.describe(self.splits)
        self.scored = self.rows.test or self.rows.train
        self.classes = method.target.classes(self.rows.train.labels)
        self.layout = setup.layout(self.splits[0])
        widths = self.layout.feature_widths
        blocks = self.layout.blocks
        self.learner = Learner(method.classifier, method.standardize, widths, method.target, method.score, blocks)

    @cached_property
    def key(self) -> str:
        what = [REVISION, self.setup.name, self.method.classifier.name, self.method.options, self.features]
        return run_key(self.setup.dataset, self.splits, what, self.setup.table_columns)

    def earlier_run(self) -> Run | None:
        return find_run(self.setup.store, self.key)

    def run(self) -> Run:
        method = self.method
        train = _read(self.rows.train)
        val = _read(self.rows.val) if self.rows.val else None
        test = _read(self.rows.test) if self.rows.test else None
        outcome = self._attempt(train, val, test, method.seed)
        checks: dict[str, Any] = {}
        if method.seeds > 1:
            checks["seeds"] = self._over_seeds(outcome, train, val, test)
        if method.control:
            checks["control"] = self._control(train, val, test)
        checks["baseline"] = self._cosine_baseline(test or train)
        final = outcome.last if test else self.learner.fit(train, self.folds.held_out(), method.seed)
        return self._save(outcome, final, checks)

    def _attempt(
        self, train: Labelled, val: Labelled | None, test: Labelled | None, seed: int, settings: Sequence[Settings] = ()
    ) -> _Outcome:
        """Fit and predict once, or once per fold. `settings` has those to use in each fit, if they are chosen."""
        pinned = iter(settings)
        outcome = _Outcome(len(self.scored), self.classes)
        if test:
            choosing = val or self.folds.held_out(train.labels)
            val_rows = np.arange(len(choosing.labels)) if isinstance(choosing, Labelled) else np.flatnonzero(choosing)
            model = self.learner.fit(train, choosing, seed, next(pinned, None))
            outcome.add(model, np.arange(len(self.scored)), test, val_rows)
            return outcome
        for fold, scored in self._each_fold():
            rest = np.flatnonzero(~scored)
            held = self.folds.held_out(train.labels, rest, fold)
            model = self.learner.fit(train.where(~scored), held, seed, next(pinned, None))
            outcome.add(model, np.flatnonzero(scored), train.where(scored), rest[held])
        return outcome

    def _each_fold(self) -> Iterator[tuple[int, np.ndarray]]:
        numbers = self.folds.numbers
        return ((fold, numbers == fold) for fold in np.unique(numbers).tolist())

    def _answers(self, outcome: _Outcome) -> Answers:
        return self.method.target.answers(self.scored.labels, outcome.outputs)[0]

    def _over_seeds(
        self, first: _Outcome, train: Labelled, val: Labelled | None, test: Labelled | None
    ) -> dict[str, Any]:
        """Each score of the winning settings, fitted with each seed."""
        method = self.method
        seeds = list(range(method.seed, method.seed + method.seeds))
        scores = [measure_all(self._answers(first), method.target)]
        for seed in seeds[1:]:
            repeat = self._attempt(train, val, test, seed, first.settings)
            scores.append(measure_all(self._answers(repeat), method.target))
        return {"seeds": seeds} | {name: [each[name] for each in scores] for name in _common(scores)}

    def _control(self, train: Labelled, val: Labelled | None, test: Labelled | None) -> dict[str, Any]:
        """The whole procedure on shuffled train and val labels, scored against the true ones."""
        shuffle = np.random.default_rng(self.method.seed).permutation
        train = replace(train, labels=shuffle(train.labels))
        if val:
            val = replace(val, labels=shuffle(val.labels))
        answers = self._answers(self._attempt(train, val, test, self.method.seed))
        groups = groups_of(self.setup.dataset, self.scored.split, self.scored.positions)
        return {**measure_all(answers, self.method.target), "interval": self.method.score.interval(answers, groups)}

    def _save(self, outcome: _Outcome, final: Model, checks: dict[str, Any]) -> Run:
        rows = self.rows
        dataset = self.setup.dataset
        val = rows.val or rows.train
        return save_predictions(
            self.setup.store,
            dataset,
            kind=self.method.classifier.kind,
            target=self.method.target,
            target_column=self.method.target_column,
            score=self.method.score,
            setup=self.setup.name,
            classifier=self.method.classifier.name,
            split=self.scored.split,
            ids=self.scored.ids,
            predicted=outcome.outputs.predicted,
            probabilities=outcome.probabilities,
            classes=self.classes.tolist(),
            versions=self.setup.versions(self.splits),
            files={WEIGHTS: pack(self._weights(final))},
            copied=self._copies(),
            val=outcome.val_answers(val),
            val_split=val.split,
            val_scores=outcome.val_scores,
            n_cut=count_truncated(self.scored.selections),
            key=self.key,
            features=self.features,
            precision="+".join(dict.fromkeys(str(each["precision"]) for each in self.features)) or None,
            protocol=rows.protocol,
            train_split=rows.train.split,
            options=self.method.options,
            settings=final.fitted.settings,
            thresholds=_thresholds(final),
            candidates=final.fitted.candidates,
            curves=final.fitted.curves,
            n_train=final.n_train,
            n_val=final.n_val,
            left_out=self._skipped,
            overlap=overlap(dataset, self.setup.columns, ((fit, held) for _, fit, held in self._sides())),
            notes=[*rows.notes, *self._row_notes(), *dict.fromkeys([*outcome.warnings, *final.fitted.warnings])],
            **checks,
        )

    def _weights(self, final: Model) -> dict[str, np.ndarray]:
        weights = {f"model.{name}": each for name, each in final.fitted.weights.items()}
        if not weights:  # it is fitted again when it is next needed
            train = self.rows.train
            truth, _ = self.method.target.encode(train.labels, train.labels[:1])
            weights = {"train.ids": train.ids, "train.labels": truth}
        return weights | final.transform.to_arrays()

    def _cosine_baseline(self, scored: Labelled) -> dict[str, Any]:
        """For a number that a pair's likeness may explain: how well the first pair's cosine does, with no training."""
        pair = next((block for block in self.layout.blocks if isinstance(block, Cosine)), None)
        if pair is None or self.method.target.task != "regression":
            return {}
        cosines = pair(self.layout.split(scored.vectors), {})[:, 0]
        scores = measure_all(Answers(as_numbers(scored.labels), cosines), self.method.target)
        # A cosine is not on the labels' scale, so only correlations mean anything.
        correlations = {name: scores[name] for name in ("spearman", "pearson") if name in scores}
        return {"cosine": {"pair": str(self.setup.pairs[0]), **correlations}}

    def _sides(self) -> Iterator[tuple[np.ndarray | slice, Side, Side]]:
        """For each fit: which of the scored rows it scores, the rows that it learns from, and those scored rows."""
        train = self.rows.train
        if test := self.rows.test:
            yield slice(None), (train.split, train.positions), (test.split, test.positions)
            return
        for _, held in self._each_fold():
            yield held, (train.split, train.positions[~held]), (train.split, train.positions[held])

    def _copies(self) -> np.ndarray:
        copied = np.zeros(len(self.scored), bool)
        for rows, fit, held in self._sides():
            copied[rows] = copies(self.setup.dataset, self.setup.columns, fit, held)
        return copied

    @cached_property
    def _skipped(self) -> dict[str, dict[str, int]]:
        """By split and then by class. Numbers and sets are too many to list."""
        skipped = {rows.split: rows.skipped for rows in self.rows.used if rows.skipped}
        if self.method.target.task == "classes":
            return skipped
        return {split: _labelled_or_not(counts) for split, counts in skipped.items()}

    def _row_notes(self) -> Iterator[str]:
        used = self.rows.used
        skipped = [f"{split} {describe_counts(counts)}" for split, counts in self._skipped.items()]
        if skipped:
            yield f"Rows skipped for a missing vector or label: {'; '.join(skipped)}."
        counts = [(rows, count_truncated(rows.selections)) for rows in used]
        truncated = ", ".join(f"{count:,} of {len(rows):,} {rows.split} rows" for rows, count in counts if count)
        if truncated:
            yield f"Text was truncated to fit the model in {truncated}. See `fstore materialize --max-tokens`."
        classes_of = self.method.target.classes
        for rows in used[1:]:
            if missing := _missing(classes_of(rows.labels), self.classes):
                yield f"Train has no row labelled {missing}, so such {rows.split} rows are always missed."
        if missing := _missing(self.classes, classes_of(self.scored.labels)):
            yield f"No {self.scored.split} row is labelled {missing}. Its F1 counts as 0 if it is predicted."


def _read(rows: Joined) -> Labelled:
    return Labelled(rows.vectors(), as_objects(rows.labels), rows.cells)


def _common(scores: Sequence[dict[str, float]]) -> list[str]:
    """The names of the scores that every fit has."""
    return [name for name in scores[0] if all(name in each for each in scores)]


def _thresholds(model: Model) -> dict[str, float]:
    if model.thresholds is None:
        return {}
    return dict(zip(model.classes.tolist(), model.thresholds.tolist(), strict=True))


def _labelled_or_not(counts: dict[str, int]) -> dict[str, int]:
    merged = Counter[str]()
    for label, count in counts.items():
        merged["labelled" if label else ""] += count
    return dict(merged)


def _missing(labels: np.ndarray, among: np.ndarray) -> str:
    """The labels that are not among some others, for a message."""
    missing = sorted(set(labels.tolist()) - set(among.tolist()))
    named = [repr(label) for label in missing[:NAMED_LABELS]]
    if len(missing) > NAMED_LABELS:
        named.append(f"{len(missing) - NAMED_LABELS:,} more")
    return " or ".join(named)
