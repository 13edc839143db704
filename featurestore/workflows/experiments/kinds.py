"""The kinds of evaluation that an experiment file can ask for."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import featurestore
from featurestore.evaluation.runs.ranking import Evaluation
from featurestore.evaluation.setups import parse_setup
from featurestore.probes.neighbours import METRICS
from featurestore.store import FeatureName

NOT_FROM_A_FILE = {"store", "dataset", "models", "inputs", "reuse", "device", "trust_remote_code"}
NOT_FROM_A_FILE |= {"name", "weights", "out"}  # [models] holds the first two, and a file must not choose where we write


@dataclass(frozen=True)
class Kind:
    """A function of the API, called as `function(store, *setups, dataset=, reuse=True, **options)`.

    It checks its options before it looks for the dataset, so that a call on an empty store rehearses it.
    """

    function: str
    features: Callable[[str], list[FeatureName]] = parse_setup  # what must be materialized for a setup
    choices: Mapping[str, Sequence[str]] = field(default_factory=dict)  # for options that it checks only when fitting
    asks_models: bool = False  # its setups are models, taken one at a time, with their entries under [models]

    @property
    def evaluate(self) -> Callable[..., Evaluation]:
        return getattr(featurestore, self.function)

    @property
    def keywords(self) -> dict[str, Any]:
        """The type of each keyword that the function takes."""
        hints = typing.get_type_hints(self.evaluate)
        found = {}
        for name, parameter in inspect.signature(self.evaluate).parameters.items():
            if parameter.kind is parameter.KEYWORD_ONLY:
                found[name] = hints[name]
            elif typing.get_origin(hints[name]) is typing.Unpack:
                found |= typing.get_type_hints(*typing.get_args(hints[name]))
        return found

    @property
    def options(self) -> dict[str, Any]:
        return {name: hint for name, hint in self.keywords.items() if name not in NOT_FROM_A_FILE}


KINDS = {
    "knn": Kind("knn", choices={"metric": METRICS}),
    "svm": Kind("svm"),
    "logistic": Kind("logistic"),
    "probe": Kind("probe"),
    "zero-shot": Kind("zero_shot", lambda model: [], asks_models=True),
    "finetune": Kind("finetune", lambda model: [], asks_models=True),
}
