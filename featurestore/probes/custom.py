"""A user's own classifier: a scikit-learn estimator or a torch module, as an object or as FILE.py:NAME."""

import inspect
from typing import Any

from featurestore.errors import InputError
from featurestore.probes.classifier import Classifier
from featurestore.probes.user_code import blamed_on, load_from_file


def load_classifier(
    source: Any, axes: dict[str, list[Any]], halving: bool, epochs: int | None, patience: int | None, device: str | None
) -> Classifier:
    """The classifier that `source` is or names, or with none the paper's MLP."""
    if source is None:
        from featurestore.probes.mlp.search import MlpProbe

        return MlpProbe(axes, halving, epochs, patience, device)
    name = _name_of(source)
    thing = source
    code = None
    if isinstance(source, str):
        name, thing, code = load_from_file(source)
    if (inspect.isclass(thing) or inspect.isfunction(thing)) and _needs_no_arguments(thing):
        with blamed_on(name):
            made = thing()
        thing = made if hasattr(made, "fit") else thing
    classifier: Classifier
    if hasattr(thing, "fit") and not inspect.isclass(thing):
        from featurestore.probes.estimators import Estimator

        if halving:
            raise InputError("--halving prunes by epoch, so it needs a torch module. Leave it out.")
        classifier = Estimator(name, thing, axes)
    elif callable(thing):
        from featurestore.probes.mlp.modules import ModuleProbe

        classifier = ModuleProbe(name, thing, axes, halving, epochs, patience, device)
    else:
        raise InputError(f"{name} is no scikit-learn estimator, torch module, or function that makes one.")
    classifier.options["custom"] = {"source": source if code else None, "code": code}
    return classifier


def _name_of(thing: Any) -> str:
    return getattr(thing, "__name__", type(thing).__name__)


def _needs_no_arguments(make: Any) -> bool:
    try:
        inspect.signature(make).bind()
    except TypeError:
        return False
    return True
