"""Which model is best for this data? Each one's native embedding of text, image and both, under one classifier."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from xxhash import xxh3_64_hexdigest

from featurestore.datasets import Dataset
from featurestore.datasets.tasks import Task
from featurestore.engine.backends import can_take_windows
from featurestore.engine.materialize import materialize
from featurestore.engine.naming import marked_prompt, model_settings, save_variant
from featurestore.engine.rows.inputs import with_inputs
from featurestore.errors import InputError, suggest
from featurestore.evaluation.api import logistic, ridge
from featurestore.evaluation.questions.question import Columns, Shots, Where, questions
from featurestore.evaluation.runs.ranking import Evaluation
from featurestore.evaluation.runs.run import Location
from featurestore.evaluation.setups.spaces import SHARED_VIEWS
from featurestore.models.checkpoint import resolve_source
from featurestore.models.presets import presets
from featurestore.models.prompts.template import columns_of
from featurestore.models.recipe import Long, Precision
from featurestore.models.settings import ModelOptions, ModelSettings
from featurestore.scores.catalog import resolve_score
from featurestore.scores.targets import TARGETS
from featurestore.store import FeatureName, Store
from featurestore.store import open as open_store
from featurestore.util.arguments import public
from featurestore.util.names import slug

ALL_COLUMNS = "mm_all"
MOST_PAIRS = 6
Inputs = dict[str, tuple[str, ...]]


@dataclass(frozen=True)
class _Candidate:
    """A model, and the inputs that it is compared on."""

    model: str | Path
    settings: ModelSettings
    pooling: Literal["projected"] | None
    inputs: dict[str, Inputs]  # for "text", "image" and "both", where the model takes them

    def setup(self, modality: str) -> str:
        return "+".join(str(FeatureName(self.settings.name, name, self.pooling)) for name in self.inputs[modality])

    def pairs(self, modality: str) -> str:
        """The comparisons of its inputs of one space, as a setup. Likeness is no linear function of joined vectors."""
        features = self.setup(modality).split("+")
        two_towers = modality == "both" and "joint" not in self.settings.traits.towers
        if two_towers and (self.pooling or self.settings.traits.default_view) not in SHARED_VIEWS:
            return ""
        pairs = list(itertools.combinations(features, 2))
        if len(pairs) > MOST_PAIRS:
            pairs = pairs[: min(len(features) - 1, MOST_PAIRS)]  # the first against each other one
        return "+".join(map("~".join, pairs))


@public
def compare(
    store: Location,
    *models: str | Path,
    dataset: str | None = None,
    columns: Sequence[str] = (),
    prompt: str | None = None,
    long: Long | None = None,
    precision: Precision | None = None,
    score: str | None = None,
    target: str | None = None,
    task: Task | None = None,
    shots: Shots = (),
    draws: int | None = None,
    cv: int | None = None,
    by: Columns = (),
    where: Where = (),
    control: bool = False,
    seed: int = 0,
    device: str | None = None,
    trust_remote_code: bool = False,
) -> Evaluation:
    """Find which model is best for a dataset.

    It materializes what is missing, fits `logistic` on each model's text, image and both, and ranks on val.
    Columns that lie in one space, such as two texts or a dual encoder's text and image, are also compared by `~`.
    For numbers it fits `ridge`.

    Args:
        store: A store, or its path.
        *models: Presets, hub ids or folders.
        dataset: Needed when the store holds several.
        columns: Use only these text and image columns.
        prompt: A template for the texts, as `materialize` takes it. Each model is then stored as NAME-prompt-DIGEST.
        long: `"cut"` or `"windows"`, for texts past a model's limit. By default, a model that cuts some is also
            tried with windows, as NAME-windows.
        precision: One precision for all models.
        score: What val chooses and ranks by, and what is tested. By default "macro_f1", or "spearman" for numbers.
        target: Predict this column of the table, in place of its labels.
        task: How to read the labels, if not as `add_dataset` found.
        shots: Learn from only so many rows of each class or label, or of numbers so many in all. Each is a run.
        draws: How many times those rows are drawn. By default, 10.
        cv: Cross-validate the rows of train and val in so many folds, with groups kept whole.
        by: Also score the test rows by their cells in these columns.
        where: Use only the rows of every split that pass these filters, each written as `COL=VALUE`.
        control: Also run on shuffled labels.
        seed: Sets held-out rows and shuffles.
        device: "cpu", "mps", "cuda" or "cuda:N". By default it is the best here.
        trust_remote_code: Let a checkpoint run its own code.

    Returns:
        A saved run for each setup, the best on val first.

    Example:
        ```python
        featurestore.compare(store, "minilm", "siglip-base", columns=["claim", "claim_image"])[0].setup
        ```
    """
    store = open_store(store)
    asked = ModelOptions(precision=precision, trust_remote_code=trust_remote_code)
    table = store.dataset(dataset)
    if not models:
        raise InputError("Name the models to compare, such as: minilm siglip-base. `fstore models` lists the presets.")
    labelled = table.with_target(target, task)
    check_labelled(labelled)
    resolve_score(score, TARGETS[labelled.task])  # so that a typo fails before any model is run
    for question in questions(shots, draws, cv, by, where):
        question.check(labelled)
    chosen = chosen_columns(labelled, columns)
    resolved = resolve_models(store, table.name, models, asked, device)
    changed = ModelOptions(prompt=prompt and marked_prompt(store, table.name, prompt), long=long)
    planned = [_candidate(*_variant(store, table, *each, changed), table, chosen) for each in resolved.items()]

    def embed(candidate: _Candidate) -> bool:
        """Materialize a candidate, and say whether any text was cut."""
        done = materialize(
            store,
            candidate.model,
            dataset=table.name,
            name=candidate.settings.name,
            inputs={name: parts for inputs in candidate.inputs.values() for name, parts in inputs.items()},
            pooling=candidate.pooling or (),
            precision=precision,
            device=device,
            trust_remote_code=trust_remote_code,
        )
        return any(feature.cut for feature in done.features)

    candidates = list(planned)
    for candidate in planned:
        if embed(candidate) and not long and can_take_windows(candidate.settings):
            candidates.append(_in_windows(store, table, candidate))
            embed(candidates[-1])
    setups = [*_setups(candidates), *_compared(candidates, labelled.task)]
    evaluator: Callable[..., Evaluation] = ridge if labelled.task == "regression" else logistic
    options: dict[str, Any] = {"score": score, "target": target, "task": task, "control": control, "seed": seed}
    options |= {"shots": shots, "draws": draws, "cv": cv, "by": by, "where": where}
    return evaluator(store, *setups, dataset=table.name, reuse=True, **options)


def check_labelled(table: Dataset) -> None:
    if not any(map(table.labelled, table.splits)) or (table.task == "classes" and len(table.classes) < 2):
        raise InputError(
            f"The dataset {table.name!r} has fewer than two labels, so nothing can be scored. "
            "Add it again with --label COLUMN."
        )


def chosen_columns(table: Dataset, columns: Sequence[str]) -> list[str]:
    """Some text and image columns, or with none all of them, without the target."""
    for column in columns:
        if slug(column) not in table.roles.content:
            hint = suggest(column, table.roles.content)
            raise InputError(f"The dataset {table.name!r} has no text or image column {column!r}. {hint}")
    chosen = [column for column in table.roles.content if not columns or column in map(slug, columns)]
    if chosen == [table.target]:
        raise InputError(f"{table.target!r} is the target, and there is no other column to predict it from.")
    return [column for column in chosen if column != table.target]


def resolve_models(
    store: Store, dataset: str, models: Sequence[str | Path], asked: ModelOptions, device: str | None
) -> dict[str | Path, ModelSettings]:
    """The settings of several models, each under a name of its own."""
    resolved = {model: _settings(store, dataset, model, models, asked, device) for model in models}
    _check_names(list(resolved.values()))
    return resolved


def _settings(
    store: Store, dataset: str, model: str | Path, models: Sequence[str | Path], asked: ModelOptions, device: str | None
) -> ModelSettings:
    """Resolve a model. A folder whose name another model has takes its parents' names too: `a/best` is a-best."""
    resolve_settings = partial(model_settings, store, dataset, model, asked, device=device)
    names = _folder_names(model)
    if not names:
        return resolve_settings()
    for name in names:
        stored = store.model_settings(dataset, name)
        if stored and ModelSettings.from_json(stored).origin == resolve_source(str(model)):
            return resolve_settings(name)
    rivals = [_folder_names(other) or [slug(str(other))] for other in models]
    taken = {name for others in rivals if others != names for name in others}
    *shorter, longest = [name for name in names if name not in taken] or names
    for name in shorter:
        with suppress(InputError):  # the store has another model of that name; any other fault is raised below
            return resolve_settings(name)
    return resolve_settings(longest)


def _folder_names(model: str | Path) -> list[str]:
    """What a model's folder could be called, the shortest first."""
    if str(model) in presets():
        return []
    path = Path(resolve_source(str(model)))
    if not path.is_absolute():
        return []
    return [slug("/".join(path.parts[-count:])) for count in range(1, len(path.parts))]


def _check_names(resolved: Sequence[ModelSettings]) -> None:
    for one, other in itertools.combinations(resolved, 2):
        if one.name == other.name and one.source != other.source:
            raise InputError(
                f"{one.source} and {other.source} would both be stored as {one.name!r}. "
                "Run `fstore materialize --as NAME` on one, and compare it under that name."
            )


def _variant(
    store: Store, table: Dataset, model: str | Path, settings: ModelSettings, changed: ModelOptions
) -> tuple[str | Path, ModelSettings]:
    """A model under another prompt or treatment of long texts, by a name of its own. Else the model as it is."""
    suffixes = []
    if changed.prompt is not None and changed.prompt != settings.recipe.template:
        suffixes.append(f"prompt-{xxh3_64_hexdigest(changed.prompt.encode())[:6]}")
    if settings.recipe.with_long(changed.long) != settings.recipe:
        suffixes.append(str(changed.long))
    if not suffixes or set(settings.traits.towers) == {"image"}:
        return model, settings
    variant = save_variant(store, table.name, settings, "-".join(suffixes), changed)
    return variant.name, variant


def _in_windows(store: Store, table: Dataset, candidate: _Candidate) -> _Candidate:
    """The same candidate with long texts in windows. Its images alone would be the same, so they are left out."""
    settings = save_variant(store, table.name, candidate.settings, "windows", ModelOptions(long="windows"))
    inputs = {modality: each for modality, each in candidate.inputs.items() if modality != "image"}
    return replace(candidate, model=settings.name, settings=settings, inputs=inputs)


def _candidate(model: str | Path, settings: ModelSettings, table: Dataset, columns: Sequence[str]) -> _Candidate:
    traits = settings.traits
    inputs: dict[str, Inputs] = {}
    for column in columns:
        kind = table.roles.kind(column)
        if traits.tower_for([kind]):
            inputs.setdefault(kind, {})[column] = (column,)
    if not inputs:
        takes = " or ".join(traits.towers)
        raise InputError(f"{settings.name} takes {takes}, and there is no such column to compare on. Leave it out.")
    if len(inputs) == 2:
        inputs["both"] = _joint(table, columns) if "joint" in traits.towers else inputs["text"] | inputs["image"]
    if columns_of(settings.recipe.template):
        inputs = _for_prompt(table, settings, inputs)
    projected = "projected" in traits.poolings and traits.default_view != "sentence"
    return _Candidate(model, settings, "projected" if projected else None, inputs)


def _for_prompt(table: Dataset, settings: ModelSettings, usual: dict[str, Inputs]) -> dict[str, Inputs]:
    """The inputs under a prompt that names columns: its texts, and those with the images."""
    template = settings.recipe.template
    named = columns_of(template)
    others = [column for column in usual.get("text", ()) if column not in named and "{text}" in template]
    extended, names = with_inputs(table, others, settings)
    texts = {name: extended.inputs[name] for name in names}
    images = usual.get("image")
    if not images or "{image}" in template:
        return {"text": texts}
    if "joint" not in settings.traits.towers:
        return {"text": texts, "image": images, "both": texts | images}
    columns = (*named, *images, *others)
    return {"text": texts, "both": {slug("_".join(columns)): columns}}


def _joint(table: Dataset, columns: Sequence[str]) -> Inputs:
    """The dataset's own mixed inputs if they show each column once, or else one new input that shows all."""
    mixed = {
        name: parts
        for name, parts in table.inputs.items()
        if name != ALL_COLUMNS and len(set(table.kinds(name))) == 2 and set(parts) <= set(columns)
    }
    if sorted(itertools.chain(*mixed.values())) == sorted(columns):
        return mixed
    return {ALL_COLUMNS: tuple(sorted(columns, key=table.roles.kind))}


def _setups(candidates: Sequence[_Candidate]) -> list[str]:
    """Each model's own setups, and each text-only model joined with each image-only one."""
    own = [candidate.setup(modality) for candidate in candidates for modality in candidate.inputs]
    texts = [each.setup("text") for each in candidates if list(each.inputs) == ["text"]]
    images = [each.setup("image") for each in candidates if list(each.inputs) == ["image"]]
    return own + ["+".join(pair) for pair in itertools.product(texts, images)]


def _compared(candidates: Sequence[_Candidate], task: Task) -> list[str]:
    """Each model's pairs beside the features themselves, and for numbers, such as similarities, also alone."""
    setups = []
    for candidate in candidates:
        for modality in candidate.inputs:
            if pairs := candidate.pairs(modality):
                setups.append(f"{pairs}+{candidate.setup(modality)}")
                if task == "regression":
                    setups.append(pairs)
    return setups
