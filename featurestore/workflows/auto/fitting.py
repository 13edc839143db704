"""Choose and fit a stack on a pool. The estimate comes from rows that took no part in any choice."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from featurestore.evaluation.runs.arrays import ValAnswers
from featurestore.probes.stacking.choosing import Choice, choose
from featurestore.probes.stacking.saved import Stack
from featurestore.scores.score import Score
from featurestore.scores.targets import Outputs
from featurestore.util.arrays.matrices import blocks
from featurestore.util.progress import progress_bar
from featurestore.workflows.auto.budget import Budget
from featurestore.workflows.auto.offers import Offer
from featurestore.workflows.auto.pool import Pool

FEW_ROWS = 4_000  # up to so many, the blocks are chosen again once val has joined train
RARITY_POWERS = (0.5, 1.0)  # of the classes' shares, tried as their thresholds
LEAST_LIFT = 0.01  # in macro-F1, for which the answer may be another class than the likeliest
CHOOSING_SHARE = 0.25  # of the time that is left, since the choice is then fitted twice


@dataclass(frozen=True, eq=False)
class Model:
    """A fitted stack, with the offers that it takes, in order, and its thresholds."""

    choice: Choice
    stack: Stack
    offers: list[Offer]
    thresholds: np.ndarray | None


@dataclass(frozen=True, eq=False)
class Fitted:
    """The model of all train and val rows, the estimate, and the answers for the rows that are scored."""

    model: Model
    val: ValAnswers
    scored: np.ndarray
    outputs: Outputs


class Fitter:
    """Fits stacks of some offers on the rows of a pool."""

    def __init__(self, pool: Pool, offers: Sequence[Offer], score: Score, budget: Budget) -> None:
        self.pool = pool
        self.offers = {offer.candidate: offer for offer in offers}
        self.score = score
        self.budget = budget

    def run(self) -> Fitted:
        pool = self.pool
        known = np.arange(len(pool.labels))
        if not len(pool.test):
            return self._cross_validated(known)
        first = self.model(pool.train)
        val = self.val_answers(first, pool.val)
        again = len(known) <= FEW_ROWS and self.budget.left > 0
        model = self.model(known, None if again else first.choice)
        return Fitted(model, val, pool.test, self._outputs(model, pool.test))

    def score_of(self, numbers: np.ndarray, probabilities: np.ndarray) -> float:
        """The score of held-out probabilities for some train and val rows, at the thresholds that suit them."""
        thresholds = self._thresholds(numbers, probabilities)
        return self.score(self.pool.target.val_answers(self.pool.encoded(numbers), probabilities, thresholds))

    def _cross_validated(self, known: np.ndarray) -> Fitted:
        """With no test, every choice is made anew without each fold. The estimate does without the first, as val."""
        pool = self.pool
        folds = pool.folds.numbers
        predicted = np.empty(len(known), object)
        probabilities = np.empty((len(known), len(pool.classes))) if len(pool.classes) else None
        for fold in np.unique(folds):
            outputs = self._outputs(self.model(known[folds != fold]), known[folds == fold])
            predicted[folds == fold] = outputs.predicted
            if probabilities is not None:
                probabilities[folds == fold] = outputs.probabilities
        rest = np.setdiff1d(known, pool.val)
        held = pool.folds.held_out(among=rest, after=int(folds[pool.val[0]]))
        val = self.val_answers(self.model(rest[~held]), rest[held])
        return Fitted(self.model(known), val, known, Outputs(predicted, probabilities, pool.classes))

    def model(self, numbers: np.ndarray, choice: Choice | None = None) -> Model:
        rows = self.pool.labelled(numbers)
        if choice is None:
            with progress_bar("auto", None, "blocks") as bar:
                deadline = self.budget.deadline(CHOOSING_SHARE)
                choice = choose(list(self.offers), rows, self.pool.seed, bar.update, deadline, self.pool.searched)
        thresholds = self._thresholds(choice.rows.numbers, choice.held_out())
        return Model(choice, choice.fit(rows), [self.offers[each] for each in choice.candidates], thresholds)

    def _thresholds(self, numbers: np.ndarray, probabilities: np.ndarray) -> np.ndarray | None:
        """Those that suit the score. Calibrated probabilities seldom favour a rare class, which macro-F1 punishes."""
        target = self.pool.target
        truth = self.pool.encoded(numbers)
        if target.task != "classes":
            return target.thresholds(truth, probabilities, self.score.name)
        if self.score.name != "macro_f1":
            return None
        shares = (np.bincount(truth, minlength=len(self.pool.classes)) + 1) / (len(truth) + len(self.pool.classes))
        best = None
        best_score = self.score(target.val_answers(truth, probabilities, None)) + LEAST_LIFT
        for power in RARITY_POWERS:
            thresholds = shares**power / (shares**power).sum()
            value = self.score(target.val_answers(truth, probabilities, thresholds))
            if value > best_score:
                best = thresholds
                best_score = value
        return best

    def _probabilities(self, model: Model, numbers: np.ndarray) -> np.ndarray:
        candidates = model.choice.candidates
        pieces = []
        for rows in blocks(len(numbers), sum(each.width for each in candidates)):
            pieces.append(model.stack(np.hstack([each.read(numbers[rows]) for each in candidates])))
        return np.concatenate(pieces)

    def _outputs(self, model: Model, numbers: np.ndarray) -> Outputs:
        return self.pool.target.outputs(self._probabilities(model, numbers), self.pool.classes, model.thresholds)

    def val_answers(self, model: Model, numbers: np.ndarray) -> ValAnswers:
        pool = self.pool
        probabilities = self._probabilities(model, numbers)
        outputs = pool.target.outputs(probabilities, pool.classes, model.thresholds)
        losses = pool.target.losses(pool.encoded(numbers), probabilities)
        return ValAnswers(pool.ids(numbers), pool.labels[numbers], outputs.predicted, losses, outputs.probabilities)
