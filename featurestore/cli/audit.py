"""`fstore audit`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

import featurestore
from featurestore.cli.common import dataset_option, device_option, emit, json_option, store_option, table
from featurestore.cli.results import target_option, task_option
from featurestore.cli.root import fstore
from featurestore.util.plain_text import printable

if TYPE_CHECKING:
    from featurestore.auditing.findings import Audit

MOST_COLUMNS = 10
MOST_LABELS = 30
SHOWN_CONFLICTS = 5
SHOWN_SUSPECTS = 20


@fstore.command()
@click.option("--similarity", default=0.95, show_default=True, help="The centred cosine from which vectors are near.")
@click.option("--labels", is_flag=True, help="Rank the rows by how likely their label is to be wrong.")
@click.option("--setup", "setups", multiple=True, metavar="SETUP", help="What ranks them.  [default: the best feature]")
@target_option
@task_option
@device_option
@dataset_option
@store_option
@json_option
def audit(store: str, as_json: bool, **options: Any) -> None:
    """Look for leaks between splits, conflicting or wrong labels, missing rows and shortcuts."""
    found = featurestore.audit(store, **options)
    emit(as_json, found, lambda: "\n\n".join(_sections(found)))


def _sections(found: "Audit") -> Iterator[str]:
    labels = sorted({label for counts in found.balance.values() for label in counts})
    names = [label or "unlabelled" for label in labels]
    sizes = [[split, *(f"{counts.get(label, 0):,}" for label in labels)] for split, counts in found.balance.items()]
    if len(labels) <= MOST_LABELS:
        yield table(*_narrow(["rows", *names], sizes))
    kinds = {"equal": found.exact_duplicates, "near": found.near_duplicates, "same": found.split_groups}
    shared = [
        [
            f"{kind} {each.what}",
            each.split,
            each.other,
            f"{each.rows:,} of {each.out_of:,}",
            " ~ ".join(each.examples[0]),
        ]
        for kind, sets in kinds.items()
        for each in sets
    ]
    conflicts = [
        [", ".join(f"{id} ({label})" for id, label in zip(each.ids[:6], each.labels, strict=False))]
        for each in found.conflicts[:SHOWN_CONFLICTS]
    ]
    counted = sorted({label for each in found.lost for label in each.out_of})
    if len(counted) > MOST_LABELS:  # only those that lose the most
        counted = sorted(counted, key=lambda label: -sum(each.lost.get(label, 0) for each in found.lost))[:MOST_LABELS]
    lost = [
        [each.what, *(f"{each.lost.get(label, 0):,} of {each.out_of.get(label, 0):,}" for label in counted)]
        for each in found.lost
    ]
    alone = [
        [
            each.feature,
            each.modality,
            each.score,
            *(f"{value:.3f}" for value in (each.val_score, *each.interval, each.chance)),
            f"{each.n_cut:,} of {each.n_val:,}",
        ]
        for each in found.alone
    ]
    suspects = [
        [each.id, each.split, _shown(each.label), _shown(each.suggested), f"{each.loss:.2f}"]
        for each in found.suspects[:SHOWN_SUSPECTS]
        if each.suggested != each.label
    ]
    for headers, rows in (
        (["across splits", "in", "also in", "rows", "example ids"], shared),
        (["equal content, different labels"], conflicts),
        _narrow(["rows missing", *(label or "unlabelled" for label in counted)], lost),
        (["one modality alone", "shows", "score", "on val", "95% from", "to", "chance", "truncated"], alone),
        (["likeliest mistakes", "split", "label", "suggested", "loss"], suspects),
    ):
        if rows:
            yield table(headers, rows)
    lines = [f"- {printable(line)}" for line in found.findings]
    if found.suspects:
        lines.append(f"- --json ranks all {len(found.suspects):,} labels, and `fstore report --labels` shows the rows.")
    yield "\n".join(lines) or "Nothing to report."


def _shown(label: str | float | list[str] | None) -> str:
    if isinstance(label, list):
        return ", ".join(label) or "(none)"
    return f"{label:.4g}" if isinstance(label, float) else str(label)


def _narrow(headers: list[str], rows: list[list[str]]) -> tuple[list[str], list[list[str]]]:
    """A table with a column for each label, turned on its side when the labels are many."""
    if len(headers) > MOST_COLUMNS and rows:
        headers, *rows = map(list, zip(headers, *rows, strict=True))
    return headers, rows
