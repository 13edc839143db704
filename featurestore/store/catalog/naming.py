"""The name that a hub id is stored under, so that either may be typed."""

import re

from featurestore.errors import InputError
from featurestore.store.catalog.settings import model_settings
from featurestore.store.features.versions import version_reservations
from featurestore.store.io.storage import Storage
from featurestore.util.names import slug

_HUB_ID = re.compile(r"(^\s*|[+~]\s*)(\w[\w.-]*/\w[\w.-]*)(?=:|$)")


def hub_ids(text: str) -> list[str]:
    """The hub ids that stand for models in a model's name, a feature or a setup."""
    return [hub_id for _, hub_id in _HUB_ID.findall(text)]


def with_stored_names(storage: Storage, dataset: str, text: str) -> str:
    """A model's name, a feature or a setup, with each hub id replaced by the name that the dataset has for it."""
    return _HUB_ID.sub(lambda match: match[1] + _stored_name(storage, dataset, match[2]), text)


def _stored_name(storage: Storage, dataset: str, hub_id: str) -> str:
    """The name that `materialize` gives a hub id, unless the model is stored under a preset's or the user's own."""
    models = sorted({reservation.line.split("/")[1] for reservation in version_reservations(storage, dataset)})
    if slug(hub_id) in models:
        return slug(hub_id)
    found = []
    for model in models:
        settings = model_settings(storage, dataset, model) or {}
        if str(settings.get("source")).casefold() == hub_id.casefold() and not settings.get("adapter"):
            found.append(model)
    if len(found) > 1:
        raise InputError(f"{hub_id} is stored as {' and as '.join(found)}. Use one of those names.")
    return found[0] if found else slug(hub_id)
