"""Label a split or a new table with a saved run."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from featurestore.datasets import Dataset
from featurestore.engine.backends import Machine
from featurestore.engine.naming import Folders
from featurestore.engine.rows.windows import ImageSource
from featurestore.engine.stored_recipe import Embedded, embed
from featurestore.errors import InputError, StaleError, warn
from featurestore.evaluation.predicted import Predicted
from featurestore.evaluation.runs.run import Location, Run, resolve_run
from featurestore.evaluation.runs.saved_classifier import SavedClassifier
from featurestore.probes.inputs.blocks import Cells
from featurestore.serving.load import load_model, package_folder
from featurestore.serving.models.model import Placement
from featurestore.serving.models.needs import feature_settings
from featurestore.serving.rows import is_one_row
from featurestore.store import Store
from featurestore.store import open as open_store
from featurestore.store.io.blocks import rebatch
from featurestore.store.io.publishing import again_if_removed
from featurestore.util.arguments import public
from featurestore.util.arrays.matrices import blocks
from featurestore.util.arrays.strings import for_caller
from featurestore.util.names import POOLED, parts_of, split_name
from featurestore.workflows.prediction.gaps import with_gaps
from featurestore.workflows.prediction.generative import ask_again
from featurestore.workflows.prediction.imported_features import current_vectors, is_replaced, pinned_vectors
from featurestore.workflows.prediction.new_table import Like, read_new_table
from featurestore.workflows.prediction.resident import label_given, label_table
from featurestore.workflows.prediction.stored_rows import with_first_cells, without_moved_rows

File = str | os.PathLike[str]
TOKENS_PER_ROW = 512  # a guess that only sizes batches


class _Rows(NamedTuple):
    """The rows to label. If `pinned`, imported features give the very vectors that the run read."""

    dataset: Dataset
    split: str
    pinned: bool = False


@public
def predict(
    store: Location | None,
    run: File | Run,
    table: File | None = None,
    *,
    text: str | Sequence[str] = (),
    image: "str | ImageSource | Sequence[str | ImageSource]" = (),
    split: str | None = None,
    out: File | None = None,
    classifier: Any = None,
    weights: Folders = (),
    device: str | None = None,
    trust_remote_code: bool = False,
    id: str | None = None,
    format: str | None = None,
    image_folder: File | None = None,
    download: bool | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    header_row: int | None = None,
    sheet: str | None = None,
    quotes: bool | None = None,
) -> Predicted:
    """Label texts, images, a new table or a split of the run's dataset, with a saved run or a package.

    New rows are embedded with the run's own recipes. The dataset stays as it is. To label rows again and again, use
    `load`.

    Args:
        store: A store, or its folder or `s3://` URL. A package needs none.
        run: A run, its id, or a package's folder.
        table: A file with the columns that the run's features show.
        text: Or one text or several, each a row. Where the run reads several columns, write `"COLUMN=VALUE"`.
        image: Likewise, images: paths, files' bytes or PIL images. The n-th goes with the n-th text.
        split: With no table, the split to label. By default, the one that the run was scored on.
        out: A CSV file to write the labels to.
        classifier: For a run of your own classifier, that classifier again.
        weights: The new places of the run's model folders, if they have moved.
        device: `"cpu"`, `"mps"`, `"cuda"` or `"cuda:N"`. By default, the best one here.
        trust_remote_code: Whether to run the code that a checkpoint brings with it.
        id: The table's id column. By default, the dataset's.
        format: As for `Store.add_dataset`.
        image_folder: As for `Store.add_dataset`.
        download: As for `Store.add_dataset`.
        separator: As for `Store.add_dataset`.
        encoding: As for `Store.add_dataset`.
        header_row: As for `Store.add_dataset`.
        sheet: As for `Store.add_dataset`.
        quotes: As for `Store.add_dataset`.

    Returns:
        For each row, in table order, a label, a list of labels or a number, and the classes' probabilities.

    Example:
        ```python
        run = featurestore.list_runs(store)[0]
        result = featurestore.predict(store, run, "new.csv")
        print(result.ids, result.predicted)
        ```
    """
    given = {
        "id": id,
        "format": format,
        "image_folder": image_folder,
        "download": download,
        "separator": separator,
        "encoding": encoding,
        "header_row": header_row,
        "sheet": sheet,
        "quotes": quotes,
    }
    reading = {name: value for name, value in given.items() if value is not None}
    _check_out(out, table)
    if reading and table is None:
        raise InputError(f"--{next(iter(reading)).replace('_', '-')} is for reading a new table. Name the table.")
    count = max(1 if is_one_row(cells) else len(cells) for cells in (text, image))  # type: ignore[arg-type]
    is_given = count > 0
    if is_given and (table is not None or split):
        raise InputError("Give one kind of rows: a table, --split, or else --text and --image.")
    is_package = package_folder(run) is not None
    if is_package and not is_given and table is None:
        raise InputError("A package has no rows of its own. Give it a table, --text or --image.")
    if is_given or is_package:
        model = load_model(run, store, Placement(device, trust_remote_code, rows=count), classifier, weights)
        result = label_given(model, text, image) if table is None else label_table(model, table, split, reading)
    else:
        machine = Machine(None, device, trust_remote_code)
        result = _from_store(open_store(store or ""), run, table, split, reading, classifier, machine, weights)
    result.warn_of_gaps()
    if out is not None:
        result.write(out)
    return result


def _from_store(
    store: Store,
    named: File | Run,
    table: File | None,
    split: str | None,
    reading: dict[str, Any],
    classifier: Any,
    machine: Machine,
    weights: Folders,
) -> Predicted:
    """Label a table or a split, with the vectors that the store has for its contents."""
    run = resolve_run(store, os.fspath(named) if isinstance(named, os.PathLike) else named)
    if run.reads_vectors:
        saved = SavedClassifier(store, run, classifier, machine.device)
        rows = _stored_rows(store, run, split) if table is None else _new_rows(saved, table, split, reading)
        result = _classified(saved, rows, machine, weights)
        if table is None:
            result = without_moved_rows(result, run, rows.dataset, rows.split)
        result = with_first_cells(result, rows.dataset, rows.split, _shown_columns(run, rows.dataset))
    elif "question" in run.details:
        result = ask_again(store, run, table, split, machine, weights, reading)
    else:
        result = _without_classifier(run, table, split)
    return result


def _without_classifier(run: Run, table: File | None, split: str | None) -> Predicted:
    """A run that read no vectors has only the answers that it saved."""
    if table is not None or split_name(split or run.test_split) != run.test_split:
        raise InputError(
            f"The run {run.id} ({run.classifier}) holds answers for {run.test_split} alone. "
            "For other rows, choose a run of knn, svm, logistic, ridge or probe."
        )
    rows = run.predictions
    unanswered = dict.fromkeys(rows.ids[rows.predicted == ""].tolist(), "the reply named no label")
    return Predicted(for_caller(rows.ids), for_caller(rows.predicted), run.classes, rows.probabilities, unanswered)


def _stored_rows(store: Store, run: Run, split: str | None) -> _Rows:
    """Today's rows. If the run's imported vectors have been replaced, only the rows that it read are left to it."""
    today = store.dataset(run.dataset)
    if split is None and run.test_split == POOLED:
        split = "test" if "test" in today.splits else "val"
    split = split_name(split or run.test_split)
    if split in run.details.get("fitted_on", parts_of(str(run.train_split))):
        warn(f"The run was fitted on {split}, so its labels there flatter it.")
    imports = [feature for feature in run.features if not feature["fingerprint"]]
    replaced = [feature for feature in imports if is_replaced(store, run, feature, split)]
    if imports and (replaced or split not in today.splits) and split in imports[0]["versions"]:
        change = f"{_name(replaced[0])} has been replaced" if replaced else f"The dataset has dropped {split}"
        warn(f"{change} since the run, so these are the {split} rows and vectors that it read then.")
        return _Rows(store.dataset(run.dataset, run.dataset_version), split, pinned=True)
    if replaced:
        raise StaleError(
            f"Vectors of {_name(replaced[0])} have been replaced since the run {run.id}, which learnt from the old "
            "ones. Fit the classifier again, and predict with the new run."
        )
    return _Rows(today.with_inputs(_inputs(store, run)), split)


def _new_rows(saved: SavedClassifier, table: File, split: str | None, reading: dict[str, Any]) -> _Rows:
    store = saved.store
    run = saved.run
    if imported := next((feature for feature in run.features if not feature["fingerprint"]), None):
        raise InputError(
            f"{_name(imported)} was imported, so no recipe can embed new rows. Run "
            f"`fstore dataset add {run.dataset} new=TABLE --append`, import their vectors, and give --split new."
        )
    inputs = _inputs(store, run)
    columns = list(dict.fromkeys(column for columns in inputs.values() for column in columns))
    then = store.dataset(run.dataset, run.dataset_version)
    rows, split = read_new_table(table, Like.of(then), columns, split, reading, saved.restored.columns)
    return _Rows(rows.with_inputs(inputs), split)


def _inputs(store: Store, run: Run) -> dict[str, tuple[str, ...]]:
    """The columns of each embedded input, as the run knew them."""
    then = store.dataset(run.dataset, run.dataset_version)
    return {feature["input"]: then.columns(feature["input"]) for feature in run.features if feature["fingerprint"]}


def _shown_columns(run: Run, dataset: Dataset) -> list[str]:
    """The columns of the run's inputs. An imported feature of an unknown input may show any."""
    inputs = (dataset.inputs.get(feature["input"], dataset.roles.content) for feature in run.features)
    return list(dict.fromkeys(column for columns in inputs for column in columns))


def _classified(saved: SavedClassifier, rows: _Rows, machine: Machine, weights: Folders) -> Predicted:
    ids = rows.dataset.rows(rows.split).ids
    cells = {column: rows.dataset.column(column, rows.split) for column in saved.restored.columns}
    saved.restored.warn_of_odd_cells(cells)
    with ExitStack() as stack:
        features = _vectors(saved.store, saved.run, rows, machine, weights, stack)
        skipped = {name: reason for feature in reversed(features) for name, reason in feature.skipped.items()}
        kept = reduce(np.intersect1d, (feature.positions for feature in features), np.arange(len(ids)))
        partial: dict[str, str] = {}
        if saved.restored.takes_missing:
            features, kept, skipped, partial = with_gaps(features, saved.widths, cells, ids)
        if not len(kept):
            raise InputError(f"No row can be labelled. The first: {next(iter(skipped.values()))}.")
        outputs = saved.restored.outputs(_probabilities(saved, features, cells, kept))
    return Predicted.from_outputs(ids, outputs, saved.run.task, kept, skipped, partial)


@again_if_removed
def _probabilities(saved: SavedClassifier, features: list[Embedded], cells: Cells, positions: np.ndarray) -> np.ndarray:
    width = sum(saved.restored.transform.widths) + 8 * len(saved.run.classes)  # scores need room too
    if saved.run.kind == "attention":
        width *= TOKENS_PER_ROW
    spans = list(blocks(len(positions), width))
    streams = [rebatch(feature.blocks(positions), spans[0].stop) for feature in features]
    found = []
    for span, *vectors in zip(spans, *streams, strict=True):
        joined = np.hstack(vectors) if vectors else np.empty((len(positions[span]), 0))
        own_cells = {column: each[positions[span]] for column, each in cells.items()}
        found.append(saved.restored.probabilities(joined, own_cells))
    return np.concatenate(found)


def _vectors(
    store: Store, run: Run, rows: _Rows, machine: Machine, weights: Folders, stack: ExitStack
) -> list[Embedded]:
    """Each feature of the run. Those of one recipe are embedded together."""
    by_recipe = defaultdict(list)
    found = {}
    for place, feature in enumerate(run.features):
        if feature["fingerprint"]:
            by_recipe[feature["fingerprint"]].append((place, feature))
        else:
            read = pinned_vectors if rows.pinned else current_vectors
            found[place] = read(store, feature, rows.dataset, rows.split)
    for members in by_recipe.values():
        views = defaultdict(list)
        for _, feature in members:
            views[feature["input"]].append(feature["view"])
        settings = feature_settings(store, run, members[0][1])
        made = stack.enter_context(embed(store, settings, rows.dataset, rows.split, views, machine, weights))
        found |= {place: made[feature["input"], feature["view"]] for place, feature in members}
    return [found[place] for place in sorted(found)]


def _name(feature: dict[str, Any]) -> str:
    return f"{feature['model']}:{feature['input']}"


def _check_out(out: File | None, table: File | None) -> None:
    if out is None:
        return
    if Path(out).suffix.lower() != ".csv":
        raise InputError(f"Predictions are written as CSV. End the name {out} with .csv.")
    if isinstance(table, str | os.PathLike) and Path(out).resolve() == Path(table).resolve():
        raise InputError(f"--out would overwrite the table {table}. Choose another name.")
