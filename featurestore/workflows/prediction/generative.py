"""Label rows with a zero-shot or fine-tuned run: from its saved answers, or else by asking its model."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from featurestore.engine.backends import Machine
from featurestore.engine.naming import Folders, with_current_folders
from featurestore.evaluation.predicted import Predicted
from featurestore.evaluation.runs.run import Run
from featurestore.generative.answering import answered
from featurestore.generative.task import PromptedModel
from featurestore.store import Store
from featurestore.util.arrays.joins import positions_of
from featurestore.util.arrays.strings import for_caller
from featurestore.util.names import split_name
from featurestore.workflows.prediction.new_table import Like, read_new_table
from featurestore.workflows.prediction.stored_rows import with_first_cells, without_moved_rows


def ask_again(
    store: Store,
    run: Run,
    table: str | os.PathLike[str] | None,
    split: str | None,
    machine: Machine,
    weights: Folders,
    reading: dict[str, Any],
) -> Predicted:
    """Label rows with a generative run. The split that was scored is read as it was then, and any other as today."""
    then = store.dataset(run.dataset, run.dataset_version)
    task = PromptedModel.from_json(run.details, then, machine.device, machine.trust_remote_code)
    if table is not None:
        dataset, split = read_new_table(table, Like.of(then), task.columns, split, reading)
    elif (split := split_name(split or run.test_split)) == run.test_split:
        dataset = then
    else:
        dataset = store.dataset(run.dataset).with_fresh_images(inputs=task.question.images)
    ids = dataset.rows(split).ids
    saved = run.predictions
    places = positions_of(ids, saved.ids) if table is None and split == run.test_split else np.full(len(ids), -1)
    known = places >= 0
    if not known.all():
        task = replace(task, settings=with_current_folders(store, task.settings, weights))
    with answered(store, replace(task, dataset=dataset), split, ~known) as new:
        labels, shares = new.decided()
    predicted = np.full(len(ids), "", object)
    probabilities = None
    predicted[known] = saved.predicted[places[known]]
    predicted[list(new.rows)] = labels
    if saved.probabilities is not None:
        probabilities = np.full((len(ids), len(run.classes)), np.nan)
        probabilities[known] = saved.probabilities[places[known]]
        probabilities[list(new.rows)] = shares
    unlabelled = np.flatnonzero(predicted == "").tolist()
    skipped = {str(ids[at]): new.lacking.get(at, "the reply named no label") for at in unlabelled}
    result = Predicted(for_caller(ids), for_caller(predicted), run.classes, probabilities, skipped)
    if table is None:
        result = without_moved_rows(result, run, dataset, split)
    return with_first_cells(result, dataset, split, task.columns)
