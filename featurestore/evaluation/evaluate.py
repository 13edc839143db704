"""From setups, filters or nothing to a ranked evaluation."""

from collections.abc import Sequence

from featurestore.datasets.dataset import Dataset
from featurestore.errors import FstoreError, InputError, NotFoundError, suggest, warn
from featurestore.evaluation.protocol import Method, PlannedRun
from featurestore.evaluation.runs.ranking import Evaluation, rank
from featurestore.evaluation.runs.run import Location
from featurestore.evaluation.setups import Setup
from featurestore.store import Store
from featurestore.store import open as open_store
from featurestore.util.progress import progress_bar

Names = str | Sequence[str]


def evaluate(
    store: Location,
    setups: Sequence[str],
    method: Method,
    dataset: str | None = None,
    models: Names = (),
    inputs: Names = (),
    reuse: bool = False,
) -> Evaluation:
    """Run a method on setups, and rank the runs. Every setup is checked before the first is fitted."""
    store = open_store(store)
    table = store.dataset(dataset)
    if setups and (models or inputs):
        raise InputError("Give either setups or the filters --model and --input, not both.")
    if setups:
        opened = {setup.name: setup for setup in (Setup(store, text, table) for text in setups)}
        planned = [PlannedRun(setup, method) for setup in opened.values()]
    else:
        planned = _usable(store, table, _matching(store, table, models, inputs), method)
    runs = []
    with progress_bar(method.classifier.name, len(planned), "setups") as bar:
        for each in planned:
            runs.append((reuse and each.earlier_run()) or each.run())
            bar.update()
    return rank(runs).with_warnings()


def _matching(store: Store, table: Dataset, models: Names, inputs: Names) -> list[str]:
    """The names of the stored features that pass the filters."""
    features = store.features(table)
    if not features:
        raise NotFoundError(f"The dataset {table.name!r} has no vectors. Run `fstore materialize --model MODEL` first.")
    for kind, names in (("model", models), ("input", inputs)):
        wanted = [names] if isinstance(names, str) else names
        known = dict.fromkeys(getattr(feature, kind) for feature in features)
        for name in wanted:
            if name not in known:
                raise NotFoundError(f"No stored feature has the {kind} {name!r}. {suggest(name, known)}")
        features = [feature for feature in features if not wanted or getattr(feature, kind) in wanted]
    if others := [f"{each.name}:{view}" for each in features for view in each.views if view != each.default_view]:
        listed = ", ".join(others[:3])
        if len(others) > 3:
            listed += f" and {len(others) - 3:,} more"
        warn(f"Only default views are scored. To score another, name it as a setup: {listed}.")
    return [feature.name for feature in features]


def _usable(store: Store, table: Dataset, features: Sequence[str], method: Method) -> list[PlannedRun]:
    """Plan a run for each feature. Unusable ones, such as the stale, are skipped and named, unless they are all."""
    planned = []
    refused = {}
    for feature in features:
        try:
            planned.append(PlannedRun(Setup(store, feature, table), method))
        except FstoreError as error:
            refused[feature] = error
    last = None if planned else refused.popitem()[1]
    for feature, reason in refused.items():
        if str(reason) != str(last):
            warn(f"Skipped {feature}. {reason}")
    if last:
        raise last
    return planned
