"""The settings that each model was last run with, so that an omitted flag changes nothing."""

import json

from featurestore.errors import DamagedError
from featurestore.store.features.versions import list_versions
from featurestore.store.io.documents import Document, read_document, seal, well_formed
from featurestore.store.io.storage import Storage
from featurestore.util.names import check_name

MODELS = "_fstore/models"


def settings_path(dataset: str, model: str) -> str:
    return f"{MODELS}/{check_name('model', model)}/{check_name('dataset', dataset)}.json"


def model_settings(storage: Storage, dataset: str, model: str) -> Document | None:
    """A model's saved settings: this dataset's, or else the newest under that name in any other."""
    if saved := _read(storage, settings_path(dataset, model)):
        return saved[1]
    # If the file is missing, the manifests still know.
    known = [(v.created, v.settings) for v in list_versions(storage, f"{dataset}/{model}") if v.settings]
    others = (entry.path for entry in storage.walk(f"{MODELS}/{model}") if entry.path.endswith(".json"))
    known = known or list(filter(None, (_read(storage, path) for path in others)))
    return max(known, key=lambda dated: dated[0])[1] if known else None


def all_model_settings(storage: Storage) -> list[Document]:
    """The settings of every model and dataset, newest first."""
    paths = [entry.path for entry in storage.walk(MODELS) if entry.path.endswith(".json")]
    saved = filter(None, storage.map_small(lambda path: _read(storage, path), paths))
    return [settings for _, settings in sorted(saved, key=lambda dated: dated[0], reverse=True)]


def save_model_settings(storage: Storage, dataset: str, model: str, settings: Document) -> None:
    path = settings_path(dataset, model)
    saved = _read(storage, path)
    if saved is None or saved[1] != json.loads(json.dumps(settings)):
        storage.write(path, seal(path, {"settings": settings}))


def _read(storage: Storage, path: str) -> tuple[str, Document] | None:
    try:
        with well_formed(path):
            document = read_document(storage, path)
            return (str(document["created"]), dict(document["settings"])) if document else None
    except DamagedError:
        return None
