"""`fstore predict` and `fstore search`."""

import itertools
from collections import Counter
from typing import TYPE_CHECKING, Any

import click

import featurestore
from featurestore.cli.common import dataset_option, device_option, emit, json_option, store_option, table
from featurestore.cli.root import fstore
from featurestore.util.plain_text import printable

if TYPE_CHECKING:
    from featurestore.retrieval.search import Hit
    from featurestore.workflows.prediction.result import Predicted

SHOWN_ROWS = 20
CELL_WIDTH = 70

weights_option = click.option("--weights", multiple=True, metavar="DIR", help="Where a model's folder has moved to.")
trust_option = click.option("--trust-remote-code", is_flag=True, help="Run the code that a checkpoint brings with it.")


@fstore.command()
@click.argument("run")
@click.argument("table", required=False)
@click.option("--split", help="A split of the run's dataset.  [default: the one it was scored on]")
@click.option("--out", metavar="FILE.csv", help="Write id, predicted and p_LABEL for every row.")
@click.option("--classifier", metavar="FILE.py:NAME", help="The code of a run of your own classifier.")
@click.option("--id", metavar="COLUMN", help="The table's id column.  [default: the dataset's]")
@click.option("--format", help="As in `fstore dataset add`, like the next seven.")
@click.option("--image-folder", metavar="DIR")
@click.option("--download", is_flag=True, default=None)
@click.option("--separator")
@click.option("--encoding")
@click.option("--header-row", type=int)
@click.option("--sheet")
@click.option("--no-quotes", "quotes", flag_value=False, default=None)
@weights_option
@trust_option
@device_option
@store_option
@json_option
def predict(store: str, as_json: bool, **options: Any) -> None:
    """Label a split or a new TABLE with a saved RUN.

    New rows are embedded with the run's own recipes. The dataset stays as it is.
    """
    result = featurestore.predict(store, **{name: value for name, value in options.items() if value is not None})
    emit(as_json, result, lambda: _counts(result, options["out"]) if options["out"] else _first_rows(result))


def _counts(result: "Predicted", out: str) -> str:
    counts = Counter(label or "(none)" for label in result.predicted.tolist())
    return f"{table(['predicted', 'rows'], counts.most_common())}\nWrote {len(result):,} rows to {out}."


def _first_rows(result: "Predicted") -> str:
    rows = itertools.islice(result.rows(), SHOWN_ROWS)
    text = table(result.columns, ([f"{cell:.3f}" if isinstance(cell, float) else cell for cell in row] for row in rows))
    more = len(result) - SHOWN_ROWS
    return f"{text}\n{more:,} more rows: --out FILE.csv writes them all." if more > 0 else text


@fstore.command()
@click.argument("feature")
@click.option("--id", multiple=True, help="Find the rows nearest to this row.")
@click.option("--text", multiple=True, help="Or to this text.")
@click.option("--image", multiple=True, metavar="FILE", help="Or to this image. A vision-language model takes both.")
@click.option("--k", "-k", default=10, show_default=True, help="How many rows.")
@click.option(
    "--metric",
    type=click.Choice(["euclidean", "cosine"]),
    help="[default: cosine in the views projected and sentence, else euclidean]",
)
@click.option("--split", help="Look in this split alone.")
@click.option("--where", multiple=True, metavar="COL=VALUE", help="Look only at the rows with this cell.")
@click.option("--id-split", metavar="SPLIT", help="The split of --id, where ids repeat.")
@weights_option
@trust_option
@device_option
@dataset_option
@store_option
@json_option
def search(store: str, as_json: bool, **options: Any) -> None:
    """Find the rows of a FEATURE that are nearest to a row, a text or an image.

    Repeat --id, --text or --image for several queries. --json then gives a list of hits for each.
    """
    queries = {kind: given for kind in ("id", "text", "image") if (given := options.pop(kind))}
    found = featurestore.search(store, **queries, **options)
    if len(found) == 1:
        emit(as_json, found[0], lambda: _hits(found[0]))
    else:
        emit(as_json, found, lambda: _hits_by_query(queries, found))


def _hits_by_query(queries: dict[str, tuple[str, ...]], found: list[list["Hit"]]) -> str:
    tables = []
    for place, hits in enumerate(found):
        query = " ".join(_short(given[place % len(given)]) for given in queries.values())
        tables.append(f"{printable(query)}\n{_hits(hits)}")
    return "\n\n".join(tables)


def _hits(hits: list["Hit"]) -> str:
    rows = [(f"{hit.distance:.4g}", hit.id, hit.split, hit.label, *map(_short, hit.cells.values())) for hit in hits]
    return table(["distance", "id", "split", "label", *hits[0].cells], rows) if hits else "No row was found."


def _short(cell: str | None) -> str:
    """A path keeps its end, and a text its start."""
    if cell is None or len(cell) <= CELL_WIDTH:
        return cell or ""
    return f"…{cell[1 - CELL_WIDTH :]}" if cell.startswith(("/", "s3://")) else f"{cell[: CELL_WIDTH - 1]}…"
