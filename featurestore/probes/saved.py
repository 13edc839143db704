"""A saved run as a function of vectors, from its JSON facts and its arrays. Most kinds need only NumPy."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from featurestore.errors import InputError, warn
from featurestore.probes.classifier import Classifier, LabelledVectors, Problem
from featurestore.probes.inputs.blocks import Cells, TableColumn
from featurestore.probes.inputs.transform import Transform
from featurestore.probes.layers import Predictor, Weights, linear_probabilities, mlp_probabilities
from featurestore.probes.stacking.saved import Stack
from featurestore.scores.targets import TARGETS, Outputs
from featurestore.util.arrays.joins import examples
from featurestore.util.arrays.strings import as_objects

TRAIN_VECTORS = "train.vectors"  # transformed, for a classifier that keeps its rows and no weights

Restorer = Callable[["Restored", str | None], Predictor]  # given a device; its predictor gets the transformed matrix


class Restored:
    """A run's classifier. Called with joined vectors and the cells of `columns`, it gives answers and probabilities.

    `facts` is the run's record. `restorer` stands in for its kind's, as a user's own classifier needs.
    """

    def __init__(
        self, facts: Mapping[str, Any], arrays: Weights, device: str | None = None, restorer: Restorer | None = None
    ) -> None:
        self.facts = facts
        self.arrays = arrays
        self.target = TARGETS[facts.get("task", "classes")]
        self.classes = as_objects(facts["classes"])
        self.widths = tuple(feature["width"] for feature in facts["features"])
        thresholds = facts.get("thresholds")
        self.thresholds = np.array([thresholds[name] for name in self.classes]) if thresholds else None
        self.transform = Transform.from_arrays(arrays, self.widths)
        self.columns = self.transform.layout.columns
        self.takes_missing = facts["kind"] == "auto"  # a row that lacks a feature then has NaN in its place
        restorer = restorer or RESTORERS.get(facts["kind"])
        if restorer is None:
            raise InputError(f"A run of {facts['classifier']} can't predict from its saved arrays alone.")
        self._predictor = restorer(self, device)

    def __call__(self, vectors: np.ndarray, cells: Cells | None = None) -> Outputs:
        return self.outputs(self.probabilities(vectors, cells))

    def probabilities(self, vectors: np.ndarray, cells: Cells | None = None) -> np.ndarray:
        """A column for each class, or one with the predicted numbers."""
        if self.facts["kind"] == "attention":
            return self._from_tokens(np.asarray(vectors))
        vectors = np.asarray(vectors, np.float32)
        if vectors.ndim != 2 or vectors.shape[1] != sum(self.widths):
            raise InputError(f"The run takes rows of {sum(self.widths)} numbers, not {vectors.shape}.")
        for column in self.columns:
            if not cells or column not in cells or len(cells[column]) != len(vectors):
                raise InputError(f"The run also reads the column {column!r}. Give a cell of it for each row.")
        if not len(vectors):
            return np.empty((0, self.target.width(self.classes)))
        return self._predictor(self.transform(vectors, cells))

    def _from_tokens(self, rows: np.ndarray) -> np.ndarray:
        if rows.dtype != object or rows.shape[1:] != (len(self.widths),):
            raise InputError(f"The run takes the tokens of {len(self.widths)} features. Give it a read of each.")
        return self._predictor(rows) if len(rows) else np.empty((0, self.target.width(self.classes)))

    def outputs(self, probabilities: np.ndarray) -> Outputs:
        return self.target.outputs(probabilities, self.classes, self.thresholds)

    @property
    def table_blocks(self) -> list[TableColumn]:
        """The blocks of its `table:COL` features."""
        return [block for block in self.transform.layout.blocks if isinstance(block, TableColumn)]

    def warn_of_odd_cells(self, cells: Cells) -> None:
        """Name the categories that train lacked, and numbers far from train's."""
        for block in self.table_blocks:
            if note := block.outlier_note(cells):
                warn(note)
            if unknown := block.unknown(cells):
                shown = examples(np.array(unknown, object))
                warn(
                    f"In {block.column}, train had {shown} once or never, so the run takes such cells as one category."
                )

    @property
    def kept_rows(self) -> int:
        """How many train rows' vectors its arrays hold: a knn's neighbours, or a kernel learner's landmarks."""
        kept = [each for name, each in self.arrays.items() if name == TRAIN_VECTORS or name.endswith(".landmarks")]
        return max((len(each) for each in kept if each.shape[1] > 1), default=0)  # one number, a cosine, is no vector

    def named(self, prefix: str) -> Weights:
        """The arrays whose names start with `prefix` and a dot, without those."""
        return {name.partition(".")[2]: each for name, each in self.arrays.items() if name.startswith(f"{prefix}.")}

    def refit(self, classifier: Classifier) -> Predictor:
        """Fit again on the very vectors and labels that the run read."""
        train = LabelledVectors(self.arrays[TRAIN_VECTORS], self.arrays["train.labels"])
        width = self.target.width(self.classes)
        problem = Problem(train, train, self.transform.widths, width, self.facts["options"]["seed"], self.target)
        return classifier.refit(problem, self.facts["settings"]).probabilities


def _linear(run: Restored, device: str | None) -> Predictor:
    return partial(linear_probabilities, run.named("model"), target=run.target)


def _mlp(run: Restored, device: str | None) -> Predictor:
    return partial(mlp_probabilities, run.named("model"), target=run.target)


def _attention(run: Restored, device: str | None) -> Predictor:
    from featurestore.probes.mlp.attention import attention_predictor
    from featurestore.util.runtimes.devices import choose_device

    return attention_predictor(run.widths, run.named("model"), run.target, choose_device(device))


def _knn(run: Restored, device: str | None) -> Predictor:
    from featurestore.probes.knn import Knn

    settings = run.facts["settings"]
    approximate = settings.get("approximate", False)
    return run.refit(Knn([settings["k"]], settings["metric"], settings["weights"], device, approximate))


def _stack(run: Restored, device: str | None) -> Predictor:
    return Stack.from_arrays(run.target, run.named("model"))


RESTORERS: dict[str, Restorer] = {
    "auto": _stack,
    "knn": _knn,
    "svm": _linear,
    "logistic": _linear,
    "ridge": _linear,
    "probe": _mlp,
    "attention": _attention,
}
