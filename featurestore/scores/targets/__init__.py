"""A target as a value: how one kind of label becomes numbers, and how a classifier's outputs become answers."""

from featurestore.scores.targets.classes import Classes
from featurestore.scores.targets.multilabel import MultiLabel
from featurestore.scores.targets.regression import Regression
from featurestore.scores.targets.target import Outputs, Target

__all__ = ["CLASSES", "MULTILABEL", "REGRESSION", "TARGETS", "Outputs", "Target"]

CLASSES = Classes()
MULTILABEL = MultiLabel()
REGRESSION = Regression()
TARGETS: dict[str, Target] = {target.task: target for target in (CLASSES, MULTILABEL, REGRESSION)}
