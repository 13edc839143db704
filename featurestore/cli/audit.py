"""`fstore audit`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

import featurestore
from featurestore.cli.common import dataset_option, device_option, emit, json_option, store_option, table
from featurestore.cli.root import fstore
from featurestore.util.plain_text import printable

if TYPE_CHECKING:
    from featurestore.auditing.findings import Audit

MOST_COLUMNS = 10
SHOWN_CONFLICTS = 5


@fstore.command()
@click.option("--similarity", default=0.95, show_default=True, help="The centred cosine from which vectors are near.")
@device_option
@dataset_option
@store_option
@json_option
def audit(store: str, dataset: str | None, similarity: float, device: str | None, as_json: bool) -> None:
    """Look for leaks between splits, conflicting labels, missing rows and shortcuts."""
    found = featurestore.audit(store, dataset, similarity, device)
    emit(as_json, found, lambda: "\n\n".join(_sections(found)))


def _sections(found: "Audit") -> Iterator[str]:
    labels = sorted({label for counts in found.balance.values() for label in counts})
    names = [label or "unlabelled" for label in labels]
    sizes = [[split, *(f"{counts.get(label, 0):,}" for label in labels)] for split, counts in found.balance.items()]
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
    lost = [
        [each.what, *(f"{each.lost.get(label, 0):,} of {each.out_of.get(label, 0):,}" for label in labels)]
        for each in found.lost
    ]
    alone = [
        [
            each.feature,
            each.modality,
            *(f"{value:.3f}" for value in (each.val_macro_f1, *each.interval, each.chance)),
            f"{each.n_cut:,} of {each.n_val:,}",
        ]
        for each in found.alone
    ]
    for headers, rows in (
        (["across splits", "in", "also in", "rows", "example ids"], shared),
        (["equal content, different labels"], conflicts),
        _narrow(["rows missing", *names], lost),
        (["one modality alone", "shows", "val macro-F1", "95% from", "to", "chance", "truncated"], alone),
    ):
        if rows:
            yield table(headers, rows)
    yield "\n".join(f"- {printable(line)}" for line in found.findings) or "Nothing to report."


def _narrow(headers: list[str], rows: list[list[str]]) -> tuple[list[str], list[list[str]]]:
    """A table with a column for each label, turned on its side when the labels are many."""
    if len(headers) > MOST_COLUMNS and rows:
        headers, *rows = map(list, zip(headers, *rows, strict=True))
    return headers, rows
