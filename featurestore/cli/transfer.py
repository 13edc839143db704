"""fstore import | dump"""

from typing import Any

import click

import featurestore
from featurestore.cli.browse import retained_notes, split_option
from featurestore.cli.common import dataset_option, emit, json_option, store_option, table
from featurestore.cli.root import fstore


@fstore.command("import")
@click.argument("feature", metavar="MODEL:INPUT")
@click.argument("file")
@click.option("--ids", metavar="FILE", help="For a .npy: its rows' ids, one on each line or as a .npy.")
@click.option("--table-order", is_flag=True, help="For a .npy: its rows follow the dataset's table.")
@click.option("--skip-unknown", is_flag=True, help="Skip the vectors whose ids the dataset lacks.")
@click.option("--replace", is_flag=True, help="Drop the stored vectors of the rows that the file doesn't name.")
@click.option("--split", multiple=True, metavar="NAME", help="The split that the file is for.  [default: all]")
@dataset_option
@store_option
@json_option
def import_vectors(feature: str, file: str, store: str, as_json: bool, **options: Any) -> None:
    """Store vectors that were made elsewhere.

    FILE is .npz or Parquet with `ids` and `vectors`, or a bare .npy with --ids or --table-order.
    Rows that it doesn't name keep the vectors that they have.
    """
    from featurestore.store.features.imported import count_retained

    opened = featurestore.open(store)
    versions = opened.import_vectors(feature, file, **options)
    dataset = opened.dataset(options["dataset"])
    retained = {version: count_retained(version, dataset) for version in versions}
    rows = [(v.path, f"{v.rows - retained[v]:,}", v.views[v.default_view], f"{v.n_skipped:,}") for v in versions]
    parts = [table(["imported", "rows", "width", "rows with no vector"], rows), *retained_notes(retained)]
    result = [version.to_json() | {"retained": retained[version]} for version in versions]
    emit(as_json, result, lambda: "\n".join(parts))


@fstore.command()
@click.argument("feature")
@click.option("--out", required=True, metavar="FILE", help="Ending in .npz, .parquet or .npy.")
@click.option("--ids", metavar="FILE", help="Where the ids go.  [default: NAME.ids.txt, for a .npy]")
@split_option
@dataset_option
@store_option
@json_option
def dump(feature: str, out: str, store: str, as_json: bool, **options: Any) -> None:
    """Write a feature's vectors to a file, in table order, with their ids, labels and splits."""
    dumped = featurestore.open(store).dump(feature, out, **options)
    ids = f", and their ids to {dumped.ids}" if dumped.ids else ""
    offsets = f" Each row's start is in {dumped.offsets}." if dumped.offsets else ""
    what = f"{dumped.rows:,} vectors" if dumped.tokens is None else f"{dumped.rows:,} rows' {dumped.tokens:,} tokens"
    emit(as_json, dumped, lambda: f"Wrote {what} of width {dumped.width} to {dumped.out}{ids}.{offsets}")
