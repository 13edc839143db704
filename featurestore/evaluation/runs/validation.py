"""A run's answers on its val rows, so that runs with different rows can be ranked on those that they share."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from featurestore.evaluation.runs.arrays import VAL, ValAnswers
from featurestore.evaluation.runs.run import Run
from featurestore.util.arrays.joins import positions_of


@dataclass(frozen=True)
class Standing:
    """What a run is ranked by."""

    score: float | None
    loss: float = np.inf
    shared_rows: int | None = None  # set if some runs of the table have other val rows as well


def standings(runs: Sequence[Run]) -> tuple[list[Standing], list[str]]:
    """A standing for each run, and notes on how far they compare."""
    found = [Standing(run.val_score) for run in runs]
    by_source = defaultdict(list)
    for index, run in enumerate(runs):
        if run.val_score is not None:
            # A run that saved no val answers is taken to share its rows with those that have as many.
            source = run.val_split or (run.protocol, run.n_val)
            by_source[run.dataset, source].append(index)
    notes = []
    apart = len(by_source) > 1
    for members in by_source.values():
        if len(members) < 2 or not runs[members[0]].val_split:
            continue
        answers = [ValAnswers(**runs[index].arrays(VAL)) for index in members]
        shared = _shared_rows(answers)
        rows = len(shared[0])
        if not rows:
            apart = True
            continue
        narrowed = any(len(each.ids) > rows for each in answers)
        for index, each, places in zip(members, answers, shared, strict=True):
            run = runs[index]
            loss = float(each.losses[places].mean())
            if narrowed:
                [on_shared] = run.target.answers(each.labels[places], run.outputs(each, places))
                found[index] = Standing(run.scorer(on_shared), loss, rows)
            else:
                found[index] = Standing(run.val_score, loss)
        if narrowed:
            notes.append(f"The setups have different val rows, so they are ranked on the {rows:,} that they share.")
    if apart:
        notes.append("Some runs have no saved val rows in common, so those are ranked on their own val scores.")
    return found, notes


def _shared_rows(answers: Sequence[ValAnswers]) -> list[np.ndarray]:
    """Where the rows that all have, under one label, stand in each."""
    first = answers[0]
    places = [positions_of(first.ids, each.ids) for each in answers]
    same = [(found >= 0) & (each.labels[found] == first.labels) for each, found in zip(answers, places, strict=True)]
    shared = np.logical_and.reduce(same)
    return [found[shared] for found in places]
