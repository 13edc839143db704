"""From setups, filters or nothing to a ranked evaluation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from featurestore.datasets.dataset import Dataset
from featurestore.datasets.tasks import Task
from featurestore.errors import FstoreError, InputError, NotFoundError, suggest, warn
from featurestore.evaluation.protocol import Method, PlannedRun
from featurestore.evaluation.questions.question import Columns, Question, Shots, Where, questions
from featurestore.evaluation.runs.ranking import Evaluation, rank
from featurestore.evaluation.runs.run import Location
from featurestore.evaluation.setups import Setup
from featurestore.probes.classifier import Classifier
from featurestore.scores.catalog import resolve_score
from featurestore.scores.targets import TARGETS
from featurestore.store import FeatureInfo, Store
from featurestore.store import open as open_store
from featurestore.util.arrays.tokens import is_token_view
from featurestore.util.progress import progress_bar

Names = str | Sequence[str]

MAX_SEED = 2**31


@dataclass(frozen=True)
class Options:
    """The keywords that the evaluators share. Making it checks those that need no dataset."""

    standardize: bool = False
    score: str | None = None
    target: str | None = None
    task: Task | None = None
    dataset: str | None = None
    models: Names = ()
    inputs: Names = ()
    seed: int = 0
    seeds: int = 1
    control: bool = False
    reuse: bool = False
    shots: Shots = ()
    draws: int | None = None
    cv: int | None = None
    by: Columns = ()
    where: Where = ()

    def __post_init__(self) -> None:
        if not 0 <= self.seed < MAX_SEED or self.seeds < 1:
            raise InputError(f"--seed must be from 0 to {MAX_SEED - 1}, and --seeds 1 or more.")
        if self.questions[0].shots and self.seeds > 1:
            raise InputError("Each few-shot draw has its own seed. Leave out --seeds, and raise --draws.")

    @property
    def questions(self) -> list[Question]:
        return questions(self.shots, self.draws, self.cv, self.by, self.where)

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Options":
        """Those that stand among a function's arguments."""
        return cls(**{each.name: arguments[each.name] for each in fields(cls) if each.name in arguments})

    def table(self, store: Store) -> Dataset:
        """The dataset, with the labels that are asked for."""
        return store.dataset(self.dataset).with_target(self.target, self.task)

    def method(self, classifier: Classifier, table: Dataset) -> Method:
        target = TARGETS[table.task]
        score = resolve_score(self.score, target)
        return Method(classifier, target, score, self.standardize, self.seed, self.seeds, self.control, table.target)


def evaluate(
    store: Location, setups: Sequence[str], classifier: Classifier | Callable[[Task], Classifier], options: Options
) -> Evaluation:
    """Run a classifier, or the one for the task, on setups, and rank the runs. All setups are checked first."""
    store = open_store(store)
    table = options.table(store)
    method = options.method(classifier(table.task) if callable(classifier) else classifier, table)
    methods = [replace(method, question=question) for question in options.questions]
    for each in methods:
        each.question.check(table)
    if setups and (options.models or options.inputs):
        raise InputError("Give either setups or the filters --model and --input, not both.")
    if setups:
        opened = {setup.name: setup for setup in (Setup(store, text, table) for text in setups)}
        planned = [PlannedRun(setup, each) for setup in opened.values() for each in methods]
    else:
        features = _matching(store, table, options.models, options.inputs)
        planned = _usable(store, table, _one_view_each(features, method.classifier.kind == "attention"), methods)
    runs = []
    with progress_bar(method.classifier.name, len(planned), "setups") as bar:
        for run in planned:
            runs.append((options.reuse and run.earlier_run()) or run.run())
            bar.update()
    return rank(runs).with_warnings()


def _matching(store: Store, table: Dataset, models: Names, inputs: Names) -> list[FeatureInfo]:
    """The stored features that pass the filters."""
    features = list(store.features(table))
    if not features:
        raise NotFoundError(f"The dataset {table.name!r} has no vectors. Run `fstore materialize --model MODEL` first.")
    for kind, names in (("model", models), ("input", inputs)):
        wanted = [store.stored_names(name, table) for name in ([names] if isinstance(names, str) else names)]
        known = dict.fromkeys(getattr(feature, kind) for feature in features)
        for name in wanted:
            if name not in known:
                raise NotFoundError(f"No stored feature has the {kind} {name!r}. {suggest(name, known)}")
        features = [feature for feature in features if not wanted or getattr(feature, kind) in wanted]
    return features


def _one_view_each(features: Sequence[FeatureInfo], tokens: bool) -> list[str]:
    """The name of each feature's default view. With `tokens`, of its token view: the last layer's, if it is stored."""
    names = []
    others = []
    for feature in features:
        views = [view for view in feature.views if is_token_view(view) == tokens]
        chosen = min(views) if tokens and views and feature.default_view not in views else feature.default_view
        names.append(feature.name if chosen == feature.default_view else f"{feature.name}:{chosen}")
        others += [f"{feature.name}:{view}" for view in views if view != chosen]
    if others:
        listed = ", ".join(others[:3])
        if len(others) > 3:
            listed += f" and {len(others) - 3:,} more"
        warn(f"Only default views are scored. To score another, name it as a setup: {listed}.")
    return names


def _usable(store: Store, table: Dataset, features: Sequence[str], methods: Sequence[Method]) -> list[PlannedRun]:
    """Plan the runs of each feature. Unusable ones, such as the stale, are skipped and named, unless they are all."""
    planned = []
    refused = {}
    for feature in features:
        try:
            setup = Setup(store, feature, table)
            planned += [PlannedRun(setup, method) for method in methods]
        except FstoreError as error:
            refused[feature] = error
    last = None if planned else refused.popitem()[1]
    for feature, reason in refused.items():
        if str(reason) != str(last):
            warn(f"Skipped {feature}. {reason}")
    if last:
        raise last
    return planned
