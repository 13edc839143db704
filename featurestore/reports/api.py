"""From run ids to a file."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING

from featurestore.datasets.changes import compare
from featurestore.datasets.tasks import Task
from featurestore.errors import DamagedError, InputError, NotFoundError, warn
from featurestore.evaluation.runs.ranking import rank
from featurestore.evaluation.runs.run import Location, Run, list_runs, resolve_run
from featurestore.reports.contents import Report
from featurestore.reports.latex import to_latex
from featurestore.reports.markdown import to_markdown
from featurestore.reports.page.webpage import to_html
from featurestore.reports.spreadsheet import to_csv
from featurestore.reports.tables import method
from featurestore.store import Store
from featurestore.store import open as open_store
from featurestore.util.arguments import public
from featurestore.util.files import output_file

if TYPE_CHECKING:
    from featurestore.auditing.suspects import Suspect

FORMATS = {".html": to_html, ".md": to_markdown, ".tex": to_latex, ".csv": to_csv}


@public
def report(
    store: Location,
    *runs: str | Run | Iterable[str | Run],
    out: str | os.PathLike[str],
    dataset: str | None = None,
    target: str | None = None,
    task: Task | None = None,
    score: str | None = None,
    title: str | None = None,
    published: Mapping[str, float] | None = None,
    notes: Sequence[str] = (),
    labels: bool = False,
    rows: bool = True,
) -> Path:
    """Write saved runs as one web page, or as Markdown, LaTeX or CSV tables.

    Args:
        store: A store, or its path.
        *runs: Runs, their ids, or evaluations. With none, the newest run of each setup and classifier.
        out: The file to write, ending in .html, .md, .tex or .csv.
        dataset: Whose newest runs to take, when the store holds several.
        target: Take the newest runs that predict this column, and not the label.
        task: Take the newest runs of this task, when one column was read in several ways.
        score: The score to rank and test by. By default it is the runs' own, or the task's default if theirs differ.
        title: The heading.
        published: By run id, a value of that score to show beside the run's own.
        notes: Lines to stand under the ranked table.
        labels: Whether to look for label mistakes, as `audit` does, and show the likeliest.
        rows: Whether the file may hold single rows: their ids, text and pictures.

    Returns:
        The file's path.

    Example:
        ```python
        featurestore.report(store, out="report.html")
        ```
    """
    store = open_store(store)
    path = Path(out).expanduser()
    write = writer_for(path)
    named = [run for each in runs for run in ([each] if isinstance(each, str | Run) else each)]
    if runs and (target or task):
        raise InputError("--target and --task choose among the newest runs. Leave them out, or name no runs.")
    if labels and not rows:
        raise InputError("--labels shows single rows, which --no-rows leaves out. Give one of the two.")
    ranked = rank(_named(store, named, dataset) if runs else _newest(store, dataset, target, task), score=score)
    contents = Report(
        store,
        ranked.runs,
        title or _title(ranked.runs),
        _figures(published or {}, ranked.runs),
        [*ranked.notes, *_outdated(store, ranked.runs)],
        [notes] if isinstance(notes, str) else list(notes),
        _suspects(store, ranked[0]) if labels else None,
        rows,
    )
    text = write(contents)
    with output_file(path) as file:
        file.write(text.encode(errors="replace"))
    return path


def writer_for(out: Path) -> Callable[[Report], str]:
    """The format that a file's name asks for."""
    if out.suffix.lower() not in FORMATS:
        raise InputError(f"Can't tell the format of {out}. End its name with .html, .md, .tex or .csv.")
    return FORMATS[out.suffix.lower()]


def _named(store: Store, named: Sequence[str | Run], dataset: str | None) -> list[Run]:
    runs = [resolve_run(store, each) for each in dict.fromkeys(named)]
    for run in runs:
        if dataset not in (None, run.dataset):
            raise InputError(f"The run {run.id} is of the dataset {run.dataset!r}, not {dataset!r}. Drop --dataset.")
    return runs


def _newest(store: Store, dataset: str | None, target: str | None, task: Task | None) -> list[Run]:
    """Of one target and task. Unless they are given, those are the label's if it has runs, and else the last run's."""
    table = store.dataset(dataset)
    every = list_runs(store, table.name)
    runs = [run for run in every if task in (None, run.task)]
    column = table.with_target(target, task).target if target else None
    if target or any(run.target_column is None for run in runs):
        runs = [run for run in runs if run.target_column == column]
    if not runs:
        which = "such runs" if every else "runs"
        raise NotFoundError(f"The dataset {table.name!r} has no {which} to report. Make some, as with `fstore ridge`.")
    last = runs[-1]
    runs = [run for run in runs if (run.target_column, run.task) == (last.target_column, last.task)]
    if len(runs) < len(every) and not (target or task):
        warn(
            f"Skipped {len(every) - len(runs):,} runs of other targets or tasks. Choose those with --target or --task."
        )
    newest = {(run.setup, method(run), run.settings.get("question")): run for run in runs}
    if older := len(runs) - len(newest):
        warn(f"Skipped {older:,} older runs of the same setups and classifiers. `fstore ls --runs` lists them.")
    return list(newest.values())


def _suspects(store: Store, run: Run) -> Sequence["Suspect"]:
    from featurestore.auditing.audit import audit

    return audit(store, run.dataset, labels=True, target=run.target_column, task=run.task).suspects


def _title(runs: Sequence[Run]) -> str:
    title = f"Results on {', '.join(dict.fromkeys(run.dataset for run in runs))}"
    return f"{title}: {runs[0].target_column}" if runs[0].target_column else title


def _outdated(store: Store, runs: Sequence[Run]) -> Iterator[str]:
    """Warn of datasets whose rows or labels have changed. A version that only defines an input doesn't count."""
    for name, version in dict.fromkeys((run.dataset, run.dataset_version) for run in runs):
        with suppress(NotFoundError, DamagedError):  # scores need no table
            newest = store.dataset(name)
            if newest.version == version:
                continue
            if any(astuple(compare(store.dataset(name, version), newest))):
                yield f"Rows have changed since {name} v{version} was scored: the newest table is v{newest.version}."


def _figures(published: Mapping[str, float], runs: Sequence[Run]) -> list[float | None]:
    for run_id, figure in published.items():
        if run_id not in {run.id for run in runs}:
            raise InputError(f"There is a published figure for {run_id!r}, which is not in the report. Name that run.")
        runs[0].scorer.check(figure, f"The published figure for {run_id}")
    return [published.get(run.id or "") for run in runs]
