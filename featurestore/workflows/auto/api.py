"""`auto`: search, stack, and compare with the plain setup."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from featurestore.datasets import Dataset
from featurestore.datasets.tasks import Task
from featurestore.engine.backends import Machine
from featurestore.engine.targets import listed
from featurestore.errors import InputError, NotFoundError, warn
from featurestore.evaluation.api import LOGISTIC_C, RIDGE_ALPHA
from featurestore.evaluation.evaluate import Names, Options
from featurestore.evaluation.protocol import PlannedRun
from featurestore.evaluation.runs.ranking import against_first, rank
from featurestore.evaluation.runs.run import Location, Run
from featurestore.evaluation.runs.saving import find_run, run_key
from featurestore.evaluation.setups import Setup, parse_setup
from featurestore.models.recipe import Precision
from featurestore.models.settings import ModelOptions
from featurestore.scores.catalog import resolve_score
from featurestore.scores.targets import TARGETS
from featurestore.store import Store
from featurestore.store import open as open_store
from featurestore.util.arguments import public
from featurestore.util.arrays.tokens import is_token_view
from featurestore.workflows.auto.answer import AutoEvaluation
from featurestore.workflows.auto.budget import Budget
from featurestore.workflows.auto.fitting import Fitter
from featurestore.workflows.auto.offers import joinable, joined_offers, text_offers, vector_offers
from featurestore.workflows.auto.pool import Pool
from featurestore.workflows.auto.saving import save
from featurestore.workflows.auto.search import Search
from featurestore.workflows.auto.sources import Source, StoredFeature, every_view, open_features, rows_with_vectors
from featurestore.workflows.auto.variants import as_it_is
from featurestore.workflows.compare import check_labelled, chosen_columns, resolve_models

log = logging.getLogger(__name__)

QUICK_NUMBERS = 2**20  # a plain setup of no more takes about a second
REVISION = 1  # raised when the same offers would give another stack


@public
def auto(
    store: Location,
    *models: str | Path,
    features: Names = (),
    columns: Names = (),
    budget: float | str | None = None,
    precision: Precision | None = None,
    score: str | None = None,
    target: str | None = None,
    task: Task | None = None,
    dataset: str | None = None,
    seed: int = 0,
    device: str | None = None,
    trust_remote_code: bool = False,
    reuse: bool = False,
) -> AutoEvaluation:
    """Find the best classifier that the vectors allow, without seeing a test label.

    It fits cheap learners on each view, on comparisons of pairs and on the texts' words, combines those that add
    something, fits them on train and val, and scores test once.

    Args:
        store: A store, or its path.
        *models: Presets, hub ids or folders. Their views are tried on a sample, and the best are materialized. With
            none, it uses every view that is stored.
        features: With no models, only these stored features.
        columns: Use only these text and image columns.
        budget: About the most time to take: seconds, or text such as `"10m"` or `"2h"`. By default there is no limit.
        precision: One precision for all models.
        score: What is tested, and what thresholds are chosen by. By default, "macro_f1" or "spearman".
        target: A column of the table to predict, in place of its labels.
        task: How to read the labels. By default, as they were found.
        dataset: Needed when the store holds several.
        seed: Sets samples and held-out rows.
        device: "cpu", "mps", "cuda" or "cuda:N", for embedding. By default it is the best here.
        trust_remote_code: Let a checkpoint run its own code.
        reuse: Take a saved run of the same versions, labels and options, if there is one.

    Returns:
        Two saved runs: the answer, and `logistic` (for regression, `ridge`) on the features joined.

    Example:
        ```python
        found = featurestore.auto(store, features=["minilm:claim", "minilm:evidence"])
        print(found[0].scores, found.explanation)
        ```
    """
    allowed = Budget(budget)
    options = Options(standardize=True, score=score, target=target, task=task, dataset=dataset, seed=seed, reuse=reuse)
    store = open_store(store)
    table = options.table(store)
    check_labelled(table)
    resolve_score(score, TARGETS[table.task])  # so that a typo fails before any model is run
    if models and features:
        raise InputError("Give either models to search or --feature, not both.")
    shown = chosen_columns(table, listed(columns))
    if models:
        machine = Machine(None, device, trust_remote_code)
        pool, stored = _searched(store, table, models, shown, precision, machine, allowed, options)
    else:
        pool, stored = _stored(store, table, listed(features), shown if columns else None, seed)
    sources = [each.source(pool) for each in stored]
    joined = joinable(sources, pool.train)
    answer = _stacked(store, pool, stored, sources, joined, allowed, options)
    runs = [answer]
    if allowed.left < 0 and len(pool) * sum(source.width for source in joined) > QUICK_NUMBERS:
        warn("There was no time left to fit the plain setup, for comparison. Raise --budget.")
    else:
        runs.append(_plain(store, pool.dataset, joined, options))
    return AutoEvaluation(against_first(runs), rank(runs).with_warnings().notes)


def auto_of_setups(
    store: Location,
    *setups: str,
    budget: float | str | None = None,
    score: str | None = None,
    target: str | None = None,
    task: Task | None = None,
    dataset: str | None = None,
    seed: int = 0,
    reuse: bool = False,
) -> AutoEvaluation:
    """`auto` as a step of an experiment file: one run, chosen among all the features of its setups."""
    allowed = Budget(budget)
    options = Options(score=score, target=target, task=task, dataset=dataset, seed=seed, reuse=reuse)
    store = open_store(store)
    pool, stored = _stored(store, options.table(store), setups, None, seed)
    sources = [each.source(pool) for each in stored]
    answer = _stacked(store, pool, stored, sources, joinable(sources, pool.train), allowed, options)
    return AutoEvaluation([answer], rank([answer]).with_warnings().notes)


def _stored(
    store: Store, table: Dataset, setups: Sequence[str], columns: Sequence[str] | None, seed: int
) -> tuple[Pool, list[StoredFeature]]:
    """The features of some setups, or else all, that show only some columns."""
    named = [feature for setup in setups for feature in parse_setup(store.stored_names(setup, table))]
    names = list(dict.fromkeys(named)) or every_view(store.features(table))
    if not named:
        names = [name for name in names if table.target not in table.inputs.get(name.input, ())]
    if columns is not None:
        names = [name for name in names if set(table.inputs.get(name.input, table.roles.content)) <= set(columns)]
    if not names:
        only_tokens = any(is_token_view(feature.default_view) for feature in store.features(table))
        raise NotFoundError(
            f"The dataset {table.name!r} has no {'pooled ' if only_tokens else ''}vectors"
            f"{'' if columns is None else ' of those columns'}. "
            "Name models to search, as in `fstore auto minilm`, or run `fstore materialize` first."
        )
    stored = open_features(store, table, names, strict=bool(named))
    if columns is None:
        columns = [column for each in stored for column in each.setup.columns]
    shown = [column for column in dict.fromkeys(columns) if column != table.target]
    return Pool(table, shown, rows_with_vectors(table, stored), seed), stored


def _searched(
    store: Store,
    table: Dataset,
    models: Sequence[str | Path],
    columns: Sequence[str],
    precision: Precision | None,
    machine: Machine,
    budget: Budget,
    options: Options,
) -> tuple[Pool, list[StoredFeature]]:
    """The surviving views of some models, materialized. A model whose vectors were imported gives those."""
    imported = [info for info in store.features(table) if info.model in models and info.newest.imported]
    embedded = [model for model in models if not any(info.model == model for info in imported)]
    if not embedded:
        return _stored(store, table, list(map(str, every_view(imported))), None, options.seed)
    asked = ModelOptions(precision=precision, trust_remote_code=machine.trust_remote_code)
    resolved = resolve_models(store, table.name, embedded, asked, machine.device)
    variants = [as_it_is(model, settings, table, columns) for model, settings in resolved.items()]
    pool = Pool(table, columns, _rows_with_cells(table, columns), options.seed)
    search = Search(store, pool, machine, budget)
    survivors = search.survivors(variants)
    for variant in survivors:
        search.materialize(variant)
    pool.follow(options.table(store))
    # Views of these models that were stored before cost nothing, so they are offered too.
    inputs = {variant.settings.name: variant.inputs for variant in (*variants, *survivors)}
    infos = [info for info in store.features(pool.dataset) if info.input in inputs.get(info.model, ())]
    usable = [info for info in infos if not info.stale and set(pool.splits) <= set(info.splits)]
    return pool, open_features(store, pool.dataset, every_view([*usable, *imported]), strict=True)


def _rows_with_cells(table: Dataset, columns: Sequence[str]) -> dict[str, np.ndarray]:
    usable = {}
    for split in table.splits:
        usable[split] = np.logical_or.reduce([table.cell_digests(column, split) != b"" for column in columns])
    return usable


def _stacked(
    store: Store,
    pool: Pool,
    stored: Sequence[StoredFeature],
    sources: Sequence[Source],
    joined: Sequence[Source],
    budget: Budget,
    options: Options,
) -> Run:
    score = resolve_score(options.score, pool.target)
    recorded: dict[str, Any] = {"seed": options.seed, "score": score.name, "columns": pool.columns}
    recorded |= {"task": pool.target.task, "target": pool.dataset.target}
    recorded["budget"] = budget.seconds if budget.bounded else None
    described = [each.setup.describe(pool.splits) for each in stored]
    key = run_key(pool.dataset, pool.splits, [REVISION, "auto", recorded, described])
    if options.reuse and (earlier := find_run(store, key)):
        return earlier
    offers = [*joined_offers(joined), *vector_offers(sources, pool.labelled(pool.train)), *text_offers(pool)]
    log.info("Choosing among %d blocks of %d views, on %s rows.", len(offers), len(sources), f"{len(pool.labels):,}")
    fitter = Fitter(pool, offers, score, budget)
    return save(store, fitter, fitter.run(), stored, recorded, key)


def _plain(store: Store, table: Dataset, joined: Sequence[Source], options: Options) -> Run:
    """What `logistic`, or for regression `ridge`, gives by default."""
    from featurestore.probes.linear import Logistic
    from featurestore.probes.ridge import Ridge

    classifier = Ridge(RIDGE_ALPHA) if table.task == "regression" else Logistic(LOGISTIC_C, 1000)
    setup = Setup(store, "+".join(str(source.name) for source in joined), table)
    log.info("Fitting the plain %s, to compare.", classifier.name)
    planned = PlannedRun(setup, options.method(classifier, table))
    return planned.earlier_run() or planned.run()
