"""Class probabilities of a saved run for new vectors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from featurestore.errors import InputError
from featurestore.evaluation.runs.arrays import WEIGHTS
from featurestore.evaluation.runs.run import Location, Run, resolve_run
from featurestore.evaluation.setups import side_by_side
from featurestore.probes.classifier import Classifier, LabelledVectors, Predictor, Problem, Weights
from featurestore.probes.grid import Point
from featurestore.probes.layers import linear_probabilities, mlp_probabilities
from featurestore.store import FeatureName, Selection
from featurestore.store import open as open_store
from featurestore.util.arguments import public
from featurestore.util.matrices import Scaler

_FROM_WEIGHTS = {"svm": linear_probabilities, "logistic": linear_probabilities, "probe": mlp_probabilities}


class SavedClassifier:
    """The classifier of a saved run. Call it with one matrix for each of `run.features`, or with them joined.

    It gives probabilities, with a column for each of `run.classes`.

    Args:
        store: A store, or its path.
        run: A run of stored vectors, or its id.
        classifier: The run's own classifier, if it had one. A run is data, so code is never loaded from it.
        device: Where knn or a torch module runs.

    Example:
        ```python
        run = featurestore.logistic(store, "minilm:claim")[0]
        featurestore.SavedClassifier(store, run)(store.read("minilm:claim", "test").vectors)
        ```
    """

    @public
    def __init__(self, store: Location, run: str | Run, classifier: Any = None, device: str | None = None) -> None:
        run = resolve_run(store, run)
        if not run.reads_vectors:
            raise InputError(f"The run {run.id} ({run.classifier}) is no classifier of vectors. Choose another.")
        self.store = open_store(store)
        self.run = run
        self._arrays = run.arrays(WEIGHTS)
        self.widths = tuple(feature["width"] for feature in run.features)
        scaler = self._named("scaler")
        self._scale = Scaler(**scaler) if scaler else np.asarray
        self._predictor = self._restore(classifier, device)

    def __call__(self, *vectors: np.ndarray) -> np.ndarray:
        joined = np.asarray(vectors[0] if len(vectors) == 1 else np.hstack(vectors), np.float32)
        if joined.ndim != 2 or joined.shape[1] != sum(self.widths):
            raise InputError(f"The run {self.run.id} takes rows of {sum(self.widths)} numbers, not {joined.shape}.")
        return self._predictor(self._scale(joined)) if len(joined) else np.empty((0, len(self.run.classes)))

    def _restore(self, source: Any, device: str | None) -> Predictor:
        run = self.run
        if run.kind in ("estimator", "module"):
            return self._restore_custom(source, device)
        if run.kind == "knn":
            from featurestore.probes.knn import Knn

            return self._refit(Knn([run.settings["k"]], run.settings["metric"], run.settings["weights"], device))
        return partial(_FROM_WEIGHTS[run.kind], self._named("model"))

    def _restore_custom(self, source: Any, device: str | None) -> Predictor:
        from featurestore.probes.custom import load_classifier

        run = self.run
        custom = self.run.options["custom"]
        if source is None:
            raise InputError(
                f"The run {run.id} needs the code of {run.classifier}, which a store never holds. "
                f"Name it with --classifier {custom['source'] or 'FILE.py:NAME'!r}."
            )
        axes = {name: [value] for name, value in run.settings.items()}
        classifier = load_classifier(source, axes, halving=False, epochs=1, patience=1, device=device)
        code = classifier.options["custom"]["code"]
        if classifier.name != run.classifier or (code and custom["code"] and code != custom["code"]):
            raise InputError(f"That is not the {run.classifier} of the run {run.id}, or it has changed. Probe again.")
        if hasattr(classifier, "predictor"):
            return classifier.predictor(self.widths, len(run.classes), Point(**run.settings), self._named("model"))
        return self._refit(classifier)

    def _refit(self, classifier: Classifier) -> Predictor:
        """Fit again on the very vectors and labels that the run read."""
        run = self.run
        rows = self._named("train")
        vectors = side_by_side(pinned_selections(self.store, run, str(run.train_split), rows["ids"]))
        train = LabelledVectors(self._scale(vectors), rows["labels"])
        problem = Problem(train, train, self.widths, len(run.classes), run.options["seed"], run.target)
        return classifier.refit(problem, run.settings).probabilities

    def _named(self, prefix: str) -> Weights:
        return {name.partition(".")[2]: each for name, each in self._arrays.items() if name.startswith(f"{prefix}.")}


def pinned_selections(store: Location, run: Run, split: str, ids: Sequence[str] | np.ndarray) -> list[Selection]:
    """Some rows of each feature, from the versions that a run read for one of its splits."""
    names = [FeatureName(f["model"], f["input"], f["view"], f"v{f['versions'][split]}") for f in run.features]
    return [open_store(store).resolve(name, split, run.dataset, ids) for name in names]
