"""What a prediction takes from its rows' table: their first cells, and which of them the run has already seen."""

from collections.abc import Sequence
from dataclasses import replace

from featurestore.datasets import Dataset
from featurestore.evaluation.groups import row_contents
from featurestore.evaluation.predicted import Predicted
from featurestore.evaluation.runs.run import Run
from featurestore.util.names import parts_of

FIRST_ROWS = 20


def with_first_cells(result: Predicted, dataset: Dataset, split: str, columns: Sequence[str]) -> Predicted:
    """The result, with its first rows' cells in some text and image columns."""
    rows = dataset.head(split, FIRST_ROWS)
    shown = [column for column in columns if column in dataset.roles.content]
    return replace(result, first_cells=[{column: row[column] for column in shown} for row in rows])


def without_moved_rows(result: Predicted, run: Run, today: Dataset, split: str) -> Predicted:
    """Rows that the run learnt from may since have moved to a held-out split. Answering them there would flatter it."""
    learnt = parts_of(str(run.train_split))
    if split in learnt or split not in ("val", "test", run.test_split) or today.version == run.dataset_version:
        return result
    then = run.store.dataset(run.dataset, run.dataset_version)
    columns = [column for column in then.roles.content if column in today.roles.content]
    rows = set(_identities(today, split, columns))
    if split in then.splits:
        rows.difference_update(_identities(then, split, columns))
    reasons = {}
    for source in {*learnt, run.val_split}.intersection(then.splits):
        moved = rows.intersection(_identities(then, str(source), columns))
        reason = f"it stood in {source} when the run was fitted; evaluate again to score it as {split}"
        reasons.update({name: reason for name, _ in sorted(moved)})
    return result.without(reasons) if reasons else result


def _identities(dataset: Dataset, split: str, columns: Sequence[str]) -> list[tuple[str, bytes]]:
    """Ids may repeat across splits, so a row is known by its id and its cells."""
    return list(zip(dataset.rows(split).ids.tolist(), row_contents(dataset, split, columns).tolist(), strict=True))
