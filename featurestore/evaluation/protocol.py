"""The protocol that every classifier goes through: fit on train, choose on val, score test once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from featurestore.errors import InputError
from featurestore.evaluation.fitting import Labelled, Learner, Model
from featurestore.evaluation.folds import assign_folds, held_out, make_plan
from featurestore.evaluation.groups import groups_of, row_contents
from featurestore.evaluation.leaks import Side, copies, enough_without, overlap, stands_in
from featurestore.evaluation.runs.run import WEIGHTS, Run, ValAnswers, pack
from featurestore.evaluation.runs.saving import find_run, run_key, save_predictions
from featurestore.evaluation.setups import Joined, Setup, count_cut
from featurestore.probes.classifier import Classifier, Settings
from featurestore.scores.intervals import interval
from featurestore.scores.metrics import describe_counts, distinct, score, strings
from featurestore.util.joins import positions_of

REVISION = 1  # raised when the protocol changes what would be fitted; answers of generative models then stay valid
MAX_SEED = 2**31


@dataclass(frozen=True)
class Method:
    classifier: Classifier
    standardize: bool = False
    seed: int = 0
    seeds: int = 1
    control: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.seed < MAX_SEED or self.seeds < 1:
            raise InputError(f"--seed must be from 0 to {MAX_SEED - 1}, and --seeds 1 or more.")

    @property
    def options(self) -> Settings:
        return self.classifier.options | {
            name: getattr(self, name) for name in ("standardize", "seed", "seeds", "control")
        }


class _Outcome:
    """What one fit, or one per fold, gave. It keeps the last model alone, since a model may hold all its rows."""

    last: Model

    def __init__(self, rows: int, classes: np.ndarray) -> None:
        self.classes, self.probabilities = classes, np.zeros((rows, len(classes)))
        self.settings, self.val_scores, self.warnings = list[Settings](), list[float](), list[str]()
        self.val_answers = list[tuple[np.ndarray, np.ndarray, np.ndarray]]()  # rows, predicted labels and losses

    def add(self, model: Model, rows: np.ndarray, vectors: np.ndarray, val_rows: np.ndarray) -> None:
        self.probabilities[np.ix_(rows, positions_of(model.classes, self.classes))] = model.probabilities(vectors)
        if model.val_predicted is not None and model.val_losses is not None:
            self.val_answers.append((val_rows, model.val_predicted, model.val_losses))
        self.settings.append(model.fitted.settings)
        self.val_scores.append(model.fitted.val_macro_f1)
        self.warnings += model.fitted.warnings
        self.last = model

    @property
    def predicted(self) -> np.ndarray:
        return self.classes[self.probabilities.argmax(axis=1)]

    def on_val(self, source: Joined) -> ValAnswers:
        """A row that stood in for val in two folds counts once."""
        rows, predicted, losses = map(np.concatenate, zip(*self.val_answers, strict=True))
        rows, firsts = np.unique(rows, return_index=True)
        return ValAnswers(source.ids[rows], source.labels[rows], predicted[firsts], losses[firsts])


class Experiment:
    """One method on one setup. Making it checks the setup and reads no vectors."""

    def __init__(self, setup: Setup, method: Method) -> None:
        self.setup, self.method, self.plan = setup, method, make_plan(setup)
        self.splits = [part.split for part in self.plan.parts]
        self.features = setup.describe(self.splits)
        self.scored = self.plan.test or self.plan.train
        self.classes = distinct(self.plan.train.labels)
        self.learner = Learner(method.classifier, method.standardize, tuple(each["width"] for each in self.features))

    @cached_property
    def key(self) -> str:
        what = [REVISION, self.setup.name, self.method.classifier.name, self.method.options, self.features]
        return run_key(self.setup.dataset, self.splits, what)

    @cached_property
    def folds(self) -> np.ndarray:
        return assign_folds(self.setup.dataset, self.plan.train.split, self.method.seed)[self.plan.train.positions]

    @cached_property
    def contents(self) -> np.ndarray:
        """A digest of what each train row shows."""
        return row_contents(self.setup.dataset, self.plan.train.split, self.setup.columns)[self.plan.train.positions]

    def earlier_run(self) -> Run | None:
        return find_run(self.setup.store, self.key)

    def run(self) -> Run:
        method, plan = self.method, self.plan
        train = _read(plan.train)
        val, test = (_read(part) if part else None for part in (plan.val, plan.test))
        outcome = self._attempt(train, val, test, method.seed)
        details: dict[str, Any] = {}
        if method.seeds > 1:
            seeds = range(method.seed + 1, method.seed + method.seeds)
            repeats = (self._attempt(train, val, test, seed, outcome.settings) for seed in seeds)
            details["seeds"] = _spread([self._macro_f1(outcome), *map(self._macro_f1, repeats)], method.seed)
        if method.control:
            details["control"] = self._control(train, val, test)
        final = outcome.last if test else self.learner.fit(train, self._held_out(train.labels), method.seed)
        return self._save(outcome, final, details)

    def _attempt(
        self, train: Labelled, val: Labelled | None, test: Labelled | None, seed: int, settings: Sequence[Settings] = ()
    ) -> _Outcome:
        pinned, outcome = iter(settings), _Outcome(len(self.scored), self.classes)
        if test:
            choosing = val or self._held_out(train.labels)
            val_rows = np.arange(len(choosing.labels)) if isinstance(choosing, Labelled) else np.flatnonzero(choosing)
            model = self.learner.fit(train, choosing, seed, next(pinned, None))
            outcome.add(model, np.arange(len(self.scored)), test.vectors, val_rows)
            return outcome
        for fold, scored in self._each_fold():
            rest = np.flatnonzero(~scored)
            held = self._held_out(train.labels, rest, fold)
            model = self.learner.fit(train.where(~scored), held, seed, next(pinned, None))
            outcome.add(model, np.flatnonzero(scored), train.where(scored).vectors, rest[held])
        return outcome

    def _held_out(self, labels: np.ndarray, among: np.ndarray | slice = slice(None), after: int = -1) -> np.ndarray:
        """Which of some train rows stand in for val. Copies of the rows that fit stay with those."""
        held = held_out(labels[among], self.folds[among], after)
        contents = self.contents[among]
        copied = stands_in(contents[held], contents[~held])
        if enough_without(copied):
            held[held] = ~copied
        return held

    def _each_fold(self) -> Iterator[tuple[int, np.ndarray]]:
        return ((fold, self.folds == fold) for fold in np.unique(self.folds).tolist())

    def _macro_f1(self, outcome: _Outcome) -> float:
        return score(self.scored.labels, outcome.predicted).macro_f1

    def _control(self, train: Labelled, val: Labelled | None, test: Labelled | None) -> dict[str, Any]:
        """The whole procedure on shuffled train and val labels, scored against the true ones."""
        shuffle = np.random.default_rng(self.method.seed).permutation
        train, val = Labelled(train.vectors, shuffle(train.labels)), val and Labelled(val.vectors, shuffle(val.labels))
        outcome = self._attempt(train, val, test, self.method.seed)
        groups = groups_of(self.setup.dataset, self.scored.split, self.scored.positions)
        bounds = interval(self.scored.labels, outcome.predicted, groups)
        return {"macro_f1": self._macro_f1(outcome), "interval": bounds}

    def _save(self, outcome: _Outcome, final: Model, details: dict[str, Any]) -> Run:
        plan, dataset = self.plan, self.setup.dataset
        weights = {f"model.{name}": each for name, each in final.fitted.weights.items()}
        if not weights:  # it is fitted again when it is next needed
            weights = {"train.ids": plan.train.ids, "train.labels": positions_of(plan.train.labels, self.classes)}
        if final.scaler:
            weights |= {"scaler.mean": final.scaler.mean, "scaler.scale": final.scaler.scale}
        return save_predictions(
            self.setup.store,
            dataset,
            setup=self.setup.name,
            classifier=self.method.classifier.name,
            split=self.scored.split,
            ids=self.scored.ids,
            predicted=outcome.predicted,
            probabilities=outcome.probabilities,
            classes=self.classes.tolist(),
            versions=self.setup.versions(self.splits),
            files={WEIGHTS: pack(weights)},
            copied=self._copies(),
            val=outcome.on_val(plan.val or plan.train),
            val_split=(plan.val or plan.train).split,
            n_cut=count_cut(self.scored.selections),
            key=self.key,
            features=self.features,
            precision="+".join(dict.fromkeys(str(each["precision"]) for each in self.features)),
            protocol=plan.protocol,
            train_split=plan.train.split,
            options=self.method.options,
            settings=final.fitted.settings,
            candidates=final.fitted.candidates,
            curves=final.fitted.curves,
            val_macro_f1=float(np.mean(outcome.val_scores)),
            n_train=final.n_train,
            n_val=final.n_val,
            left_out={part.split: part.left_out for part in plan.parts if part.left_out},
            overlap=overlap(dataset, self.setup.columns, ((fit, held) for _, fit, held in self._sides())),
            notes=[*plan.notes, *self._row_notes(), *dict.fromkeys([*outcome.warnings, *final.fitted.warnings])],
            **details,
        )

    def _sides(self) -> Iterator[tuple[np.ndarray | slice, Side, Side]]:
        """For each fit: which of the scored rows it scores, the rows that it learns from, and those scored rows."""
        train = self.plan.train
        if test := self.plan.test:
            yield slice(None), (train.split, train.positions), (test.split, test.positions)
            return
        for _, held in self._each_fold():
            yield held, (train.split, train.positions[~held]), (train.split, train.positions[held])

    def _copies(self) -> np.ndarray:
        copied = np.zeros(len(self.scored), bool)
        for rows, fit, held in self._sides():
            copied[rows] = copies(self.setup.dataset, self.setup.columns, fit, held)
        return copied

    def _row_notes(self) -> Iterator[str]:
        if lost := [f"{part.split} {describe_counts(part.left_out)}" for part in self.plan.parts if part.left_out]:
            yield f"Rows left out for lack of a vector or a label: {'; '.join(lost)}."
        counts = [(part, count_cut(part.selections)) for part in self.plan.parts]
        if cut := [f"{count:,} of {len(part):,} {part.split} rows" for part, count in counts if count]:
            yield f"Text was cut to fit the model in {', '.join(cut)}. See --max-tokens of `fstore materialize`."
        for part in self.plan.parts[1:]:
            if absent := _lacking(part.labels, self.classes):
                yield f"Train has no row labelled {_quoted(absent)}, so such {part.split} rows are always missed."
        if absent := _lacking(self.classes, self.scored.labels):
            yield f"No {self.scored.split} row is labelled {_quoted(absent)}. Its F1 counts as 0 if it is predicted."


def _read(rows: Joined) -> Labelled:
    return Labelled(rows.vectors(), strings(rows.labels))


def _lacking(labels: np.ndarray, among: np.ndarray) -> list[str]:
    return sorted(set(labels.tolist()) - set(among.tolist()))


def _quoted(labels: list[str]) -> str:
    return " or ".join(map(repr, labels[:5])) + f" or {len(labels) - 5:,} more" * (len(labels) > 5)


def _spread(scores: list[float], first: int) -> dict[str, Any]:
    seeds = list(range(first, first + len(scores)))
    return {"seeds": seeds, "macro_f1": scores, "mean": float(np.mean(scores)), "std": float(np.std(scores, ddof=1))}
