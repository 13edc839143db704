"""The protocol that every classifier goes through: fit on train, choose on val, score test once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from featurestore.errors import InputError
from featurestore.probes.classifier import Classifier, Settings
from featurestore.probes.fitting import Labelled, Learner, Model
from featurestore.probes.folds import assign_folds, held_out, make_plan
from featurestore.probes.leaks import overlap
from featurestore.probes.metrics import describe_counts, score
from featurestore.probes.resampling import interval
from featurestore.probes.runs import WEIGHTS, Run, pack
from featurestore.probes.saving import find_run, groups_of, run_key, save_predictions
from featurestore.probes.setups import Joined, Setup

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

    def add(self, model: Model, rows: np.ndarray, vectors: np.ndarray) -> None:
        self.probabilities[np.ix_(rows, np.searchsorted(self.classes, model.classes))] = model.probabilities(vectors)
        self.settings.append(model.fitted.settings)
        self.val_scores.append(model.fitted.val_macro_f1)
        self.warnings += model.fitted.warnings
        self.last = model

    @property
    def predicted(self) -> np.ndarray:
        return self.classes[self.probabilities.argmax(axis=1)]


class Experiment:
    """One method on one setup. Making it checks the setup and reads no vectors."""

    def __init__(self, setup: Setup, method: Method) -> None:
        self.setup, self.method, self.plan = setup, method, make_plan(setup)
        self.splits = [part.split for part in self.plan.parts]
        self.features = setup.describe(self.splits)
        self.scored = self.plan.test or self.plan.train
        self.classes = np.unique(self.plan.train.labels)
        self.learner = Learner(method.classifier, method.standardize, tuple(each["width"] for each in self.features))

    @cached_property
    def key(self) -> str:
        what = [self.setup.name, self.method.classifier.name, self.method.options, self.features]
        return run_key(self.setup.dataset, self.splits, what)

    @cached_property
    def folds(self) -> np.ndarray:
        return assign_folds(self.setup.dataset, self.plan.train.split, self.method.seed)[self.plan.train.positions]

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
        final = outcome.last if test else self.learner.fit(train, held_out(train.labels, self.folds), method.seed)
        return self._save(outcome, final, details)

    def _attempt(
        self, train: Labelled, val: Labelled | None, test: Labelled | None, seed: int, settings: Sequence[Settings] = ()
    ) -> _Outcome:
        pinned, outcome = iter(settings), _Outcome(len(self.scored), self.classes)
        if test:
            model = self.learner.fit(train, val or held_out(train.labels, self.folds), seed, next(pinned, None))
            outcome.add(model, np.arange(len(self.scored)), test.vectors)
            return outcome
        for fold, scored in self._each_fold():
            rest = train.where(~scored)
            model = self.learner.fit(rest, held_out(rest.labels, self.folds[~scored], fold), seed, next(pinned, None))
            outcome.add(model, np.flatnonzero(scored), train.where(scored).vectors)
        return outcome

    def _each_fold(self) -> Iterator[tuple[int, np.ndarray]]:
        return ((fold, self.folds == fold) for fold in np.unique(self.folds).tolist())

    def _macro_f1(self, outcome: _Outcome) -> float:
        return score(self.scored.labels, outcome.predicted).macro_f1

    def _control(self, train: Labelled, val: Labelled | None, test: Labelled | None) -> dict[str, Any]:
        """The whole procedure on shuffled train and val labels, scored against the true ones."""
        shuffle = np.random.default_rng(self.method.seed).permutation
        train, val = Labelled(train.vectors, shuffle(train.labels)), val and Labelled(val.vectors, shuffle(val.labels))
        outcome = self._attempt(train, val, test, self.method.seed)
        groups = groups_of(self.setup.dataset, self.scored.split, self.scored.positions, self.setup.columns)
        bounds = interval(self.scored.labels, outcome.predicted, groups)
        return {"macro_f1": self._macro_f1(outcome), "interval": bounds}

    def _save(self, outcome: _Outcome, final: Model, details: dict[str, Any]) -> Run:
        plan, dataset = self.plan, self.setup.dataset
        weights = {f"model.{name}": each for name, each in final.fitted.weights.items()}
        if not weights:  # it is fitted again when it is next needed
            weights = {"train.ids": plan.train.ids, "train.labels": np.searchsorted(self.classes, plan.train.labels)}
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
            columns=self.setup.columns,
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
            overlap=self._overlap(),
            notes=[*plan.notes, *self._row_notes(), *dict.fromkeys([*outcome.warnings, *final.fitted.warnings])],
            **details,
        )

    def _overlap(self) -> dict[str, int]:
        train, test = self.plan.train, self.plan.test
        if test:
            sides = [((train.split, train.positions), (test.split, test.positions))]
        else:
            rows = train.positions
            sides = [((train.split, rows[~held]), (train.split, rows[held])) for _, held in self._each_fold()]
        return overlap(self.setup.dataset, self.setup.columns, sides)

    def _row_notes(self) -> Iterator[str]:
        if lost := [f"{part.split} {describe_counts(part.left_out)}" for part in self.plan.parts if part.left_out]:
            yield f"Rows left out for lack of a vector or a label: {'; '.join(lost)}."
        for part in self.plan.parts[1:]:
            if len(absent := np.setdiff1d(part.labels, self.classes)):
                yield f"Train has no row labelled {_quoted(absent)}, so such {part.split} rows are always missed."
        if len(absent := np.setdiff1d(self.classes, self.scored.labels)):
            yield f"No {self.scored.split} row is labelled {_quoted(absent)}. Its F1 counts as 0 if it is predicted."


def _read(rows: Joined) -> Labelled:
    return Labelled(rows.vectors(), rows.labels)


def _quoted(labels: np.ndarray) -> str:
    return " or ".join(map(repr, labels[:5].tolist())) + f" or {len(labels) - 5:,} more" * (len(labels) > 5)


def _spread(scores: list[float], first: int) -> dict[str, Any]:
    seeds = list(range(first, first + len(scores)))
    return {"seeds": seeds, "macro_f1": scores, "mean": float(np.mean(scores)), "std": float(np.std(scores, ddof=1))}
