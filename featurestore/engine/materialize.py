"""Bring a model's features up to date with a dataset, computing only what is missing."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from featurestore.datasets import Dataset
from featurestore.engine.backends import Backend, Machine
from featurestore.engine.estimate import Estimate, check_room, estimate
from featurestore.engine.job import Job
from featurestore.engine.naming import model_settings
from featurestore.engine.plan import plan, reusable_for
from featurestore.engine.rows.inputs import with_inputs
from featurestore.engine.rows.missing_images import report_missing, skip_missing
from featurestore.engine.targets import AskedViews, Pooling, Target, find_targets, listed, towers_by_input
from featurestore.engine.workers.layout import Workers
from featurestore.errors import InputError, suggest
from featurestore.models.recipe import Long, Precision
from featurestore.models.settings import ModelOptions
from featurestore.store import FeatureName, Store
from featurestore.store import open as open_store
from featurestore.store.features.current import find_feature
from featurestore.util.arguments import public
from featurestore.util.arrays.frames import Records
from featurestore.util.names import split_name

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stored:
    """One split of one feature, after `materialize`.

    Attributes:
        feature: Its name, as `MODEL:INPUT`.
        split: The split's name.
        version: The version's number. In a dry run, None for a version that is yet to be made.
        new: Whether this call made the version, or would make it.
        views: The views that it holds.
        rows: How many rows have a vector.
        skipped: How many have none.
        cut: How many were truncated at the length limit.
    """

    feature: str
    split: str
    version: int | None
    new: bool
    views: list[str]
    rows: int
    skipped: int
    cut: int


@dataclass(frozen=True)
class Materialized:
    """What `materialize` did.

    Attributes:
        model: The name that the model is stored under.
        dataset: The dataset's name.
        precision: That of the model's recipe.
        computed: How many distinct contents ran through the model.
        reused: How many other rows got a vector, from the store or from a row of the same content.
        skipped: How many rows got none, for an empty cell or an unreadable image.
        features: Each split of each feature.
        seconds: How long the call took.
        load_seconds: The share of `seconds` that went into finding and loading the model, if one was loaded.
        provenance: The backend, device, libraries and path that computed the vectors.
        estimate: In a dry run, the tokens and the disk that the real one would take.
    """

    model: str
    dataset: str
    precision: str
    computed: int
    reused: int
    skipped: int
    features: list[Stored]
    seconds: float
    load_seconds: float
    provenance: dict[str, Any] = field(default_factory=dict)
    estimate: Estimate | None = None

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each split of each feature."""
        return Records(self.features).to_pandas()


@public
def materialize(
    store: Store | str | Path,
    model: str | Path,
    *,
    dataset: str | None = None,
    splits: str | Sequence[str] = (),
    inputs: str | Sequence[str] | Mapping[str, Sequence[str]] = (),
    pooling: Pooling | Sequence[Pooling] = (),
    layers: int | Sequence[int] | Literal["all"] = (),
    views: str | Sequence[str] = (),
    name: str | None = None,
    prompt: str | None = None,
    precision: Precision | None = None,
    max_tokens: int | None = None,
    long: Long | None = None,
    weights: str | Path | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    backend: Backend | None = None,
    device: str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    share_credentials: bool = False,
    dry_run: bool = False,
    force: bool = False,
    rehash: bool = False,
) -> Materialized:
    """Embed a dataset's inputs with a model, computing only the vectors that are missing from the store.

    An option of the recipe that is left out stays as the store has it, or else takes the model's default.

    Args:
        store: A store, or its folder or `s3://` URL.
        model: A preset, a hub id, a folder, or a name that the store knows.
        dataset: Its name, if the store has several.
        splits: Those to embed. By default, all.
        inputs: Those to embed. `"NAME=COL,COL"`, or a mapping of names to columns, defines one. By default, all
            that the model takes.
        pooling: Views to store beside the model's default one.
        layers: Layers to store views of. 0 is the embeddings, and -1 the last. `"all"` is every layer.
        views: Exactly these views, such as `"mean-l12"`, in place of the default one, `pooling` and `layers`.
            The model stops after the deepest layer that they read. Views that are stored already are kept.
            `"tokens"` and `"tokens-l12"` store a vector for each token.
        name: The name to store the model under.
        prompt: A template such as `"query: {text}"`, or `"chat"` for the model's chat format. One that names
            columns, as in `"{speaker} said: {claim}"`, makes an input of them, here `speaker_claim`.
        precision: What the model computes in.
        max_tokens: The most tokens that the model is shown at once.
        long: What becomes of a longer text: `"cut"` truncates it, and `"windows"` pools up to 32 overlapping windows.
        weights: A folder to take the model's files from.
        revision: A hub model's branch, tag or commit.
        trust_remote_code: Whether to run the code that a checkpoint brings with it.
        backend: By default, the fastest that is ready.
        device: `"cpu"`, `"mps"`, `"cuda"` or `"cuda:N"`. By default, the best one here.
        workers: How many processes to spread the work over: one for each GPU, or for each share of the cores.
        ray: The `"HOST:PORT"` of a Ray cluster to run the workers on, or `"auto"`.
        share_credentials: Whether to send this process's AWS keys to a cluster that has no TLS.
        dry_run: Count rows, tokens and disk, and change nothing.
        force: Compute again what the store already has.
        rehash: Read every image and weight file again, whatever its dates say.

    Returns:
        The counts of rows, and each feature's versions.

    Example:
        ```python
        done = featurestore.materialize(store, "minilm", inputs="claim")
        print(done.computed, done.reused, done.skipped)
        ```
    """
    started = time.perf_counter()
    store = open_store(store)
    asked = ModelOptions(weights, revision, precision, prompt, max_tokens, trust_remote_code, long)
    machine = Machine(backend, device, asked.trust_remote_code)
    asked_workers = Workers(workers, ray, device, share_credentials) if ray or workers is not None else None
    stored_dataset = store.dataset(dataset)
    split_names = _splits(stored_dataset, listed(splits))
    looking = time.perf_counter()
    here = None if ray and device == "cuda" else device  # a cluster's cards needn't be in this machine
    settings = model_settings(store, stored_dataset.name, model, asked, name, here, rehash, backend)
    look_seconds = time.perf_counter() - looking
    data, input_names = with_inputs(stored_dataset, inputs, settings)
    if not (asked.precision or store.model_settings(data.name, settings.name)):
        machine = replace(machine, precision_is_default=True)
    towers = towers_by_input(data, settings, input_names)
    data, missing_files = data.with_changed_images(rehash, inputs=list(towers))
    report_missing(data, missing_files, force)
    asked_views = AskedViews(listed(views), listed(pooling), listed(layers))
    targets = find_targets(store, data, settings, towers, split_names, asked_views)
    skip_missing(targets, missing_files, reusable_for(store, settings.recipe))
    pending = [target for target in targets if force or not target.version]
    if pending and not ray:
        machine.require(settings.recipe.precision)
    for target in pending:
        target.version = None

    job = Job(store, stored_dataset, data, settings, machine, asked_workers)
    cost = None
    if dry_run:
        works = plan(pending, reusable_for(store, settings.recipe, fresh=force)) if pending else []
        job.computed = sum(map(len, works))
        cost = estimate(settings, machine, data, pending, works)
    else:
        check_room(store, settings, machine, pending)
        job.run(pending, force)
        _mention_new_defaults(store, job.dataset, pending)

    features = [_stored(target, new=any(target is other for other in pending)) for target in targets]
    rows = sum(feature.rows for feature in features)
    skipped = sum(feature.skipped for feature in features)
    if not rows:
        first = targets[0]
        reasons = first.version.skipped() if first.version else first.contents.skipped
        reason = next(iter(reasons.values()), "the split is empty").rstrip(".")
        raise InputError(
            f"No row of {data.name!r} can be shown to {settings.name}. The first: {reason}. Repair the table."
        )
    return Materialized(
        model=settings.name,
        dataset=data.name,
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


def _splits(dataset: Dataset, asked: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys(map(split_name, asked)))
    if unknown := [name for name in names if name not in dataset.splits]:
        raise InputError(f"Dataset {dataset.name!r} has no split {unknown[0]!r}. {suggest(unknown[0], dataset.splits)}")
    return names or list(dataset.splits)


def _mention_new_defaults(store: Store, dataset: Dataset, published: Sequence[Target]) -> None:
    """Say so where a feature's bare name has come to mean another view."""
    before = {
        FeatureName(target.key.model, target.key.input): target.previous.default_view
        for target in published
        if target.previous and target.previous.default_view not in ("", target.default_view)
    }
    for name, old in before.items():
        if (new := find_feature(store.storage, dataset, name).default_view) != old:
            log.info("%s now reads the view %s. For the vectors that it read before, name %s:%s.", name, new, name, old)


def _stored(target: Target, new: bool) -> Stored:
    feature = f"{target.key.model}:{target.key.input}"
    split = target.key.split
    if version := target.version:
        return Stored(feature, split, version.number, new, target.views, version.rows, version.n_skipped, version.n_cut)
    return Stored(feature, split, None, new, target.views, len(target.contents.ids), len(target.contents.skipped), 0)
