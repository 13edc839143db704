"""`featurestore.load`. A package's path through here imports no store, no torch and no transformers."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from featurestore.errors import InputError
from featurestore.serving.models.model import Placement, ResidentModel
from featurestore.serving.packages.reading import load_package
from featurestore.util.arguments import public

if TYPE_CHECKING:
    from featurestore.evaluation.runs.run import Run
    from featurestore.store import Store

File = str | os.PathLike[str]


@public
def load(
    source: "File | Run",
    store: "Store | File | None" = None,
    *,
    classifier: Any = None,
    weights: File | Sequence[File] = (),
    device: str | None = None,
    trust_remote_code: bool = False,
) -> ResidentModel:
    """Load a package or a saved run, with its encoders, as a model that answers new rows.

    Args:
        source: A package's folder, a run, or a run's id.
        store: The store that holds the run of that id. A package needs none.
        classifier: For a run of your own classifier, that classifier again.
        weights: The new places of a run's model folders, if they have moved.
        device: `"cpu"`, `"mps"`, `"cuda"` or `"cuda:N"`. By default, a package's graphs run on the CPU, and all else
            on the best device here.
        trust_remote_code: Whether to run the code that a checkpoint brings with it.

    Returns:
        The model. Its `predict` takes strings, dicts or a DataFrame.

    Example:
        ```python
        model = featurestore.load(featurestore.list_runs(store)[0].id, store="store")
        print(model.predict(["a flooded motorway"]).predicted)
        ```
    """
    return load_model(source, store, Placement(device, trust_remote_code), classifier, weights)


def load_model(
    source: "File | Run",
    store: "Store | File | None",
    placement: Placement,
    classifier: Any = None,
    weights: File | Sequence[File] = (),
) -> ResidentModel:
    if folder := package_folder(source):
        if classifier is not None or weights:
            raise InputError("A package brings its own classifier and weights. Leave out --classifier and --weights.")
        return load_package(folder, placement)
    from featurestore.evaluation.runs.run import resolve_run
    from featurestore.serving.models.from_run import model_of_run

    if store is None and isinstance(source, str):
        raise InputError(f"There is no package folder {source!r}. If that is a run's id, name its store with --store.")
    run = resolve_run(store or "", source)  # type: ignore[arg-type]
    return model_of_run(run.store, run, classifier, weights, placement)


def package_folder(source: "File | Run") -> Path | None:
    """The folder that a source names, unless it can only be a run."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    return path if path.is_dir() or not isinstance(source, str) or {"/", os.sep} & set(source) else None
