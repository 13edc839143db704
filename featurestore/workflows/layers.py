"""Which layer of a model is best for this data? Every layer and pooling, under one classifier."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from featurestore.datasets import Dataset
from featurestore.datasets.tasks import Task
from featurestore.engine.materialize import Pooling, materialize
from featurestore.engine.naming import model_settings
from featurestore.engine.rows.inputs import with_inputs
from featurestore.engine.targets import listed, towers_by_input
from featurestore.errors import InputError
from featurestore.evaluation.api import logistic, ridge
from featurestore.evaluation.evaluate import Names, Options
from featurestore.evaluation.runs.ranking import Evaluation
from featurestore.evaluation.runs.run import Location, Run
from featurestore.evaluation.runs.summary import describe_interval, number
from featurestore.models.recipe import Precision
from featurestore.models.settings import ModelOptions, ModelSettings
from featurestore.models.traits import Traits
from featurestore.models.views import View, views_for
from featurestore.scores.catalog import resolve_score
from featurestore.scores.targets import TARGETS
from featurestore.store import FeatureName
from featurestore.store import open as open_store
from featurestore.util.arguments import public
from featurestore.workflows.auto.variants import model_inputs, narrowest, useful_poolings
from featurestore.workflows.compare import check_labelled, chosen_columns


@dataclass(frozen=True, repr=False)
class LayerEvaluation(Evaluation):
    """An `Evaluation` of a model's views. It prints with a line for each layer, and a column for each pooling."""

    def _tables(self, style: str) -> Iterator[str]:
        from tabulate import tabulate

        by_inputs = defaultdict(list)
        for run in self.runs:
            by_inputs["+".join(dict.fromkeys(feature["input"] for feature in run.features))].append(run)
        for inputs, runs in by_inputs.items():
            cells = {View.parse(run.features[0]["view"]): _cell(run, best=run is runs[0]) for run in runs}
            poolings = sorted({view.pooling for view in cells})
            numbered = sorted({view.layer for view in cells if view.layer is not None})
            rows = []
            for layer in [*numbered, None]:
                name = "last" if layer is None else str(layer)
                rows.append([name, *(cells.get(View(pooling, layer), "") for pooling in poolings)])
            yield tabulate(rows, [f"layer, of {inputs}", *poolings], style, disable_numparse=True)
        best = self.runs[0]
        lines = [
            f"Each cell has {best.classifier}'s {best.scorer.title} on val, then on test with its 95% interval.",
            f"* The best on val. Of all, that is {best.setup}, in the run {best.id or '(not saved)'}.",
        ]
        yield tabulate([[line] for line in lines], tablefmt=style if style == "html" else "plain")


def _cell(run: Run, best: bool) -> str:
    return f"{number(run.val_score)}  {number(run.test_score)} {describe_interval(run.interval)}{' *' if best else ''}"


@public
def layers(
    store: Location,
    model: str | Path,
    *,
    inputs: Names = (),
    pooling: Pooling | Sequence[Pooling] = (),
    classifier: Literal["logistic", "ridge"] | None = None,
    precision: Precision | None = None,
    score: str | None = None,
    target: str | None = None,
    task: Task | None = None,
    dataset: str | None = None,
    seed: int = 0,
    device: str | None = None,
    trust_remote_code: bool = False,
) -> LayerEvaluation:
    """Score every layer and pooling of a model.

    It materializes the views that are missing, and saves a run for each, which `report` plots against the layer.

    Args:
        store: A store, or its path.
        model: A preset, a hub id, a folder, or a name that the store knows.
        inputs: Those to show it. Inputs of one tower are joined. By default, each column that the model takes.
        pooling: Only these. By default, all that can see the whole row.
        classifier: "ridge" is much faster. By default it is "logistic", or "ridge" for numbers.
        precision: What the model computes in.
        score: What val chooses and ranks by, and what is tested. By default "macro_f1", or "spearman" for numbers.
        target: Predict this column of the table, in place of its labels.
        task: How to read the labels, if not as `add_dataset` found.
        dataset: Needed when the store holds several.
        seed: Sets held-out rows.
        device: "cpu", "mps", "cuda" or "cuda:N". By default it is the best here.
        trust_remote_code: Let a checkpoint run its own code.

    Returns:
        A saved run for each view, the best on val first.

    Example:
        ```python
        print(featurestore.layers(store, "minilm", inputs="claim", pooling="mean", classifier="ridge"))
        ```
    """
    store = open_store(store)
    table = Options(target=target, task=task, dataset=dataset, seed=seed).table(store)
    check_labelled(table)
    resolve_score(score, TARGETS[table.task])  # so that a typo fails before the model is run
    if table.task == "regression" and classifier == "logistic":
        raise InputError("Logistic regression can't predict numbers. Give --classifier 'ridge'.")
    asked = ModelOptions(precision=precision, trust_remote_code=trust_remote_code)
    settings = model_settings(store, table.name, model, asked, device=device)
    table, names = _inputs(table, settings, listed(inputs))
    by_tower = defaultdict(list)
    for name, tower in towers_by_input(table, settings, names).items():
        by_tower[tower].append(name)
    views = {tower: _views(settings.traits, tower, listed(pooling)) for tower in by_tower}
    setups = []
    for tower, names in by_tower.items():
        materialize(
            store,
            model,
            dataset=table.name,
            inputs={name: table.inputs[name] for name in names},
            views=list(dict.fromkeys([settings.traits.default_view, *views[tower]])),
            precision=precision,
            device=device,
            trust_remote_code=trust_remote_code,
        )
        setups += [_setup(table, settings.name, names, view) for view in views[tower]]
    evaluator = ridge if classifier == "ridge" or table.task == "regression" else logistic
    found = evaluator(store, *setups, score=score, target=target, task=task, dataset=table.name, seed=seed, reuse=True)
    return LayerEvaluation(found.runs, found.notes)


def _inputs(table: Dataset, settings: ModelSettings, asked: Sequence[str]) -> tuple[Dataset, list[str]]:
    if asked:
        return with_inputs(table, asked, settings)
    taken = model_inputs(settings, table, chosen_columns(table, ()))
    return table.with_inputs(taken), narrowest(taken)


def _views(traits: Traits, tower: str, asked: Sequence[str]) -> list[str]:
    poolings = asked or useful_poolings(traits, tower)
    return views_for(poolings, ["all"], traits.poolings_of(tower), traits.towers[tower].depth)


def _setup(table: Dataset, model: str, inputs: Sequence[str], view: str) -> str:
    """The inputs joined. Two are compared for regression, since a number for a pair is mostly a similarity."""
    sign = "~" if table.task == "regression" and len(inputs) == 2 else "+"
    return sign.join(str(FeatureName(model, name, view)) for name in inputs)
