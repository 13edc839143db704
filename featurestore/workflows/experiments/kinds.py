"""The kinds of evaluation that an experiment file can ask for."""

import inspect
import os
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass, make_dataclass
from typing import Any, Literal

from featurestore.evaluation.api import knn, logistic, probe, ridge, svm
from featurestore.evaluation.runs.ranking import Evaluation
from featurestore.evaluation.setups import parse_setup
from featurestore.generative.finetune import finetune
from featurestore.generative.zero_shot import zero_shot
from featurestore.store import FeatureName
from featurestore.util.schema import parse
from featurestore.workflows.auto.api import auto_of_setups

NOT_FROM_A_FILE = {"store", "dataset", "models", "inputs", "reuse", "device", "trust_remote_code"}
NOT_FROM_A_FILE |= {"name", "weights", "out"}  # [models] holds the first two, and a file must not choose where we write


@dataclass(frozen=True)
class Kind:
    """A function of the API, called as `evaluate(store, *setups, dataset=, reuse=True, **options)`.

    It checks its options before it looks for the dataset, so that a call on an empty store rehearses it.
    """

    evaluate: Callable[..., Evaluation]
    asks_models: bool = False  # its setups are models, taken one at a time, with their entries under [models]

    def features(self, setup: str) -> list[FeatureName]:
        """What must be materialized for a setup."""
        return [] if self.asks_models else parse_setup(setup)

    @property
    def keywords(self) -> dict[str, Any]:
        """The type of each keyword that the function takes."""
        hints = typing.get_type_hints(self.evaluate)
        parameters = inspect.signature(self.evaluate).parameters
        return {name: hints[name] for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}

    def check(self, options: dict[str, Any]) -> None:
        """Refuse options that a file can't set, and values of the wrong type."""
        refused = NOT_FROM_A_FILE if self.asks_models else NOT_FROM_A_FILE - {"weights"}  # knn's are its votes'
        allowed = [(name, _in_toml(hint), None) for name, hint in self.keywords.items() if name not in refused]
        parse(make_dataclass("Options", allowed), options)


def _in_toml(hint: Any) -> Any:
    """A type as TOML can hold it. Paths are strings, and so are choices, which the function itself checks."""
    origin = typing.get_origin(hint)
    if origin in (types.UnionType, typing.Union):
        return typing.Union[tuple(map(_in_toml, typing.get_args(hint)))]  # noqa: UP007
    return str if origin in (os.PathLike, Literal) else hint


KINDS = {
    "knn": Kind(knn),
    "svm": Kind(svm),
    "logistic": Kind(logistic),
    "ridge": Kind(ridge),
    "probe": Kind(probe),
    "auto": Kind(auto_of_setups),
    "zero-shot": Kind(zero_shot, asks_models=True),
    "finetune": Kind(finetune, asks_models=True),
}
