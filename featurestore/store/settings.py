"""The settings that each model was last run with, so that a flag left out changes nothing."""

import json

from featurestore.datasets.names import check_name
from featurestore.errors import DamagedError
from featurestore.store.backend import Backend
from featurestore.store.documents import Document, read_document, seal, well_formed
from featurestore.store.versions import list_versions

MODELS = "_fstore/models"


def settings_path(dataset: str, model: str) -> str:
    return f"{MODELS}/{check_name('model', model)}/{check_name('dataset', dataset)}.json"


def model_settings(backend: Backend, dataset: str, model: str) -> Document | None:
    """This dataset's, or else the newest under that name in any other."""
    if saved := _read(backend, settings_path(dataset, model)):
        return saved[1]
    # If the file is lost, the manifests still know.
    known = [(v.created, v.settings) for v in list_versions(backend, f"{dataset}/{model}") if v.settings]
    others = (entry.path for entry in backend.walk(f"{MODELS}/{model}") if entry.path.endswith(".json"))
    known = known or list(filter(None, (_read(backend, path) for path in others)))
    return max(known, key=lambda dated: dated[0])[1] if known else None


def all_model_settings(backend: Backend) -> list[Document]:
    """Those of every model and dataset, newest first."""
    paths = [entry.path for entry in backend.walk(MODELS) if entry.path.endswith(".json")]
    saved = filter(None, backend.map_small(lambda path: _read(backend, path), paths))
    return [settings for _, settings in sorted(saved, key=lambda dated: dated[0], reverse=True)]


def save_model_settings(backend: Backend, dataset: str, model: str, settings: Document) -> None:
    path = settings_path(dataset, model)
    saved = _read(backend, path)
    if saved is None or saved[1] != json.loads(json.dumps(settings)):
        backend.write(path, seal(path, {"settings": settings}))


def _read(backend: Backend, path: str) -> tuple[str, Document] | None:
    try:
        with well_formed(path):
            document = read_document(backend, path)
            return (str(document["created"]), dict(document["settings"])) if document else None
    except DamagedError:
        return None
