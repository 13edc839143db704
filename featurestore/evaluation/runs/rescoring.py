"""Scoring a saved run again from its answers, so that it can stand in a table with others."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from featurestore.errors import FstoreError, InputError
from featurestore.evaluation.groups import groups_of
from featurestore.evaluation.questions.slices import cells_of, slice_scores
from featurestore.evaluation.runs.arrays import PREDICTIONS, VAL, ValAnswers, pack
from featurestore.evaluation.runs.run import Run
from featurestore.evaluation.runs.saved_classifier import pinned_selections
from featurestore.evaluation.setups import count_truncated
from featurestore.scores.draws import mean_interval
from featurestore.scores.intervals import group_numbers
from featurestore.scores.score import Score
from featurestore.util.arrays.joins import positions_of


def rescored(run: Run, score: Score) -> Run:
    """The run with `score` as its main one, and with its groups counted. The saved run stays as it is."""
    if run.n_groups is None:
        run = _with_groups(run)
    elif run.score == score.name:
        return run
    rows = run.predictions
    draws = run.target.answers(rows.labels, *run.draw_outputs())
    if not all(map(score.can_measure, draws)):
        raise InputError(f"The run {run.id} kept no probabilities, which {score.title} needs. Choose another --score.")
    if run.score != score.name:
        run = replace(
            run,
            score=score.name,
            scores={score.name: float(np.mean([score.require(answers) for answers in draws]))} | run.scores,
            val_scores=_val_scores(run, score),
            seeds=spread(run.seeds, score),
            draws=spread(run.draws, score),
            control=_without_interval(run.control),
            without_copies=_without_interval(run.without_copies),
        )
        run = sliced(run, list(dict.fromkeys(each["column"] for each in run.slices)))
    return replace(run, interval=list(mean_interval(score, draws, rows.groups)))


def sliced(run: Run, columns: Sequence[str]) -> Run:
    """The run with its slices by some columns of the table that it read. The saved run stays as it is."""
    if not columns:
        return run
    rows = run.predictions
    cells = cells_of(run.table(), run.test_split, rows.ids, columns)
    draws = run.target.answers(rows.labels, *run.draw_outputs())
    return replace(run, slices=slice_scores(cells, draws, rows.groups, run.target, run.scorer))


def spread(seeds: dict[str, Any] | None, score: Score) -> dict[str, Any] | None:
    """The scores over seeds or draws, with the mean and deviation of one of them."""
    if not seeds or score.name not in seeds:
        return None
    values = seeds[score.name]
    return seeds | {"mean": float(np.mean(values)), "std": float(np.std(values, ddof=1))}


def _with_groups(run: Run) -> Run:
    """A run that was saved without counting groups, with those of its table."""
    rows = run.predictions
    n_cut = 0
    with suppress(FstoreError):  # without its table, it keeps the groups that it saved
        dataset = run.store.dataset(run.dataset, run.dataset_version)
        positions = positions_of(rows.ids, dataset.rows(run.test_split).ids)
        if (positions >= 0).all():
            rows = replace(rows, groups=groups_of(dataset, run.test_split, positions))
    with suppress(FstoreError):  # its vectors may have been freed
        n_cut = count_truncated(pinned_selections(run.store, run, run.test_split, rows.ids))

    def file(name: str) -> bytes:
        return pack(vars(rows)) if name == PREDICTIONS else run.file(name)

    n_groups = int(group_numbers(rows.groups, len(rows.ids)).max()) + 1
    return replace(run, n_groups=n_groups, n_cut=n_cut, file=file)


def _val_scores(run: Run, score: Score) -> dict[str, float]:
    if score.name in run.val_scores or not run.val_split:
        return run.val_scores
    rows = ValAnswers(**run.arrays(VAL))
    [answers] = run.target.answers(rows.labels, run.outputs(rows))
    return run.val_scores | {score.name: score(answers)} if score.can_measure(answers) else run.val_scores


def _without_interval(scores: dict[str, Any] | None) -> dict[str, Any] | None:
    """Its interval is of another score, and the answers behind it were not saved."""
    return scores and scores | {"interval": None}
