"""`fstore predict` and `fstore search`."""

import itertools
from collections import Counter
from typing import TYPE_CHECKING, Any, cast

import click

import featurestore
from featurestore.cli.common import dataset_option, device_option, emit, json_option, store_option, table
from featurestore.cli.root import fstore
from featurestore.util.plain_text import printable

if TYPE_CHECKING:
    from featurestore.evaluation.predicted import Predicted
    from featurestore.retrieval.search import Hit

SHOWN_ROWS = 20
CELL_WIDTH = 70
LEAST_CELL_WIDTH = 24

weights_option = click.option("--weights", multiple=True, metavar="DIR", help="Where a model's folder has moved to.")
trust_option = click.option("--trust-remote-code", is_flag=True, help="Run the code that a checkpoint brings with it.")


@fstore.command()
@click.argument("run")
@click.argument("table", required=False)
@click.option("--text", multiple=True, help="A text to label. Repeats. With several columns, write COLUMN=VALUE.")
@click.option("--image", multiple=True, metavar="FILE", help="Likewise, an image.")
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
    """Label texts, images, a split or a new TABLE with a saved RUN, or with a package's folder.

    New rows are embedded with the run's own recipes. The dataset stays as it is.
    """
    result = featurestore.predict(store, **{name: value for name, value in options.items() if value is not None})
    emit(as_json, result, lambda: _counts(result, options["out"]) if options["out"] else _first_rows(result))


def _counts(result: "Predicted", out: str) -> str:
    """How often the commonest labels were given, or the range of the numbers."""
    answers = [answer for _, answer, *_ in result.rows()]
    wrote = f"Wrote {len(result):,} rows to {out}."
    if result.task == "regression":
        numbers = [answer for answer in answers if answer is not None]
        return f"{wrote} They run from {min(numbers):.4g} to {max(numbers):.4g}." if numbers else wrote
    counts = Counter(label for answer in answers for label in _labels(answer) or ["(none)"])
    more = len(counts) - SHOWN_ROWS
    rows = [*counts.most_common(SHOWN_ROWS), *([(f"({more:,} more labels)", "")] if more > 0 else [])]
    return f"{table(['predicted', 'rows'], rows)}\n{wrote}"


def _first_rows(result: "Predicted") -> str:
    """Each row's cells, its answer, and the probability of each label in that."""
    columns = list(result.first_cells[0]) if result.first_cells else []
    width = max(LEAST_CELL_WIDTH, CELL_WIDTH // max(1, len(columns)))
    headers = ["id", *columns, "predicted", *([] if result.probabilities is None else ["confidence"])]
    rows = []
    for index, (name, answer, *shares) in enumerate(itertools.islice(result.rows(), SHOWN_ROWS)):
        row = [name, *(_short(result.first_cells[index][column], width) for column in columns), _answer(answer)]
        if shares:
            row.append(", ".join(f"{shares[result.classes.index(label)]:.3f}" for label in _labels(answer)))
        rows.append(row)
    text = table(headers, rows)
    more = len(result) - SHOWN_ROWS
    return f"{text}\n{more:,} more rows: --out FILE.csv writes them all." if more > 0 else text


def _labels(answer: str | list[str] | None) -> list[str]:
    return [answer] if isinstance(answer, str) else answer or []


def _answer(answer: str | list[str] | float | None) -> str:
    if isinstance(answer, float):
        return f"{answer:,.0f}" if abs(answer) >= 1000 else f"{answer:.4g}"
    return "(no label)" if answer == [] else ", ".join(_labels(answer))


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
@click.option("--exact", is_flag=True, help="Search every row. By default, 100,000 rows or more get an index.")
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
    found = cast(list[list["Hit"]], featurestore.search(store, **queries, **options))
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


def _short(cell: str | None, width: int = CELL_WIDTH) -> str:
    """A path keeps its end, and a text its start."""
    if cell is None or len(cell) <= width:
        return cell or ""
    return f"…{cell[1 - width :]}" if cell.startswith(("/", "s3://")) else f"{cell[: width - 1]}…"
