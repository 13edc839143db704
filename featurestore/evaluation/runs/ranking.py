"""Runs side by side: ranked on val, tested against the leader, with what would make the table mislead."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np

from featurestore.datasets.splits.groups import linked
from featurestore.errors import warn
from featurestore.evaluation.groups import FEW_GROUPS
from featurestore.evaluation.runs.rescoring import rescored
from featurestore.evaluation.runs.run import Difference, Run
from featurestore.evaluation.runs.summary import describe_rows, summary
from featurestore.evaluation.runs.validation import standings
from featurestore.scores.intervals import effective_groups, group_numbers
from featurestore.scores.paired_test import holm, paired_difference
from featurestore.util.joins import positions_of


@dataclass(frozen=True, repr=False)
class Evaluation(Sequence[Run]):
    """Runs, the best on val first."""

    runs: list[Run]
    notes: list[str]

    @overload
    def __getitem__(self, index: int) -> Run: ...
    @overload
    def __getitem__(self, index: slice) -> list[Run]: ...
    def __getitem__(self, index: int | slice) -> Run | list[Run]:
        return self.runs[index]

    def __len__(self) -> int:
        return len(self.runs)

    def __repr__(self) -> str:
        from tabulate import tabulate

        headers, rows = summary(self.runs)
        return tabulate(rows, headers, disable_numparse=True)

    def to_json(self) -> list[dict[str, Any]]:
        return [run.to_json() for run in self.runs]

    def with_warnings(self) -> "Evaluation":
        """Issue each note as a warning."""
        for note in self.notes:
            warn(note)
        return self


def rank(runs: Iterable[Run]) -> Evaluation:
    """Runs of any kinds. Those with no val score come last, as given: a test score never decides the order."""
    given = [rescored(run) for run in runs]
    found, val_notes = standings(given)
    pairs = sorted(zip(given, found, strict=True), key=lambda pair: (-pair[1].macro_f1, pair[1].log_loss))
    ordered = [replace(run, shared_val_macro_f1=each.macro_f1 if each.shared_rows else None) for run, each in pairs]
    tests = {index: test for index, run in enumerate(ordered) if index and (test := _against(ordered[0], run))}
    corrected = holm([test.p_value for test in tests.values()])
    tests = {index: replace(test, p_value=p) for (index, test), p in zip(tests.items(), corrected, strict=True)}
    ranked = [replace(run, difference=tests.get(index)) for index, run in enumerate(ordered)]
    notes = [*_own_notes(ranked), *_leak_note(ranked), *_mismatches(ranked), *val_notes, *_relabelled(ranked)]
    return Evaluation(ranked, notes)


def paired_rows(run: Run, other: Run) -> tuple[np.ndarray, np.ndarray]:
    """Where the test rows that both runs have, under the same label, stand in each one's predictions."""
    ours, theirs = _common_rows(run, other)
    same = run.predictions.labels[ours] == other.predictions.labels[theirs]
    return ours[same], theirs[same]


def _common_rows(run: Run, other: Run) -> tuple[np.ndarray, np.ndarray]:
    if (run.dataset, run.test_split) != (other.dataset, other.test_split):
        return np.empty(0, np.int64), np.empty(0, np.int64)
    places = positions_of(run.predictions.ids, other.predictions.ids)
    return np.flatnonzero(places >= 0), places[places >= 0]


def _paired_groups(sides: Sequence[tuple[np.ndarray | None, np.ndarray]]) -> np.ndarray | None:
    """Rows that either run keeps together. Runs of one table agree on those."""
    each = [groups[rows] for groups, rows in sides if groups is not None]
    return linked(*each) if each else None


def _against(leader: Run, run: Run) -> Difference | None:
    ours, theirs = paired_rows(run, leader)
    if not len(ours):
        return None
    rows = run.predictions
    groups = _paired_groups([(rows.groups, ours), (leader.predictions.groups, theirs)])
    gap, bounds, p = paired_difference(
        rows.labels[ours], rows.predicted[ours], leader.predictions.predicted[theirs], groups
    )
    return Difference(leader.setup, leader.id, len(ours), gap, bounds, p, p)


def _own_notes(runs: Sequence[Run]) -> Iterator[str]:
    """Each note once, with the setups that it concerns unless those are all."""
    concerned = defaultdict(list)
    for run in runs:
        for note in (*run.notes, *_few_groups(run)):
            concerned[note].append(run.setup)
    for note, setups in concerned.items():
        yield note if len(setups) == len(runs) else f"{', '.join(dict.fromkeys(setups))}: {note}"


def _few_groups(run: Run) -> Iterator[str]:
    if run.n_groups is not None and run.n_groups < FEW_GROUPS:
        yield f"The test has {describe_rows(run)}: too few to show anything. Add rows that share nothing with these."
    elif run.n_groups != run.n_test:
        group = group_numbers(run.predictions.groups, run.n_test)
        if effective_groups(group) < FEW_GROUPS - 0.5:
            yield (
                f"The test has {describe_rows(run)}, and the largest holds {np.bincount(group).max():,}: too few "
                "groups carry the score to show anything. Add rows that share nothing with these."
            )


def _leak_note(runs: Sequence[Run]) -> Iterator[str]:
    counts = {column: (rows, run.n_test) for run in runs for column, rows in run.overlap.items()}
    if shared := [f"{column} in {rows:,} of {total:,} rows" for column, (rows, total) in counts.items()]:
        yield f"Test content also stands in train ({', '.join(shared)}), so scores may flatter. See `fstore audit`."


def _mismatches(runs: Sequence[Run]) -> Iterator[str]:
    if len(precisions := dict.fromkeys(run.precision for run in runs if run.precision)) > 1:
        yield f"The setups differ in precision ({', '.join(precisions)}), which may explain a gap."
    if len(tables := dict.fromkeys(f"{run.dataset} v{run.dataset_version}" for run in runs)) > 1:
        yield f"The runs read different tables ({', '.join(tables)})."
    if len({run.protocol for run in runs}) > 1 or len({run.test_split for run in runs}) > 1:
        yield "The setups were chosen or scored on different splits, so their scores don't compare."
    elif any(_rows_differ(runs[0], run) for run in runs[1:]):
        yield "The setups have different rows: each is scored on its own, and differences use the test rows in common."
    if len(runs) > 1 and runs[0].val_macro_f1 is None:
        yield "No run has a val score, so differences are from the first."


def _relabelled(runs: Sequence[Run]) -> Iterator[str]:
    for run in runs[1:]:
        common, paired = len(_common_rows(run, runs[0])[0]), run.difference.n_paired if run.difference else 0
        if common > paired:
            yield (
                f"Labels were edited between {runs[0].classifier} on {runs[0].setup} and {run.classifier} on "
                f"{run.setup}: their difference leaves out the {common - paired:,} relabelled of {common:,} test rows, "
                "so it is not the gap between their scores. Evaluate both on one table."
            )


def _rows_differ(leader: Run, run: Run) -> bool:
    paired = len(_common_rows(run, leader)[0])
    return {paired, run.n_test} != {leader.n_test} or (
        bool(run.n_train and leader.n_train) and run.left_out != leader.left_out
    )
