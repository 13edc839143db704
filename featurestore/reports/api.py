"""From run ids to a file."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

from featurestore.datasets.changes import compare
from featurestore.errors import DamagedError, InputError, NotFoundError, warn
from featurestore.evaluation.runs.ranking import rank
from featurestore.evaluation.runs.run import Location, Run, list_runs, resolve_run
from featurestore.reports.contents import Report
from featurestore.reports.latex import to_latex
from featurestore.reports.markdown import to_markdown
from featurestore.reports.spreadsheet import to_csv
from featurestore.reports.webpage import to_html
from featurestore.store import Store
from featurestore.store import open as open_store
from featurestore.util.arguments import public
from featurestore.util.files import output_file

FORMATS = {".html": to_html, ".md": to_markdown, ".tex": to_latex, ".csv": to_csv}


@public
def report(
    store: Location,
    *runs: str | Run | Iterable[str | Run],
    out: str | os.PathLike[str],
    dataset: str | None = None,
    score: str | None = None,
    title: str | None = None,
    published: Mapping[str, float] | None = None,
    notes: Sequence[str] = (),
) -> Path:
    """Write saved runs as one web page, or as Markdown, LaTeX or CSV tables.

    Args:
        store: A store, or its path.
        *runs: Runs, their ids, or evaluations. With none, the newest run of each setup and classifier.
        out: The file to write, ending in .html, .md, .tex or .csv.
        dataset: Whose newest runs to take, when the store holds several.
        score: The score to rank and test by. By default it is the runs' own, or macro-F1 if theirs differ.
        title: The heading.
        published: By run id, a value of that score to show beside the run's own.
        notes: Lines to stand under the ranked table.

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
    if runs and not named:
        raise InputError("The list of runs is empty. Name some, or give no list for the newest.")
    ranked = rank(_named(store, named, dataset) if runs else _newest(store, dataset), score=score)
    contents = Report(
        store,
        ranked.runs,
        title or f"Results on {', '.join(dict.fromkeys(run.dataset for run in ranked))}",
        _figures(published or {}, ranked.runs),
        [*ranked.notes, *_outdated(store, ranked.runs)],
        [notes] if isinstance(notes, str) else list(notes),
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


def _newest(store: Store, dataset: str | None) -> list[Run]:
    name = store.dataset(dataset).name
    runs = list_runs(store, name)
    newest = {(run.setup, run.classifier, run.settings.get("question")): run for run in runs}
    if not newest:
        raise NotFoundError(f"The dataset {name!r} has no runs to report. Make some, as with `fstore logistic`.")
    if older := len(runs) - len(newest):
        warn(f"Skipped {older:,} older runs of the same setups and classifiers. `fstore ls --runs` lists them.")
    return list(newest.values())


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
