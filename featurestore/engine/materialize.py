"""Bring a model's features up to date with a dataset, computing only what the store lacks."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from featurestore.datasets import Dataset
from featurestore.engine.backends import Machine
from featurestore.engine.estimate import Estimate, estimate
from featurestore.engine.job import Job
from featurestore.engine.missing_images import report_missing, skip_missing
from featurestore.engine.naming import model_settings
from featurestore.engine.plan import plan
from featurestore.engine.targets import Target, find_targets, towers_by_input
from featurestore.engine.workers.layout import Workers
from featurestore.errors import InputError, suggest
from featurestore.models.settings import ModelOptions
from featurestore.store import Store
from featurestore.store import open as open_store
from featurestore.util.names import split_name


@dataclass(frozen=True)
class Stored:
    """One split of one feature, after the run."""

    feature: str
    split: str
    version: int | None  # None in a dry run, for a version that is yet to be made
    new: bool
    views: list[str]
    rows: int
    skipped: int
    cut: int


@dataclass(frozen=True)
class Materialized:
    model: str
    dataset: str
    precision: str
    computed: int  # distinct contents that ran through the model
    reused: int  # rows whose vector the store had, or that repeat a computed content
    skipped: int
    features: list[Stored]
    seconds: float
    load_seconds: float  # the part of `seconds` that went into finding and loading the model, if one was loaded
    provenance: dict[str, Any] = field(default_factory=dict)
    estimate: Estimate | None = None


def materialize(
    store: Store | str | Path,
    model: str | Path,
    *,
    dataset: str | None = None,
    splits: str | Sequence[str] = (),
    inputs: str | Sequence[str] | Mapping[str, Sequence[str]] = (),
    pooling: str | Sequence[str] = (),
    layers: int | Sequence[int] = (),
    name: str | None = None,
    backend: str | None = None,
    device: str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    share_credentials: bool = False,
    dry_run: bool = False,
    force: bool = False,
    rehash: bool = False,
    **options: Any,
) -> Materialized:
    """Embed a dataset's inputs with a preset, hub id or folder.

    An input is a name, or "NAME=COL,COL" to define one. `options` are the fields of ModelOptions: weights, revision,
    precision, prompt, max_tokens and trust_remote_code. What is left out stays as the store has it.
    `workers` spreads the work over that many processes on this machine, or on the Ray cluster at the address `ray`.
    `share_credentials` sends this process's AWS keys to a cluster that has no TLS.
    """
    started = time.perf_counter()
    store = open_store(store)
    asked = ModelOptions(**options)
    machine = Machine(backend, device, asked.trust_remote_code)
    crew = Workers(workers, ray, device, share_credentials) if ray or workers is not None else None
    stored_table = store.dataset(dataset)
    table, input_names = _with_inputs(stored_table, inputs)
    split_names = _splits(table, _listed(splits))
    looking = time.perf_counter()
    here = None if ray and device == "cuda" else device  # a cluster's cards needn't be in this machine
    settings = model_settings(store, table.name, model, asked, name, here, rehash, backend)
    look_seconds = time.perf_counter() - looking
    if not (asked.precision or store.model_settings(table.name, settings.name)):
        machine = replace(machine, precision_is_default=True)
    towers = towers_by_input(table, settings, input_names)
    table, missing_files = table.with_changed_images(rehash, inputs=list(towers))
    report_missing(table, missing_files, force)
    targets = find_targets(store, table, settings, towers, split_names, _listed(pooling), _listed(layers))
    skip_missing(targets, missing_files, store.reusable(settings.recipe.fingerprint))
    pending = [target for target in targets if force or not target.version]
    if pending and not ray:
        machine.require(settings.recipe.precision)
    for target in pending:
        target.version = None

    job = Job(store, stored_table, table, settings, machine, crew)
    cost = None
    if dry_run:
        works = plan(pending, store.reusable(settings.recipe.fingerprint, fresh=force)) if pending else []
        job.computed = sum(map(len, works))
        cost = estimate(settings, machine, table, pending, works)
    else:
        job.run(pending, force)

    features = [_stored(target, new=any(target is other for other in pending)) for target in targets]
    rows = sum(feature.rows for feature in features)
    skipped = sum(feature.skipped for feature in features)
    if not rows:
        first = targets[0]
        reasons = first.version.skipped() if first.version else first.contents.skipped
        reason = next(iter(reasons.values()), "the split is empty").rstrip(".")
        raise InputError(
            f"No row of {table.name!r} can be shown to {settings.name}. The first: {reason}. Mend the table."
        )
    return Materialized(
        model=settings.name,
        dataset=table.name,
        precision=settings.recipe.precision,
        computed=job.computed,
        reused=max(0, rows - job.computed),
        skipped=skipped,
        features=features,
        seconds=time.perf_counter() - started,
        load_seconds=job.load_seconds and job.load_seconds + look_seconds,
        provenance=job.provenance,
        estimate=cost,
    )


def _listed(given: Any) -> list[Any]:
    return list(dict.fromkeys([given] if isinstance(given, str | int) else given))


def _with_inputs(
    dataset: Dataset, inputs: str | Sequence[str] | Mapping[str, Sequence[str]]
) -> tuple[Dataset, list[str]]:
    if isinstance(inputs, Mapping):
        return dataset.with_inputs(inputs), list(inputs)
    parsed = [text.partition("=") for text in _listed(inputs)]
    defined = {
        name.strip(): [column.strip() for column in columns.split(",")] for name, sign, columns in parsed if sign
    }
    return dataset.with_inputs(defined) if defined else dataset, [name.strip() for name, _, _ in parsed]


def _splits(dataset: Dataset, asked: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys(map(split_name, asked)))
    if unknown := [name for name in names if name not in dataset.splits]:
        raise InputError(f"Dataset {dataset.name!r} has no split {unknown[0]!r}. {suggest(unknown[0], dataset.splits)}")
    return names or list(dataset.splits)


def _stored(target: Target, new: bool) -> Stored:
    feature = f"{target.key.model}:{target.key.input}"
    split = target.key.split
    if version := target.version:
        return Stored(feature, split, version.number, new, target.views, version.rows, version.n_skipped, version.n_cut)
    return Stored(feature, split, None, new, target.views, len(target.contents.ids), len(target.contents.skipped), 0)
