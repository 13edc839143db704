"""The rows of a feature that are nearest to one of its rows, to a text or to an image."""

import logging
from dataclasses import dataclass

import numpy as np

from featurestore.datasets import Cell, Dataset, ImageRef
from featurestore.engine.backends import Machine
from featurestore.engine.naming import Folders
from featurestore.engine.stored_recipe import embed_row
from featurestore.engine.windows import ImageSource, as_image
from featurestore.errors import InputError, NotFoundError, warn
from featurestore.evaluation.runs.run import Location
from featurestore.models.settings import ModelSettings
from featurestore.retrieval.nearest import Metric, Neighbour, nearest_rows
from featurestore.store import Selection, Store, parse_feature
from featurestore.store import open as open_store
from featurestore.util.arguments import public

log = logging.getLogger(__name__)

SHARED_VIEWS = ("projected", "sentence")  # trained for cosine, in one space for all of a model's towers


@dataclass(frozen=True)
class Hit(Neighbour):
    """A row that `search` found: a `Neighbour` with its content.

    Attributes:
        cells: The row's texts, and its images' locations, by column.
    """

    cells: dict[str, str | None]


@public
def search(
    store: Location,
    feature: str,
    *,
    id: str | None = None,
    text: str | None = None,
    image: "str | ImageSource | None" = None,
    k: int = 10,
    metric: Metric | None = None,
    split: str | None = None,
    id_split: str | None = None,
    dataset: str | None = None,
    weights: Folders = (),
    device: str | None = None,
    trust_remote_code: bool = False,
) -> list[Hit]:
    """Find the rows of a feature that are nearest to one of its rows, to a text or to an image.

    A text or an image is embedded with the feature's own recipe, and is not kept.

    Args:
        store: A store, or its folder or `s3://` URL.
        feature: Its name, as `MODEL:INPUT`, with a view or a version if wanted.
        id: The row to take as the query. It is not among the results.
        text: Or a text.
        image: Or an image: a path, an `s3://` URL, a file's bytes or a PIL image. A vision-language model takes
            both a text and an image.
        k: How many rows.
        metric: By default, cosine in the views `projected` and `sentence`, and Euclidean in the others.
        split: Look in this split alone.
        id_split: The split of `id`, where ids repeat.
        dataset: Its name, if the store has several.
        weights: The new place of the model's folder, or of its adapter's, if that has moved.
        device: `"cpu"`, `"mps"`, `"cuda"` or `"cuda:N"`. By default, the best one here.
        trust_remote_code: Whether to run the code that a checkpoint brings with it.

    Returns:
        The rows, nearest first.

    Example:
        ```python
        for hit in featurestore.search(store, "minilm:claim", text="a flooded motorway", k=3):
            print(hit.distance, hit.id, hit.cells["claim"])
        ```
    """
    if (id is None) == (text is None and image is None):
        raise InputError("Give one query: --id, or else --text, --image or both.")
    store = open_store(store)
    name = parse_feature(feature)
    vector = None
    rows = store.resolve(name, split, dataset)
    view = rows.view
    if id is None:
        query = _query(text, image)
        view = _view_for(rows, list(query), name.view)
        vector = _embedded(store, rows, query, view, Machine(None, device, trust_remote_code), weights)
    metric = metric or ("cosine" if view in SHARED_VIEWS else "euclidean")
    name = name._replace(view=view)
    near = nearest_rows(
        store, str(name), vector=vector, id=id, id_split=id_split, k=k, metric=metric, split=split, dataset=rows.dataset
    )
    log.info("The nearest rows of %s, by %s distance.", name, metric)
    return [Hit(**vars(row), cells=_cells(rows.dataset, row)) for row in near]


def _query(text: str | None, image: "str | ImageSource | None") -> dict[str, Cell]:
    """The query's cells by kind."""
    if text is not None and not text.strip():
        raise InputError("The text to search for is empty. Give --text some words.")
    cells: dict[str, Cell] = {}
    if image is not None:
        cells["image"] = as_image(image)
    if text is not None:
        cells["text"] = text
    return cells


def _view_for(rows: Selection, kinds: list[str], asked: str | None) -> str:
    """The view in which this kind of query and the rows can be compared."""
    version = rows.version
    key = rows.version.key
    if version.imported:
        raise InputError(f"{key.feature} was imported, so no recipe can embed a query. Search by --id.")
    traits = ModelSettings.from_json(version.settings).traits
    shown = rows.dataset.kinds(key.input)
    query, held = (" and ".join(sorted(set(each))) for each in (kinds, shown))
    tower = traits.tower_for(kinds)
    if not tower:
        raise InputError(f"{key.model} can't take {query} as a query. Search by {held}, or by --id.")
    if tower == traits.tower_for(shown):
        if query != held:
            warn(f"The query is {query} and the rows are {held}, so distances may mean little.")
        return rows.view
    shared = next((view for view in SHARED_VIEWS if view in traits.poolings), None)
    if shared is None or asked not in (None, shared):
        fix = f"Search {key.feature}:{shared}" if shared else f"Search by {held}"
        raise InputError(f"In the view {rows.view!r} of {key.model}, text and images share no space. {fix}.")
    if not all(shared in each.views for each in rows.versions):
        raise NotFoundError(
            f"Text and images meet in the view {shared!r}, which {key.feature} lacks. Run `fstore materialize "
            f"--dataset {key.dataset} --model {key.model} --input {key.input} --pooling {shared}`."
        )
    return shared


def _embedded(
    store: Store, rows: Selection, query: dict[str, Cell], view: str, machine: Machine, weights: Folders
) -> np.ndarray:
    """The query's vector, with its cells in the order of the stored rows' own."""
    shown = rows.dataset.kinds(rows.version.key.input)
    cells = [query[kind] for kind in dict.fromkeys([*shown, *query]) if kind in query]
    return embed_row(store, ModelSettings.from_json(rows.version.settings), cells, view, machine, weights)


def _cells(dataset: Dataset, row: Neighbour) -> dict[str, str | None]:
    (cells,) = dataset.cells(row.split, np.flatnonzero(dataset.rows(row.split).ids == row.id))
    return {column: cell.location if isinstance(cell, ImageRef) else cell for column, cell in cells.items()}
