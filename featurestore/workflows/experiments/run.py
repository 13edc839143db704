"""Carry out an experiment file: check all of it, materialize what is missing, evaluate, report."""

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from featurestore.datasets import Dataset
from featurestore.engine.backends import Machine
from featurestore.engine.materialize import Materialized
from featurestore.errors import InputError, NotFoundError, suggest, warn
from featurestore.evaluation.questions.question import questions
from featurestore.evaluation.runs.ranking import Evaluation, rank
from featurestore.evaluation.runs.run import Location, Run
from featurestore.generative.task import Asking, make_task
from featurestore.models.recipe import Precision
from featurestore.reports.api import report, writer_for
from featurestore.scores.catalog import resolve_score
from featurestore.scores.targets import TARGETS
from featurestore.store import FeatureName, Store
from featurestore.store import open as open_store
from featurestore.store.catalog.naming import hub_ids
from featurestore.util.arguments import public
from featurestore.util.schema import located
from featurestore.workflows.compare import check_labelled
from featurestore.workflows.experiments.experiment_file import ExperimentFile, Step, read_experiment
from featurestore.workflows.experiments.needs import needs

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

FOR_EMBEDDING = ("prompt", "max_tokens", "long")


@dataclass(frozen=True)
class Experiment:
    """The outcome of an experiment file.

    Attributes:
        title: Its title.
        evaluation: All its runs, ranked together.
        published: The published figures, by run id.
        notes: The lines that stand under the report's table.
        materialized: What was computed and reused for each model.
        report: The report's path.
    """

    title: str
    evaluation: Evaluation
    published: dict[str, float]
    notes: list[str]
    materialized: list[Materialized]
    report: Path

    def to_pandas(self) -> "pd.DataFrame":
        """The evaluation's DataFrame, with the published figures."""
        frame = self.evaluation.to_pandas()
        return frame.assign(published=frame["run"].map(self.published))

    def _repr_html_(self) -> str:
        return self.evaluation._repr_html_()

    def to_json(self) -> dict[str, Any]:
        runs = [each.to_json() | {"published": self.published.get(str(each.id))} for each in self.evaluation]
        totals = {name: sum(getattr(each, name) for each in self.materialized) for name in ("computed", "reused")}
        return {"title": self.title, **totals, "runs": runs, "notes": self.notes, "report": self.report}


@public
def run(
    store: Location,
    file: str | os.PathLike[str],
    *,
    dataset: str | None = None,
    out: str | os.PathLike[str] | None = None,
    precision: Precision | None = None,
    inputs: Mapping[str, Sequence[str]] | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
) -> Experiment:
    """Carry out an experiment file: materialize, evaluate and report. A rerun does only what has changed.

    Args:
        store: A store, or its path.
        file: A TOML file, or the name of a shipped one, such as "small-trio".
        dataset: It replaces the file's.
        out: The report to write. By default it is NAME-DATASET.html.
        precision: One precision for all models, in place of any in the file.
        inputs: Inputs that the file uses, each as its columns.
        device: "cpu", "mps", "cuda" or "cuda:N". By default it is the best here.
        trust_remote_code: Let a checkpoint run its own code.

    Returns:
        The ranked runs, and the report's path.

    Example:
        ```python
        from pathlib import Path

        Path("mine.toml").write_text('evaluate = [{ kind = "knn", setups = ["minilm:claim"] }]')
        print(featurestore.run(store, "mine.toml", out="mine.md").evaluation)
        ```
    """
    store = open_store(store)
    machine = Machine(None, device, trust_remote_code)
    plan = read_experiment(file)
    table = store.dataset(dataset or plan.dataset).with_inputs({**plan.inputs, **(inputs or {})})
    _check_target(table, plan)
    out = Path(out or f"{plan.path.stem}-{table.name}.html")
    writer_for(out)
    if precision:  # it goes before any in the file
        models = {name: entry | {"precision": precision} for name, entry in plan.models.items()}
        plan = replace(plan, precision=precision, models=models)
    given: dict[str, Any] = {
        "device": device,
        "precision": plan.precision,
        "score": plan.score,
        "trust_remote_code": trust_remote_code,
    }
    given |= {"target": plan.target, "task": plan.task}
    plan = replace(plan, steps=[each for step in plan.steps for each in _by_model(step, plan.models, precision)])
    plan = _with_stored_names(store, table, plan)
    steps, features = _checked(store, table, plan, given)
    wanted = needs(features, plan.models, plan.precision)
    with located(str(plan.path)):
        views = [need.check(store, table, machine) for need in wanted]
        for step in steps:
            _check_model(store, table, step, given)

    made = []
    for need, own_views in zip(wanted, views, strict=True):
        made.append(need.materialize(store, table, machine, own_views))
        log.info("%s: %d computed, %d reused.", need.name, made[-1].computed, made[-1].reused)
    evaluation, published = _evaluated(store, table, steps, given)
    title = plan.title or plan.path.stem
    notes = [*plan.notes, *(plan.published_notes if published else ())]
    report(store, *evaluation, out=out, score=evaluation[0].score, title=title, published=published, notes=notes)
    return Experiment(title, evaluation, published, notes, made, out)


def _check_target(table: Dataset, plan: ExperimentFile) -> None:
    """All steps go into one table, so they predict one thing, which their scores and published figures must suit."""
    targets = set()
    for step in plan.steps:
        with located(step.place):
            options: dict[str, Any] = {"target": plan.target, "task": plan.task, "score": plan.score} | step.options
            labelled = table.with_target(options["target"], options["task"])
            check_labelled(labelled)
            asked = {name: options[name] for name in ("shots", "draws", "cv", "by", "where") if name in options}
            for question in questions(**asked):
                question.check(labelled)
            targets.add((labelled.target, labelled.task))
            if len(targets) > 1:
                raise InputError("It predicts something else than the step before. Give each target a file of its own.")
            if step.kind.asks_models and labelled.is_retargeted:
                raise InputError("zero-shot and finetune predict the dataset's own labels. Leave out target and task.")
            resolve_score(options["score"], TARGETS[labelled.task])
            score = resolve_score(plan.score, TARGETS[labelled.task])
            for setup, figures in step.setups.items():
                for figure in figures.values():
                    score.check(figure, f"The published figure of {setup}")


def _with_stored_names(store: Store, table: Dataset, plan: ExperimentFile) -> ExperimentFile:
    """The plan with each hub id in a setup replaced by its stored name, and known as that name's source."""
    models = dict(plan.models)
    steps = []
    for step in plan.steps:
        if step.kind.asks_models:
            steps.append(step)
            continue
        for hub_id in hub_ids("+".join(step.setups)):
            name = store.stored_names(hub_id, table)
            if not store.model_settings(table.name, name):
                models.setdefault(name, {"source": hub_id})
        setups = {store.stored_names(setup, table): figures for setup, figures in step.setups.items()}
        steps.append(replace(step, setups=setups))
    return replace(plan, steps=steps, models=models)


def _by_model(step: Step, models: dict[str, dict[str, Any]], precision: str | None) -> Iterator[Step]:
    """A step that asks models becomes one for each. Some of an entry's options are for embedding alone."""
    if not step.kind.asks_models:
        yield step
        return
    for name, figures in step.setups.items():
        entry = {key: value for key, value in models.get(name, {}).items() if key not in FOR_EMBEDDING}
        source = entry.pop("source", name)
        options = entry | step.options | ({"name": name} if source != name else {})
        yield replace(step, setups={source: figures}, options=options | ({"precision": precision} if precision else {}))


def _check_model(store: Store, table: Dataset, step: Step, given: dict[str, Any]) -> None:
    if step.kind.asks_models:
        [model] = step.setups
        options = given | step.options | {"dataset": table.name}
        asked: Any = {name: value for name, value in options.items() if name in Asking.__annotations__}
        make_task(store, model, asked, "", 0, bool(options.get("two_step")))


def _checked(
    store: Store, table: Dataset, plan: ExperimentFile, given: dict[str, Any]
) -> tuple[list[Step], list[FeatureName]]:
    """The steps with the setups that this dataset allows, and the features to materialize for them."""
    imported = {info.name for info in store.features(table) if info.newest.imported}
    steps = []
    features = list[FeatureName]()
    missing = list[str]()
    for step in plan.steps:
        with located(step.place):
            _rehearse(step, given)
            kept = {}
            for setup, figures in step.setups.items():
                own = _to_materialize(store, table, step.kind.features(setup), imported)
                if unknown := [feature.input for feature in own if feature.input not in table.inputs]:
                    missing += unknown
                else:
                    kept[setup] = figures
                    features += own
            if missing and not plan.skip_missing:
                raise _no_input(table, missing[0])
        if kept:
            steps.append(replace(step, setups=kept))
    if not steps:
        raise _no_input(table, missing[0])
    if missing:
        warn(f"Skipped the setups with inputs that {table.name!r} doesn't have: {', '.join(dict.fromkeys(missing))}.")
    return steps, features


def _to_materialize(store: Store, table: Dataset, features: list[FeatureName], imported: set[str]) -> list[FeatureName]:
    """The features that can be computed. Pinned and imported ones can't be, so they must be stored already."""
    fixed = [feature for feature in features if feature.ref or f"{feature.model}:{feature.input}" in imported]
    for feature in fixed:
        store.resolve(feature, table.splits[0], table.name)
    return [feature for feature in features if feature not in fixed]


def _no_input(table: Dataset, name: str) -> InputError:
    return InputError(
        f"The dataset {table.name!r} has no input {name!r}. {suggest(name, table.inputs)} "
        f"Or define it with --input {name}=COLUMN,COLUMN."
    )


def _rehearse(step: Step, given: dict[str, Any]) -> None:
    """Have a step check its options, by running it on an empty store."""
    with tempfile.TemporaryDirectory() as empty, suppress(NotFoundError):
        _evaluate(Store(empty), None, step, given)


def _evaluate(store: Store, dataset: str | None, step: Step, given: dict[str, Any]) -> Evaluation:
    taken = {name: value for name, value in given.items() if name in step.kind.keywords}
    return step.kind.evaluate(store, *step.setups, dataset=dataset, reuse=True, **taken | step.options)


def _evaluated(
    store: Store, table: Dataset, steps: list[Step], given: dict[str, Any]
) -> tuple[Evaluation, dict[str, float]]:
    """All runs ranked together, and the figures that were published for a dataset of this format or name."""
    runs: dict[object, Run] = {}
    published = {}
    said = set()
    corpus = table.roles.format or table.name
    for step in steps:
        evaluation = _evaluate(store, table.name, step, given)
        said.update(evaluation.notes)
        for each in evaluation:
            runs[each.id or each] = each
            written = next(iter(step.setups)) if step.kind.asks_models else each.setup
            figures = step.setups.get(written, {})
            if each.id and corpus in figures:
                published[each.id] = figures[corpus]
    ranked = rank(runs.values(), score=given["score"])
    replace(ranked, notes=[note for note in ranked.notes if note not in said]).with_warnings()
    return ranked, published
