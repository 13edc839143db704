"""One fit by the protocol: numbered labels, scaling, thresholds and the held-out rows, around any classifier."""

from dataclasses import dataclass, field, replace

import numpy as np

from featurestore.probes.classifier import Classifier, Fitted, LabelledVectors, Problem, Settings, Weights
from featurestore.probes.inputs.blocks import Block, Cells
from featurestore.probes.inputs.transform import Layout, Transform
from featurestore.scores.catalog import measure_all
from featurestore.scores.score import Score
from featurestore.scores.targets import Outputs, Target
from featurestore.scores.targets.platt import logit, sigmoid
from featurestore.scores.targets.thresholds import thresholds_from_train
from featurestore.util.arrays.joins import positions_of
from featurestore.util.arrays.matrices import subset

MOST_COMPARED = 2000  # rows on which two fits' mean probabilities are compared


@dataclass(frozen=True)
class Labelled:
    """Vectors, with their labels as the table holds them."""

    vectors: np.ndarray
    labels: np.ndarray
    cells: Cells = field(default_factory=dict)  # of the setup's `table:` columns

    def where(self, chosen: np.ndarray) -> "Labelled":
        return self.take(np.flatnonzero(chosen))

    def take(self, positions: np.ndarray) -> "Labelled":
        cells = {column: each[positions] for column, each in self.cells.items()}
        return Labelled(subset(self.vectors, positions), self.labels[positions], cells)


@dataclass(frozen=True)
class Validation:
    """How the fit that val chose did on val."""

    scores: dict[str, float]
    outputs: Outputs
    losses: np.ndarray


@dataclass(frozen=True)
class Model:
    """A fitted classifier with the transform that makes its matrix."""

    target: Target
    classes: np.ndarray
    transform: Transform
    fitted: Fitted
    n_train: int
    n_val: int
    validation: Validation | None  # None if nothing was chosen
    thresholds: np.ndarray | None = None  # for each class of a multi-label target

    def probabilities(self, vectors: np.ndarray, cells: Cells | None = None) -> np.ndarray:
        return self.fitted.probabilities(self.transform(vectors, cells))

    def outputs(self, vectors: np.ndarray, cells: Cells | None = None) -> Outputs:
        return self.target.outputs(self.probabilities(vectors, cells), self.classes, self.thresholds)


@dataclass(frozen=True)
class Learner:
    """A classifier, and all that stays the same between its fits."""

    classifier: Classifier
    standardize: bool
    widths: tuple[int, ...]  # of the stored features
    target: Target
    score: Score
    blocks: tuple[Block, ...] = ()  # with none, the features are joined end to end

    def fit(self, train: Labelled, val: Labelled | np.ndarray, seed: int, settings: Settings | None = None) -> Model:
        """Fit and choose. `val` is a split, or marks the train rows to hold out. With `settings`, nothing is chosen."""
        if isinstance(val, Labelled):
            return self._fit(train, val, seed, settings)
        held = train.where(val)
        chosen = self._fit(train.where(~val), held, seed, settings)
        if self.classifier.stops_on_val:
            return chosen
        final = self._fit(train, held, seed, chosen.fitted.settings, chosen)
        if chosen.thresholds is not None:
            common = np.flatnonzero(~val)
            sample = train.take(common[:: 1 + len(common) // MOST_COMPARED])
            final = replace(final, thresholds=_moved_thresholds(chosen, final, sample))
        fitted = replace(final.fitted, candidates=chosen.fitted.candidates)
        return replace(final, fitted=fitted, validation=chosen.validation)

    def fit_alone(self, train: Labelled, seed: int) -> Model:
        """With no row to spare, the settings that fit train best are taken, and there is no val score."""
        model = replace(self._fit(train, train, seed, None), validation=None, n_val=0)
        if not self.target.has_thresholds:
            return model
        return replace(model, thresholds=thresholds_from_train(model.probabilities(train.vectors, train.cells)))

    def _fit(
        self, train: Labelled, val: Labelled, seed: int, settings: Settings | None, earlier: Model | None = None
    ) -> Model:
        """With an `earlier` model, val stands in train too, so it sets no thresholds and no calibration."""
        classes = self.target.classes(train.labels)
        train_truth, val_truth = self.target.encode(train.labels, val.labels)
        layout = Layout(self.widths, self.blocks) if self.blocks else Layout.joined(self.widths)
        # A network has a layer for each block, and wants numbers near 1 in all of them.
        transform = layout.fit(train.vectors, train.cells, self.standardize, balance=not self.classifier.stops_on_val)
        problem = Problem(
            LabelledVectors(transform(train.vectors, train.cells), train_truth),
            LabelledVectors(transform(val.vectors, val.cells), val_truth),
            transform.widths,
            self.target.width(classes),
            seed,
            self.target,
            self.score,
            _calibration(earlier, classes) if earlier else None,
        )
        fitted = self.classifier.fit(problem) if settings is None else self.classifier.refit(problem, settings)
        thresholds = None
        if self.target.has_thresholds and not earlier:
            given = fitted.val_probabilities
            thresholds = problem.thresholds(fitted.probabilities(problem.val.vectors) if given is None else given)
        validation = _validation(problem, fitted, classes, thresholds)
        sizes = (len(train.labels), len(val.labels))
        return Model(self.target, classes, transform, fitted, *sizes, validation, thresholds)


def _moved_thresholds(earlier: Model, final: Model, rows: Labelled) -> np.ndarray:
    """An earlier model's thresholds, moved as far as each label's mean odds have on rows that both were fitted on.

    More rows change a label's share. Under a strong penalty, an unmoved threshold would then give it to all or none.
    """
    assert earlier.thresholds is not None
    before = logit(earlier.probabilities(rows.vectors, rows.cells).mean(axis=0))
    after = logit(final.probabilities(rows.vectors, rows.cells).mean(axis=0))
    return sigmoid(after + _carried(logit(earlier.thresholds) - before, earlier.classes, final.classes))


def _calibration(earlier: Model, classes: np.ndarray) -> Weights | None:
    calibration = earlier.fitted.calibration
    return calibration and {name: _carried(each, earlier.classes, classes) for name, each in calibration.items()}


def _carried(values: np.ndarray, known: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """A value for each class, from those of the known ones. A class that only the held-out rows had gets the median."""
    if len(known) == len(classes):
        return values
    carried = np.full(len(classes), np.median(values))
    carried[positions_of(known, classes)] = values
    return carried


def _validation(
    problem: Problem, fitted: Fitted, classes: np.ndarray, thresholds: np.ndarray | None
) -> Validation | None:
    probabilities = fitted.val_probabilities
    if probabilities is None:
        return None
    target = problem.target
    scores = measure_all(target.val_answers(problem.val.labels, probabilities, thresholds), target)
    scores[problem.score.name] = fitted.val_score  # as it was when it chose, perhaps on another device
    losses = target.losses(problem.val.labels, probabilities)
    return Validation(scores, target.outputs(probabilities, classes, thresholds), losses)
