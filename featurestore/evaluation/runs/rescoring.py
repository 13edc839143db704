"""Today's groups and interval for a run that was saved before groups were counted."""

from contextlib import suppress
from dataclasses import replace

from featurestore.errors import FstoreError
from featurestore.evaluation.groups import groups_of
from featurestore.evaluation.runs.run import PREDICTIONS, Run, pack
from featurestore.evaluation.runs.saved_classifier import pinned_selections
from featurestore.evaluation.runs.saving import uncertainty
from featurestore.evaluation.setups import count_cut
from featurestore.util.joins import positions_of


def rescored(run: Run) -> Run:
    """The run with its interval worked out again from its predictions. The saved run stays as it is."""
    if run.n_groups is not None:
        return run
    rows = run.predictions
    n_cut = 0
    with suppress(FstoreError):  # without its table, it keeps the groups that it saved
        table = run.store.dataset(run.dataset, run.dataset_version)
        positions = positions_of(rows.ids, table.rows(run.test_split).ids)
        if (positions >= 0).all():
            rows = replace(rows, groups=groups_of(table, run.test_split, positions))
    with suppress(FstoreError):  # its vectors may have been freed
        n_cut = count_cut(pinned_selections(run.store, run, run.test_split, rows.ids))

    def file(name: str) -> bytes:
        return pack(vars(rows)) if name == PREDICTIONS else run.file(name)

    return replace(run, **uncertainty(rows), n_cut=n_cut, file=file)
