"""The protocol that every classifier goes through: fit on train, choose on val, score test once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from featurestore.datasets.tasks import as_numbers
from featurestore.evaluation.cell_notes import cell_notes
from featurestore.evaluation.fitting import Labelled, Learner, Model
from featurestore.evaluation.groups import groups_of
from featurestore.evaluation.leaks import Side, copies, overlap
from featurestore.evaluation.outcome import Fit, Outcome, in_common
from featurestore.evaluation.questions import shots
from featurestore.evaluation.questions.question import PLAIN, Question
from featurestore.evaluation.runs.arrays import WEIGHTS, pack
from featurestore.evaluation.runs.run import Run
from featurestore.evaluation.runs.saving import find_run, run_key, save_predictions
from featurestore.evaluation.setup_rows import setup_rows
from featurestore.evaluation.setups import Joined, Setup, count_truncated
from featurestore.probes.classifier import Classifier, Settings
from featurestore.probes.inputs.blocks import Cosine
from featurestore.scores.answers import Answers
from featurestore.scores.catalog import measure_all
from featurestore.scores.draws import mean_interval, mean_scores, scores_by_draw
from featurestore.scores.metrics import describe_counts
from featurestore.scores.score import Score
from featurestore.scores.targets import Target
from featurestore.util.arrays.strings import as_objects
from featurestore.util.names import parts_of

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
    question: Question = PLAIN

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
        return self.classifier.options | own | self.question.options


class _Data(NamedTuple):
    """The rows of a run, with their vectors read."""

    train: Labelled
    val: Labelled | None
    test: Labelled | None


class PlannedRun:
    """One method on one setup. Making it checks the setup and reads no vectors."""

    def __init__(self, setup: Setup, method: Method) -> None:
        self.setup = setup
        self.method = method
        self.reads_tokens = method.classifier.kind == "attention"
        setup.check_views(self.reads_tokens)
        self.rows = setup_rows(setup, method.target, method.seed, method.question)
        self.folds = self.rows.folds
        self.splits = [split for rows in self.rows.used for split in parts_of(rows.split)]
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
        columns = [*self.setup.table_columns, *self.method.question.columns]
        return run_key(self.setup.dataset, self.splits, what, columns)

    def earlier_run(self) -> Run | None:
        return find_run(self.setup.store, self.key)

    def run(self) -> Run:
        method = self.method
        val = self._read(self.rows.val) if self.rows.val else None
        test = self._read(self.rows.test) if self.rows.test else None
        data = _Data(self._read(self.rows.train), val, test)
        outcomes = self._each_draw(data)
        checks: dict[str, Any] = {"baseline": self._cosine_baseline(data.test or data.train)}
        if method.seeds > 1:
            checks["seeds"] = self._over_seeds(outcomes[0], data)
        if method.control:
            checks["control"] = self._control(data)
        final = outcomes[0].last if data.test else self._fit(data, method.seed)
        return self._save(outcomes, final, checks)

    def _read(self, rows: Joined) -> Labelled:
        return Labelled(rows.tokens() if self.reads_tokens else rows.vectors(), as_objects(rows.labels), rows.cells)

    def _each_draw(self, data: _Data) -> list[Outcome]:
        """An outcome for each few-shot draw, or else a single one."""
        return [self._attempt(data, self.method.seed, draw=draw) for draw in range(self.method.question.draws)]

    def _attempt(self, data: _Data, seed: int, settings: Sequence[Settings] = (), draw: int = 0) -> Outcome:
        """Fit and predict once, or once per fold. `settings` has those to use in each fit, if they are chosen."""
        pinned = iter(settings)
        outcome = Outcome(len(self.scored), self.classes)
        if data.test:
            outcome.add(self._fit(data, seed, None, next(pinned, None), draw), np.arange(len(self.scored)), data.test)
            return outcome
        for fold in np.unique(self.folds.numbers).tolist():
            scored = np.flatnonzero(self.folds.numbers == fold)
            outcome.add(self._fit(data, seed, fold, next(pinned, None), draw), scored, data.train.take(scored))
        return outcome

    def _fit(
        self, data: _Data, seed: int, fold: int | None = None, settings: Settings | None = None, draw: int = 0
    ) -> Fit:
        """Fit on train, or on all of it but one fold."""
        train = data.train
        rows = np.arange(len(train.labels)) if fold is None else np.flatnonzero(self.folds.numbers != fold)
        if self.method.question.shots:
            return self._fit_on_draw(train, rows, draw)
        if data.val:
            return Fit(self.learner.fit(train, data.val, seed, settings), rows, np.arange(len(data.val.labels)))
        held = self.folds.held_out(train.labels, rows, -1 if fold is None else fold)
        rest = train if fold is None else train.take(rows)
        return Fit(self.learner.fit(rest, held, seed, settings), rows, rows[held])

    def _fit_on_draw(self, train: Labelled, among: np.ndarray, draw: int) -> Fit:
        """Fit on a few rows. Their scaling and settings come from those rows alone."""
        method = self.method
        task = method.target.task
        assert method.question.shots
        ids = self.rows.train.ids[among]
        rows = among[shots.draw(task, ids, train.labels[among], method.question.shots, (method.seed, draw))]
        few = train.take(rows)
        held = shots.held_within(task, few.labels, self.folds.groups[rows])
        if held.any():
            return Fit(self.learner.fit(few, held, method.seed + draw), rows, rows[held])
        return Fit(self.learner.fit_alone(few, method.seed + draw), rows, rows[held])

    def _answers(self, outcomes: Sequence[Outcome]) -> list[Answers]:
        return self.method.target.answers(self.scored.labels, *(outcome.outputs for outcome in outcomes))

    def _over_seeds(self, first: Outcome, data: _Data) -> dict[str, Any]:
        """Each score of the winning settings, fitted with each seed."""
        method = self.method
        seeds = list(range(method.seed, method.seed + method.seeds))
        outcomes = [first, *(self._attempt(data, seed, first.settings) for seed in seeds[1:])]
        return {"seeds": seeds} | scores_by_draw(self._answers(outcomes), method.target)

    def _control(self, data: _Data) -> dict[str, Any]:
        """The whole procedure on shuffled train and val labels, scored against the true ones."""
        shuffle = np.random.default_rng(self.method.seed).permutation
        train = replace(data.train, labels=shuffle(data.train.labels))
        val = data.val and replace(data.val, labels=shuffle(data.val.labels))
        draws = self._answers(self._each_draw(_Data(train, val, data.test)))
        groups = groups_of(self.setup.dataset, self.scored.split, self.scored.positions)
        return {**mean_scores(draws, self.method.target), "interval": mean_interval(self.method.score, draws, groups)}

    def _save(self, outcomes: Sequence[Outcome], fit: Fit, checks: dict[str, Any]) -> Run:
        rows = self.rows
        dataset = self.setup.dataset
        question = self.method.question
        first = outcomes[0]
        final = fit.model
        val = rows.val or rows.train
        val_scores = in_common([each.scores for outcome in outcomes for each in outcome.validations])
        warnings = [warning for outcome in outcomes for warning in outcome.warnings]
        sides = self._sides(outcomes)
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
            predicted=first.predicted,
            probabilities=first.probabilities,
            more_draws=[outcome.outputs for outcome in outcomes[1:]],
            shots=question.shots,
            by=question.by,
            train_labels=rows.train.labels if question.where or question.cv else None,
            classes=self.classes.tolist(),
            versions=self.setup.versions(self.splits),
            files={WEIGHTS: pack(self._weights(fit))},
            copied=self._copies(sides),
            # Each draw holds out other rows, so only their scores are kept.
            val=None if question.shots else first.val_answers(val),
            val_split=None if question.shots else val.split,
            val_scores={name: float(np.mean(values)) for name, values in val_scores.items()},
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
            overlap=overlap(dataset, self.setup.columns, ((learnt, held) for _, learnt, held in sides)),
            notes=[*rows.notes, *self._row_notes(), *dict.fromkeys([*warnings, *final.fitted.warnings])],
            **checks,
        )

    def _weights(self, fit: Fit) -> dict[str, np.ndarray]:
        final = fit.model
        weights = {f"model.{name}": each for name, each in final.fitted.weights.items()}
        if not weights:  # it is fitted again when it is next needed
            labels = self.rows.train.labels[fit.train_rows]
            truth, _ = self.method.target.encode(labels, labels[:1])
            weights = {"train.ids": self.rows.train.ids[fit.train_rows], "train.labels": truth}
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

    def _sides(self, outcomes: Sequence[Outcome]) -> list[tuple[np.ndarray, Side, Side]]:
        """For each fold: which of the scored rows it scores, the rows that any draw learns from, and those scored."""
        train = self.rows.train
        sides = []
        for draws in zip(*(outcome.sides for outcome in outcomes), strict=True):
            learnt = np.unique(np.concatenate([rows for rows, _ in draws]))
            _, scored = draws[0]
            held = (self.scored.split, self.scored.positions[scored])
            sides.append((scored, (train.split, train.positions[learnt]), held))
        return sides

    def _copies(self, sides: Sequence[tuple[np.ndarray, Side, Side]]) -> np.ndarray:
        copied = np.zeros(len(self.scored), bool)
        for rows, learnt, held in sides:
            copied[rows] = copies(self.setup.dataset, self.setup.columns, learnt, held)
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
            yield f"Text was truncated to fit the model in {truncated}. See `fstore materialize --long windows`."
        yield from cell_notes(self.method.target.task, used[0], used[1:])
        question = self.method.question
        if question.shots and (note := shots.shortage(self.method.target.task, used[0].labels, question.shots)):
            yield note
        if question.shots and question.draws == 1:
            yield "The interval of a single draw leaves out the luck of the draw. Raise --draws."
        classes_of = self.method.target.classes
        for rows in used[1:]:
            if missing := _missing(classes_of(rows.labels), self.classes):
                yield f"Train has no row labelled {missing}, so such {rows.split} rows are always missed."
        if missing := _missing(self.classes, classes_of(self.scored.labels)):
            yield f"No {self.scored.split} row is labelled {missing}. Its F1 counts as 0 if it is predicted."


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
