"""Runs side by side: ranked on val, tested against the leader, with what would make the table mislead."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from featurestore.errors import InputError, warn
from featurestore.evaluation.groups import FEW_GROUPS
from featurestore.evaluation.questions.question import Columns
from featurestore.evaluation.runs.rescoring import rescored, sliced
from featurestore.evaluation.runs.run import Difference, Location, Run, resolve_run
from featurestore.evaluation.runs.summary import describe_rows, tables
from featurestore.evaluation.runs.validation import standings
from featurestore.scores.catalog import resolve_score
from featurestore.scores.draws import compare_means
from featurestore.scores.intervals import effective_groups, group_numbers
from featurestore.scores.paired_test import SIGNIFICANT, holm, is_clear
from featurestore.util.arguments import public
from featurestore.util.arrays.frames import data_frame
from featurestore.util.arrays.joins import linked, positions_of
from featurestore.util.plain_text import printable

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class Evaluation(Sequence[Run]):
    """A sequence of runs, the best on val first. It prints as their tables, also in a notebook.

    Attributes:
        runs: The runs.
        notes: What could make the table mislead.
    """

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
        return "\n\n".join(self._tables("simple"))

    def _repr_html_(self) -> str:
        # Without these classes, a notebook reads the text between two dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(self._tables("html"))}</div>'

    def _tables(self, style: str) -> Iterator[str]:
        """tabulate escapes the cells of HTML."""
        from tabulate import tabulate

        for headers, rows in tables(self.runs):
            cells = [list(map(printable, row)) for row in rows]
            yield tabulate(cells, list(map(printable, headers)), style, disable_numparse=True)

    def to_pandas(self) -> "pd.DataFrame":
        """A DataFrame with a line for each run: its scores, the main score's interval, and its paired test."""
        return data_frame([_line(run) for run in self.runs])

    def slices_to_pandas(self) -> "pd.DataFrame":
        """A DataFrame with a line for each slice of each run, from `by`."""
        return data_frame([_slice_line(run, each) for run in self.runs for each in run.slices])

    def to_json(self) -> list[dict[str, Any]]:
        return [run.to_json() for run in self.runs]

    def with_warnings(self) -> "Evaluation":
        """Issue each note as a warning."""
        for note in self.notes:
            warn(note)
        return self


def _slice_line(run: Run, record: dict[str, Any]) -> dict[str, Any]:
    low, high = record["interval"] or (np.nan, np.nan)
    named = {name: record[name] for name in ("column", "value", "n_test")}
    return {"setup": run.setup, "run": run.id, **named, **record["scores"], "low": low, "high": high}


def _line(run: Run) -> dict[str, Any]:
    gap = run.difference
    return {
        "setup": run.setup,
        "classifier": run.classifier,
        **({"shots": run.shots} if run.shots else {}),
        "run": run.id,
        "n_train": run.n_train,
        "n_test": run.n_test,
        "score": run.score,
        "val": run.val_score if run.shared_val_score is None else run.shared_val_score,
        **run.scores,
        "low": run.interval[0],
        "high": run.interval[1],
        "difference": gap.value if gap else np.nan,
        "p_value": gap.p_value if gap else np.nan,
        "settings": run.settings,
    }


@public
def rank(
    runs: Iterable[Run | str], *, score: str | None = None, by: Columns = (), store: Location | None = None
) -> Evaluation:
    """Order runs of any kinds by their val scores, and test each against the best.

    Runs with no val score come last, as given: a test score never decides the order. Few-shot runs follow the
    others, from the most shots to the fewest, and are ranked and tested among those with as many shots.
    Filtered runs follow the unfiltered in the same way.

    Args:
        runs: Runs, or their ids.
        score: The score to rank and test by. By default it is the runs' own, or the task's default if theirs differ.
        by: Also score each run's test rows by their cells in these columns.
        store: The store that holds the runs given by id. It is needed only if all are.

    Returns:
        The runs in order, each but the first with its `difference`.

    Example:
        ```python
        print(featurestore.rank(featurestore.list_runs(store), score="accuracy"))
        ```
    """
    given = _resolved(runs, store)
    if not given:
        return Evaluation([], [])
    _check_one_target(given)
    own_scores = {run.score for run in given}
    if score is None and len(own_scores) == 1:
        score = given[0].score
    scorer = resolve_score(score, given[0].target)
    columns = [by] if isinstance(by, str) else by
    given = [sliced(rescored(run, scorer), columns) for run in given]
    ranked: list[Run] = []
    notes: list[str] = []
    for shots in sorted({run.shots for run in given}, key=lambda shots: -(shots or np.inf)):
        alike = [run for run in given if run.shots == shots]
        if len(set(map(filters_of, alike))) > 1:
            notes.append("The runs were given different --where filters, so their scores don't compare.")
        for filters in sorted(set(map(filters_of, alike))):
            rivals, val_notes = _by_val([run for run in alike if filters_of(run) == filters])
            rivals = against_first(rivals)
            ranked += rivals
            notes += [*_mismatches(rivals), *val_notes, *_relabelled(rivals)]
    return Evaluation(ranked, list(dict.fromkeys([*_own_notes(ranked), *_leak_note(ranked), *notes])))


def filters_of(run: Run) -> tuple[str, ...]:
    """The conditions that chose a run's rows."""
    return tuple(sorted(run.options.get("where") or ()))


def _by_val(runs: Sequence[Run]) -> tuple[list[Run], list[str]]:
    """The runs in order, and notes on how far their val scores compare."""
    found, notes = standings(runs)
    merit = runs[0].scorer.merit
    ordered = []
    for index in sorted(range(len(runs)), key=lambda index: (-merit(found[index].score), found[index].loss)):
        shared = found[index].score if found[index].shared_rows else None
        ordered.append(replace(runs[index], shared_val_score=shared))
    return ordered, notes


def _resolved(runs: Iterable[Run | str], store: Location | None) -> list[Run]:
    given = [runs] if isinstance(runs, Run | str) else list(runs)
    store = store or next((run.store for run in given if isinstance(run, Run)), None)
    if store is None and given:
        raise InputError("rank() can't tell which store holds these runs. Give it store=.")
    return [resolve_run(store, run) for run in given if store is not None]


def _check_one_target(runs: Sequence[Run]) -> None:
    targets = dict.fromkeys(f"{run.target_column or 'the label'} ({run.task})" for run in runs)
    if len(targets) > 1:
        raise InputError(f"These runs predict different things: {', '.join(targets)}. Name the runs of one.")


def against_first(runs: Sequence[Run]) -> list[Run]:
    """The runs, each with its difference from the first, if they share test rows."""
    differences = [None, *(_against(runs[0], run) for run in runs[1:])]
    corrected = iter(holm([each.p_value for each in differences if each]))
    differences = [each and replace(each, p_value=next(corrected)) for each in differences]
    return [replace(run, difference=each) for run, each in zip(runs, differences, strict=True)]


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
    own = run.draw_outputs(ours)
    answers = run.target.answers(rows.labels[ours], *own, *leader.draw_outputs(theirs))
    gap, bounds, p_value = compare_means(run.scorer, answers[: len(own)], answers[len(own) :], groups)
    return Difference(leader.setup, leader.id, len(ours), run.score, gap, bounds, p_value, p_value)


def _own_notes(runs: Sequence[Run]) -> Iterator[str]:
    """Each note once, with the setups that it concerns unless those are all."""
    concerned = defaultdict(list)
    for run in runs:
        for note in (*run.notes, *_few_groups(run), *_test_against_interval(run)):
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


def _test_against_interval(run: Run) -> Iterator[str]:
    gap = run.difference
    if gap and gap.p_value < SIGNIFICANT and not is_clear(gap.p_value, gap.interval):
        yield (
            f"Its p is below {SIGNIFICANT}, yet the interval of its difference includes 0. These test rows favour one "
            "run too steadily for chance, but so few groups or rare labels carry the gap that one more could turn it. "
            "Take the difference as not shown."
        )


def _leak_note(runs: Sequence[Run]) -> Iterator[str]:
    counts = {column: (rows, run.n_test) for run in runs for column, rows in run.overlap.items()}
    if shared := [f"{column} in {rows:,} of {total:,} rows" for column, (rows, total) in counts.items()]:
        yield f"Test content also stands in train ({', '.join(shared)}), so scores may flatter. See `fstore audit`."


def _mismatches(runs: Sequence[Run]) -> Iterator[str]:
    if any(run.val_scores and run.chosen_by.name != run.score for run in runs):
        yield f"Some runs chose their settings by another score than {runs[0].scorer.title}."
    precisions = dict.fromkeys(run.precision for run in runs if run.precision)
    if len(precisions) > 1:
        yield f"The setups differ in precision ({', '.join(precisions)}), which may explain a gap."
    tables = dict.fromkeys(f"{run.dataset} v{run.dataset_version}" for run in runs)
    if len(tables) > 1:
        yield f"The runs read different tables ({', '.join(tables)})."
    if len({run.protocol for run in runs}) > 1 or len({run.test_split for run in runs}) > 1:
        yield "The setups were chosen or scored on different splits, so their scores don't compare."
    elif any(_rows_differ(runs[0], run) for run in runs[1:]):
        yield "The setups have different rows: each is scored on its own, and differences use the test rows in common."
    if len(runs) > 1 and runs[0].val_score is None:
        yield "No run has a val score, so differences are from the first."


def _relabelled(runs: Sequence[Run]) -> Iterator[str]:
    for run in runs[1:]:
        common = len(_common_rows(run, runs[0])[0])
        paired = run.difference.n_paired if run.difference else 0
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
