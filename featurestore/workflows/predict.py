"""Label a split or a new table with a saved run."""

import logging
import os
from collections import defaultdict
from contextlib import ExitStack
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from featurestore.datasets import Dataset
from featurestore.datasets.names import split_name
from featurestore.engine.backends import Machine
from featurestore.errors import InputError
from featurestore.models.settings import ModelSettings
from featurestore.probes.arrays import blocks
from featurestore.probes.prediction import SavedClassifier
from featurestore.probes.runs import Location, Run, load_run
from featurestore.store import FeatureName, Store
from featurestore.store import open as open_store
from featurestore.store.blocks import recut
from featurestore.store.claims import again_if_removed
from featurestore.store.joins import locate
from featurestore.workflows.ask_again import ask_again
from featurestore.workflows.embedding import Embedded, embed
from featurestore.workflows.new_table import read_new_table
from featurestore.workflows.predicted import Predicted

log = logging.getLogger(__name__)

File = str | os.PathLike[str]
NAMED_ROWS = 10


def predict(
    store: Location,
    run: str | Run,
    table: File | None = None,
    *,
    split: str | None = None,
    out: File | None = None,
    classifier: Any = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    **reading: Any,
) -> Predicted:
    """Label a new `table`, or else a split of the run's dataset: by default the one that it was scored on.

    `reading` takes the options of `Store.add_dataset` that say how to read a file, such as `format` and `id`.
    """
    store = open_store(store)
    run = run if isinstance(run, Run) else load_run(store, run)
    _check_out(out, table)
    if reading and table is None:
        raise InputError(f"--{next(iter(reading)).replace('_', '-')} is for reading a new table. Name the table.")
    if run.features:
        saved = SavedClassifier(store, run, classifier, device)
        rows = _stored_rows(store, run, split) if table is None else _new_rows(store, run, table, split, reading)
        result = _classified(saved, *rows, Machine(None, device, trust_remote_code))
    elif "question" in run.details:
        result = ask_again(store, run, table, split, Machine(None, device, trust_remote_code), reading)
    else:
        result = _without_classifier(run, table, split)
    _name_skipped(result)
    if out is not None:
        result.write(out)
    return result


def _without_classifier(run: Run, table: File | None, split: str | None) -> Predicted:
    """A run that read no vectors has only the answers that it saved."""
    if table is not None or split_name(split or run.test_split) != run.test_split:
        raise InputError(
            f"The run {run.id} ({run.classifier}) holds answers for {run.test_split} alone. "
            "For other rows, choose a run of knn, svm, logistic or probe."
        )
    rows = run.predictions
    unanswered = dict.fromkeys(rows.ids[rows.predicted == ""].tolist(), "the reply named no label")
    return Predicted(rows.ids, rows.predicted, run.classes, rows.probabilities, unanswered)


def _stored_rows(store: Store, run: Run, split: str | None) -> tuple[Dataset, str]:
    """Today's table, unless the run read imported vectors of this split: those belong to the rows as they were."""
    split = split_name(split or run.test_split)
    if split == run.train_split:
        log.warning("The run was fitted on %s, so its labels there flatter it.", split)
    if any(not feature["fingerprint"] and split in feature["versions"] for feature in run.features):
        return store.dataset(run.dataset, run.dataset_version), split
    return store.dataset(run.dataset).with_inputs(_inputs(store, run)), split


def _new_rows(store: Store, run: Run, table: File, split: str | None, reading: dict[str, Any]) -> tuple[Dataset, str]:
    if imported := next((feature for feature in run.features if not feature["fingerprint"]), None):
        raise InputError(
            f"{imported['model']}:{imported['input']} was imported, so no recipe can embed new rows. "
            "Add them with `fstore dataset add --append`, import their vectors, and give --split."
        )
    inputs = _inputs(store, run)
    columns = list(dict.fromkeys(column for columns in inputs.values() for column in columns))
    rows, split = read_new_table(table, store.dataset(run.dataset, run.dataset_version), columns, split, reading)
    return rows.with_inputs(inputs), split


def _inputs(store: Store, run: Run) -> dict[str, tuple[str, ...]]:
    """The columns of each embedded input, as the run knew them."""
    then = store.dataset(run.dataset, run.dataset_version)
    return {feature["input"]: then.columns(feature["input"]) for feature in run.features if feature["fingerprint"]}


def _classified(saved: SavedClassifier, dataset: Dataset, split: str, machine: Machine) -> Predicted:
    ids, classes = dataset.rows(split).ids, saved.run.classes
    probabilities = np.full((len(ids), len(classes)), np.nan)
    with ExitStack() as stack:
        features = _vectors(saved.store, saved.run, dataset, split, machine, stack)
        skipped = {name: reason for feature in reversed(features) for name, reason in feature.skipped.items()}
        if not len(kept := reduce(np.intersect1d, (feature.positions for feature in features))):
            raise InputError(f"No row can be labelled. The first: {next(iter(skipped.values()))}. Mend the table.")
        probabilities[kept] = _probabilities(saved, features, kept)
    labels = np.where(np.isnan(probabilities[:, 0]), "", np.array(classes)[probabilities.argmax(axis=1)])
    return Predicted(ids, labels, classes, probabilities, skipped)


@again_if_removed
def _probabilities(saved: SavedClassifier, features: list[Embedded], positions: np.ndarray) -> np.ndarray:
    size = next(blocks(len(positions), sum(saved.widths) + 8 * len(saved.run.classes))).stop  # scores need room too
    streams = (recut(feature.blocks(positions), size) for feature in features)
    return np.concatenate([saved(*vectors) for vectors in zip(*streams, strict=True)])


def _vectors(
    store: Store, run: Run, dataset: Dataset, split: str, machine: Machine, stack: ExitStack
) -> list[Embedded]:
    """Each feature of the run. Those of one recipe are embedded together."""
    by_recipe, found = defaultdict(list), {}
    for place, feature in enumerate(run.features):
        if feature["fingerprint"]:
            by_recipe[feature["fingerprint"]].append((place, feature))
        else:
            found[place] = _imported(store, feature, dataset, split)
    for members in by_recipe.values():
        views = defaultdict(list)
        for _, feature in members:
            views[feature["input"]].append(feature["view"])
        version = store.show(_pinned(members[0][1], run.test_split), run.test_split, run.dataset)[0]
        made = stack.enter_context(
            embed(store, ModelSettings.from_json(version.settings), dataset, split, views, machine)
        )
        found |= {place: made[feature["input"], feature["view"]] for place, feature in members}
    return [found[place] for place in sorted(found)]


def _imported(store: Store, feature: dict[str, Any], dataset: Dataset, split: str) -> Embedded:
    name, ids = _pinned(feature, split), dataset.rows(split).ids
    selection = store.resolve(name, split, dataset.name)
    places = locate(ids, selection.ids)
    lacking = dict.fromkeys(ids[places < 0].tolist(), f"{name} has no vector for it")
    return Embedded(
        np.flatnonzero(places >= 0), lambda positions: selection.subset(places[positions]).blocks(), lacking
    )


def _pinned(feature: dict[str, Any], split: str) -> FeatureName:
    number = feature["versions"].get(split)
    return FeatureName(feature["model"], feature["input"], feature["view"], number and f"v{number}")


def _check_out(out: File | None, table: File | None) -> None:
    if out is None:
        return
    if Path(out).suffix.lower() != ".csv":
        raise InputError(f"Predictions are written as CSV. End the name {out} with .csv.")
    if table is not None and Path(out).resolve() == Path(table).resolve():
        raise InputError(f"--out would overwrite the table {table}. Choose another name.")


def _name_skipped(result: Predicted) -> None:
    if not (count := len(result.skipped)):
        return
    named = [f"  {name!r}: {reason}" for name, reason in list(result.skipped.items())[:NAMED_ROWS]]
    more = ["  --json names the others."] * (count > NAMED_ROWS)
    log.warning("%s", "\n".join([f"No label for {count:,} of {len(result):,} rows:", *named, *more]))
