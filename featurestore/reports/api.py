"""From run ids to a file."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

from featurestore.datasets.changes import compare
from featurestore.errors import DamagedError, InputError, NotFoundError, warn
from featurestore.evaluation.runs.ranking import rank
from featurestore.evaluation.runs.run import Location, Run, list_runs, load_run
from featurestore.reports.contents import Report
from featurestore.reports.latex import to_latex
from featurestore.reports.markdown import to_markdown
from featurestore.reports.spreadsheet import to_csv
from featurestore.reports.webpage import to_html
from featurestore.store import Store
from featurestore.store import open as open_store
from featurestore.store.transfer.dumping import replacing

FORMATS = {".html": to_html, ".md": to_markdown, ".tex": to_latex, ".csv": to_csv}


def report(
    store: Location,
    *runs: str | Run | Iterable[str | Run],
    out: str | os.PathLike[str],
    dataset: str | None = None,
    title: str | None = None,
    published: Mapping[str, float] | None = None,
    notes: Sequence[str] = (),
) -> Path:
    """Write runs, or their ids, to `out`: .html, .md, .tex or .csv. With none, the newest of each setup and classifier.

    `published` gives, by run id, a macro-F1 to show beside the run's own. `notes` stand under the ranked table.
    """
    store, path = open_store(store), Path(out).expanduser()
    if not (write := FORMATS.get(path.suffix.lower())):
        raise InputError(f"Can't tell the format of {out}. End its name with .html, .md, .tex or .csv.")
    named = [run for each in runs for run in ([each] if isinstance(each, str | Run) else each)]
    if runs and not named:
        raise InputError("The list of runs is empty. Name some, or give no list for the newest.")
    ranked = rank(_named(store, named, dataset) if runs else _newest(store, dataset))
    contents = Report(
        store,
        ranked.runs,
        title or f"Results on {', '.join(dict.fromkeys(run.dataset for run in ranked))}",
        _figures(published or {}, ranked.runs),
        [*ranked.notes, *_outdated(store, ranked.runs)],
        [notes] if isinstance(notes, str) else list(notes),
    )
    text = write(contents)
    with replacing(path) as file:
        file.write(text.encode(errors="replace"))
    return path


def _named(store: Store, named: Sequence[str | Run], dataset: str | None) -> list[Run]:
    runs = [each if isinstance(each, Run) else load_run(store, each) for each in dict.fromkeys(named)]
    for run in runs:
        if dataset not in (None, run.dataset):
            raise InputError(f"The run {run.id} is of the dataset {run.dataset!r}, not {dataset!r}. Drop --dataset.")
    return runs


def _newest(store: Store, dataset: str | None) -> list[Run]:
    name = store.dataset(dataset).name
    runs = list_runs(store, name)
    if not (newest := {(run.setup, run.classifier, run.settings.get("question")): run for run in runs}):
        raise NotFoundError(f"The dataset {name!r} has no runs to report. Make some, as with `fstore logistic`.")
    if older := len(runs) - len(newest):
        warn(f"Left out {older:,} older runs of the same setups and classifiers. `fstore ls --runs` lists them.")
    return list(newest.values())


def _outdated(store: Store, runs: Sequence[Run]) -> Iterator[str]:
    """A newer table matters only if its rows or labels differ: defining an input makes a version too."""
    for name, version in dict.fromkeys((run.dataset, run.dataset_version) for run in runs):
        with suppress(NotFoundError, DamagedError):  # scores need no table
            if (newest := store.dataset(name)).version == version:
                continue
            if any(astuple(compare(store.dataset(name, version), newest))):
                yield f"Rows have changed since {name} v{version} was scored: the newest table is v{newest.version}."


def _figures(published: Mapping[str, float], runs: Sequence[Run]) -> list[float | None]:
    for run_id, figure in published.items():
        if run_id not in {run.id for run in runs}:
            raise InputError(f"There is a published figure for {run_id!r}, which is not in the report. Name that run.")
        if not 0 <= figure <= 1:
            raise InputError(f"The published macro-F1 for {run_id} is {figure}. Give a number from 0 to 1.")
    return [published.get(run.id or "") for run in runs]
