"""The answers of a saved run for new vectors."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from featurestore.datasets.readers.values import as_text
from featurestore.errors import InputError
from featurestore.evaluation.runs.arrays import WEIGHTS
from featurestore.evaluation.runs.run import Location, Run, resolve_run
from featurestore.evaluation.setups import side_by_side
from featurestore.probes.classifier import Predictor, Weights
from featurestore.probes.grid import Point
from featurestore.probes.inputs.blocks import Cells
from featurestore.probes.inputs.transform import Transform
from featurestore.probes.saved import TRAIN_VECTORS, Restored
from featurestore.scores.targets import Outputs
from featurestore.store import FeatureName, Features, Selection
from featurestore.store import open as open_store
from featurestore.store.features.selection import select_pooled
from featurestore.util.arguments import public
from featurestore.util.arrays.joins import positions_of
from featurestore.util.arrays.strings import as_objects
from featurestore.util.arrays.tokens import as_column
from featurestore.util.names import POOLED, parts_of, slug

Columns = Mapping[str, Iterable[Any]]  # or a DataFrame


class SavedClassifier:
    """The classifier of a saved run. Call it with one matrix for each of `run.features`, or with them joined.

    It gives probabilities, with a column for each of `run.classes`, or for regression a number for each row.
    `predict` gives the answers, with a multi-label run's thresholds applied. A setup with `table:COL` also needs
    `cells={COL: values}`, or a DataFrame. What `Store.read` gives can stand for a matrix, and must for a token view.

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
        own = partial(self._restore_custom, classifier) if run.kind in ("estimator", "module") else None
        if own and classifier is None:
            raise InputError(
                f"The run {run.id} needs the code of {run.classifier}, which a store never holds. "
                f"Name it with --classifier {run.options['custom']['source'] or 'FILE.py:NAME'!r}."
            )
        self.restored = Restored(run.to_record(), arrays_to_predict(self.store, run), device, own)
        self.widths = self.restored.widths

    def __call__(self, *vectors: np.ndarray | Features, cells: Columns | None = None) -> np.ndarray:
        probabilities = self.restored.probabilities(*self._inputs(vectors, cells))
        return probabilities[:, 0] if self.run.task == "regression" else probabilities

    def predict(self, *vectors: np.ndarray | Features, cells: Columns | None = None) -> np.ndarray:
        """For each row, a label, a list of labels, or a number."""
        return self.run.target.values(self.outputs(*vectors, cells=cells).predicted)

    def outputs(self, *vectors: np.ndarray | Features, cells: Columns | None = None) -> Outputs:
        """The answers as a table holds them, with their probabilities."""
        return self.restored(*self._inputs(vectors, cells))

    def _inputs(self, vectors: Sequence[np.ndarray | Features], cells: Columns | None) -> tuple[np.ndarray, Cells]:
        """The joined vectors, and the cells as `add_dataset` would store them."""
        texts = {}
        for name, values in () if cells is None else cells.items():
            if slug(str(name)) in self.restored.columns:
                texts[slug(str(name))] = as_objects(map(as_text, values))
        if not vectors:
            return np.empty((max(map(len, texts.values()), default=0), 0)), texts
        matrices = [_matrix(each) for each in vectors]
        return matrices[0] if len(matrices) == 1 else np.hstack(matrices), texts

    def _restore_custom(self, source: Any, restored: Restored, device: str | None) -> Predictor:
        from featurestore.probes.custom import load_classifier

        run = self.run
        custom = self.run.options["custom"]
        axes = {name: [value] for name, value in run.settings.items()}
        classifier = load_classifier(source, axes, halving=False, epochs=1, patience=1, device=device)
        code = classifier.options["custom"]["code"]
        if classifier.name != run.classifier or (code and custom["code"] and code != custom["code"]):
            raise InputError(f"That is not the {run.classifier} of the run {run.id}, or it has changed. Probe again.")
        if hasattr(classifier, "predictor"):
            width = run.target.width(run.classes)
            return classifier.predictor(
                restored.transform.widths, width, Point(**run.settings), restored.named("model"), run.target
            )
        return restored.refit(classifier)


def _matrix(given: np.ndarray | Features) -> np.ndarray:
    if not isinstance(given, Features):
        return given
    if given.offsets is None or given.token_ids is None:
        return given.vectors
    return as_column(given.vectors, given.token_ids, given.offsets)


def arrays_to_predict(store: Location, run: Run) -> Weights:
    """All the arrays that `Restored` needs: the run's own, and the train matrix of one that keeps no weights."""
    arrays = run.arrays(WEIGHTS)
    if "train.ids" not in arrays:
        return arrays
    ids = arrays.pop("train.ids")
    split = str(run.train_split)
    transform = Transform.from_arrays(arrays, [feature["width"] for feature in run.features])
    vectors = side_by_side(pinned_selections(store, run, split, ids), len(ids))
    cells = {}
    if columns := transform.layout.columns:
        table = open_store(store).dataset(run.dataset, run.dataset_version)
        positions = positions_of(ids, table.rows(split).ids)
        cells = {column: table.column(column, split)[positions] for column in columns}
    return arrays | {TRAIN_VECTORS: transform(vectors, cells)}


def pinned_selections(store: Location, run: Run, split: str, ids: Sequence[str] | np.ndarray) -> list[Selection]:
    """Some rows of each feature, from the versions that a run read for one of its splits."""
    return [pinned_selection(store, run, feature, split).with_ids(ids) for feature in run.features]


def pinned_selection(store: Location, run: Run, feature: dict[str, Any], split: str) -> Selection:
    """All rows of one of a run's features, from the versions that it read for one of its splits."""
    store = open_store(store)
    parts = []
    for part in parts_of(split):
        name = FeatureName(feature["model"], feature["input"], feature["view"], f"v{feature['versions'][part]}")
        parts.append(store.resolve(name, part, run.dataset))
    return select_pooled(store.dataset(run.dataset, run.dataset_version), parts) if split == POOLED else parts[0]
