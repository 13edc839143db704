"""A few rows embedded by a cached export, in less time than importing torch would take."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from featurestore.engine.onnx import cache
from featurestore.engine.onnx.support import in_precision
from featurestore.engine.resident import Content, vectors_of
from featurestore.engine.rows.windows import Encoded, Row, Window
from featurestore.errors import ModelError
from featurestore.models.settings import ModelSettings
from featurestore.util.host import usable_cores

if TYPE_CHECKING:
    from featurestore.engine.onnx.standalone.graph import GraphEncoder

# About what a CPU embeds while torch loads. More go to the engine, which may have a GPU.
MOST_ROWS = {"text": 1000, "image": 32}


def cached_encoder(
    settings: ModelSettings, views: Mapping[str, Sequence[str]], device: str | None, rows: int
) -> "CachedEncoder | None":
    """An encoder of each tower's views, if the rows are few and the cache has exports that stand alone.

    A CPU has no 16-bit export, so that of fp32 stands in: it gives what those vectors were rounded from.
    """
    if settings.recipe.precision in ("bf16", "fp16") and not settings.recipe.quantization:
        settings = in_precision(settings, "fp32")
    is_few = all(rows <= MOST_ROWS.get(tower, 0) for tower in views)
    if device not in (None, "cpu") or not is_few or not cache.has_any(settings.recipe):
        return None
    from featurestore.engine.onnx.standalone.graph import Graph, GraphEncoder

    folders = {}
    for tower, names in views.items():
        export = cache.find_standalone(settings.recipe, tower, names)
        if export is None:
            return None
        folders[tower] = export.folder
    graphs = {
        tower: msgspec.json.decode((folder / cache.STEPS).read_bytes(), type=Graph) for tower, folder in folders.items()
    }
    threads = 1 if rows == 1 else usable_cores()
    return CachedEncoder(settings, GraphEncoder(folders, graphs, views, "cpu", threads))


class CachedEncoder:
    """Stands in for the engine's `Encoder`."""

    def __init__(self, settings: ModelSettings, resident: "GraphEncoder") -> None:
        self.settings = settings
        self.resident = resident

    def encode(self, rows: Sequence[Row], view: str) -> np.ndarray:
        contents = Window.of(rows).rows
        return vectors_of(self.resident.embed(_tower(contents), contents), view)

    def embed(self, windows: Iterable[Window], views: Sequence[str], rows: int) -> Generator[Encoded, None, None]:
        from featurestore.engine.onnx.standalone.graph import NOT_FINITE

        for window in windows:
            tower = _tower(window.rows)
            embedded = {}
            unreadable = {}
            for place, outcome in enumerate(self.resident.compute(tower, window.rows)):
                if outcome == NOT_FINITE:  # a fault of the model, which must not be kept as one of the row
                    raise ModelError(f"The model gave NaN or infinity for {window.names[place]}. Check its weights.")
                if isinstance(outcome, str):
                    unreadable[place] = outcome
                else:
                    embedded[place] = outcome
            vectors = {view: np.array([each[view] for each in embedded.values()]) for view in views}
            truncated = self.resident.truncated(tower, [window.rows[place] for place in embedded])
            yield Encoded(window, list(embedded), vectors, truncated, unreadable)


def _tower(contents: Sequence[Content]) -> str:
    return "text" if isinstance(contents[0][0], str) else "image"
