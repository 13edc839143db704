"""The rows of a feature that are nearest to one of its rows, to a text or to an image."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from featurestore.datasets import Cell, ImageRef
from featurestore.engine.backends import Machine
from featurestore.engine.naming import Folders
from featurestore.engine.rows.windows import ImageSource, as_image
from featurestore.engine.stored_recipe import embed_rows
from featurestore.errors import InputError, NotFoundError, for_reader, warn
from featurestore.evaluation.runs.run import Location
from featurestore.evaluation.setups.spaces import SHARED_VIEWS
from featurestore.models.settings import ModelSettings
from featurestore.retrieval.nearest import Found, Metric, Neighbour, RowName, Where, nearest_in, passing, row_queries
from featurestore.store import Selection, Store
from featurestore.store import open as open_store
from featurestore.util.arguments import public
from featurestore.util.arrays.frames import data_frame

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

_NO_ROWS: dict[str, list[Any]] = {"distance": [], "id": [], "split": [], "label": []}


@dataclass(frozen=True)
class Hit(Neighbour):
    """A row that `search` found: a `Neighbour` with its content.

    Attributes:
        cells: The row's texts, and its images' locations, by column.
    """

    cells: dict[str, str | None]

    def to_row(self) -> dict[str, Any]:
        """Its fields and cells side by side. A cell whose column has a field's name gets the prefix "cell_"."""
        own: dict[str, Any] = {"distance": self.distance, "id": self.id, "split": self.split, "label": self.label}
        if self.approximate:
            own |= {"approximate": True, "recall": self.recall}
        taken = {*own, "query"}
        return own | {f"cell_{column}" if column in taken else column: cell for column, cell in self.cells.items()}


class Hits(list[Hit]):
    """The rows that one query found, nearest first."""

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each hit, with its distance, id, split, label and cells."""
        return data_frame([hit.to_row() for hit in self] or _NO_ROWS)


class HitsByQuery(list[Hits]):
    """The hits of each of several queries, in the queries' order."""

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each hit. `query` is its query's place, from 0."""
        rows = [{"query": place} | hit.to_row() for place, hits in enumerate(self) for hit in hits]
        return data_frame(rows or {"query": []} | _NO_ROWS)


@public
def search(
    store: Location,
    feature: str,
    *,
    id: str | Sequence[str] | None = None,
    text: str | Sequence[str] | None = None,
    image: "str | ImageSource | Sequence[str | ImageSource] | None" = None,
    k: int = 10,
    metric: Metric | None = None,
    split: str | None = None,
    where: Where = (),
    exact: bool = False,
    id_split: str | None = None,
    dataset: str | None = None,
    weights: Folders = (),
    device: str | None = None,
    trust_remote_code: bool = False,
) -> Hits | HitsByQuery:
    """Find the rows of a feature that are nearest to one of its rows, to a text or to an image.

    A text or an image is embedded with the feature's own recipe, and is not kept. A list of ids, texts or images is
    several queries, which load the model and read the vectors once.

    A feature of 100,000 rows or more is searched through an index, which the first search builds in the cache. Each
    hit then has `approximate` set, and the index's measured `recall`, which is 0.99 or more.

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
        where: Look only at the rows that pass these filters, each written as `COL=VALUE`.
        exact: Search every row, however large the feature is.
        id_split: The split of `id`, where ids repeat.
        dataset: Its name, if the store has several.
        weights: The new place of the model's folder, or of its adapter's, if that has moved.
        device: `"cpu"`, `"mps"`, `"cuda"` or `"cuda:N"`. By default, the best one here.
        trust_remote_code: Whether to run the code that a checkpoint brings with it.

    Returns:
        The rows, nearest first. For a list of queries, a list of those.

    Example:
        ```python
        for hit in featurestore.search(store, "minilm:claim", text="a flooded motorway", k=3):
            print(hit.distance, hit.id, hit.cells["claim"])
        ```
    """
    if (id is None) == (text is None and image is None):
        raise InputError("Give one query: --id, or else --text, --image or both.")
    store = open_store(store)
    name = store.feature_name(feature, dataset)
    rows = store.resolve(name, split, dataset)
    rows.check_pooled()
    own: list[RowName] = []
    if id is None:
        cells = _queries(text, image)
        view = view_for(rows, list(cells[0]), name.view)
        rows = rows if view == rows.view else store.resolve(name._replace(view=view), split, dataset)
        passing(rows, where)  # so that a slip in a filter is told before the model loads
        queries = _embedded(store, rows, cells, Machine(None, device, trust_remote_code), weights)
    else:
        among = rows if id_split == split else store.resolve(name, id_split, rows.dataset)
        queries, own = row_queries(among, _each(id))
    metric = metric or default_metric(rows.view)
    near = nearest_in(rows, queries, k, metric, own, where, exact)
    found = with_cells(near)
    log.info("The nearest rows of %s, by %s distance.", name._replace(view=rows.view), metric)
    if recall := near[0].recall:
        log.info(
            for_reader("This is approximate, at a measured recall of %.3f. With --exact, every row is searched."),
            recall,
        )
    return found if any(map(_is_several, (id, text, image))) else found[0]


def default_metric(view: str) -> Metric:
    return "cosine" if view in SHARED_VIEWS else "euclidean"


def with_cells(found: Sequence[Found]) -> HitsByQuery:
    """Each query's neighbours, with their rows' texts and images."""
    places = [list(zip(each.rows.splits.tolist(), each.rows.split_positions.tolist(), strict=True)) for each in found]
    by_split = defaultdict(list)
    for split, position in set(itertools.chain(*places)):
        by_split[split].append(position)
    cells = {}
    for split, positions in by_split.items():
        for position, row_cells in zip(positions, found[0].rows.dataset.cells(split, positions), strict=True):
            cells[split, position] = {column: _as_text(cell) for column, cell in row_cells.items()}
    hits = HitsByQuery()
    for each, own_places in zip(found, places, strict=True):
        pairs = zip(each.neighbours(), own_places, strict=True)
        hits.append(Hits(Hit(**vars(row), cells=dict(cells[place])) for row, place in pairs))
    return hits


def _as_text(cell: Cell | None) -> str | None:
    return cell.location if isinstance(cell, ImageRef) else cell


def _is_several(given: Any) -> bool:
    """Whether an argument is a list, an array or a Series of queries."""
    return isinstance(given, Collection) and not isinstance(given, str | bytes | ImageRef)


def _each(given: Any) -> list[Any]:
    several = list(given) if _is_several(given) else [given]
    if not several:
        raise InputError("The list of queries is empty. Give one or more.")
    return several


def _queries(text: Any, image: Any) -> list[dict[str, Cell]]:
    """Each query's cells. A single text goes with every image, and a single image with every text."""
    texts = _each(text)
    images = _each(image)
    if len(texts) == 1:
        texts *= len(images)
    if len(images) == 1:
        images *= len(texts)
    if len(texts) != len(images):
        raise InputError(f"{len(texts):,} texts can't be paired with {len(images):,} images. Give as many of each.")
    if text is not None and not all(isinstance(each, str) for each in texts):
        raise InputError("Each text to search for must be a string. Leave out the blank ones.")
    if image is not None and any(each is None for each in images):
        raise InputError("An image to search for is None. Leave it out.")
    return list(map(_query, texts, images))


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


def view_for(rows: Selection, kinds: list[str], asked: str | None) -> str:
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
    store: Store, rows: Selection, queries: list[dict[str, Cell]], machine: Machine, weights: Folders
) -> np.ndarray:
    """The queries' vectors, with each one's cells in the order of the stored rows' own."""
    shown = rows.dataset.kinds(rows.version.key.input)
    kinds = [kind for kind in dict.fromkeys([*shown, *queries[0]]) if kind in queries[0]]
    cells = [[query[kind] for kind in kinds] for query in queries]
    return embed_rows(store, ModelSettings.from_json(rows.version.settings), cells, rows.view, machine, weights)
