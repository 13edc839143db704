"""What could make a dataset's scores mislead."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import special

from featurestore.auditing import duplicates
from featurestore.auditing.findings import Alone, Audit, Loss
from featurestore.auditing.linear_probe import linear_learner, read_sample
from featurestore.auditing.suspects import Suspect, rank_labels, with_pairs
from featurestore.datasets.dataset import Dataset
from featurestore.datasets.tasks import Task, as_sets
from featurestore.errors import InputError, NotFoundError, warn
from featurestore.evaluation.folds import check_labelled
from featurestore.evaluation.groups import groups_of
from featurestore.evaluation.runs.run import Location
from featurestore.evaluation.setup_rows import setup_rows
from featurestore.evaluation.setups import Setup, count_truncated
from featurestore.probes.faiss_gpu import choose_gpu
from featurestore.scores.catalog import chance_scores, resolve_score
from featurestore.scores.metrics import count_labels
from featurestore.scores.targets import TARGETS
from featurestore.store import Store
from featurestore.store import open as open_store
from featurestore.util.arguments import public
from featurestore.util.arrays.tokens import is_token_view

log = logging.getLogger(__name__)

COST = 0.01  # the C of the linear probe on one modality


@public
def audit(
    store: Location,
    dataset: str | None = None,
    similarity: float = 0.95,
    device: str | None = None,
    *,
    labels: bool = False,
    setups: str | Sequence[str] = (),
    target: str | None = None,
    task: Task | None = None,
) -> Audit:
    """Look for leaks between splits, conflicting labels, missing rows and shortcuts. It saves nothing.

    Args:
        store: A store, or its path. Whatever vectors it has of the dataset are checked too.
        dataset: Needed when the store holds several.
        similarity: The centred cosine from which two vectors are near duplicates.
        device: Where nearest rows are found: "cpu", "cuda" or "cuda:N".
        labels: Whether to rank the labelled rows by how likely their label is to be wrong.
        setups: What the classifier that ranks them may see. By default, the best of the stored features.
        target: A column to audit in place of the labels.
        task: How to read the labels. By default, as they were found.

    Returns:
        What was found.

    Example:
        ```python
        featurestore.audit(store).findings
        featurestore.audit(store, labels=True).suspects[:10]
        ```
    """
    if not 0 < similarity <= 1:
        raise InputError("--similarity must be above 0 and at most 1.")
    if setups and not labels:
        raise InputError("Setups are for ranking labels. Add --labels.")
    store = open_store(store)
    gpu = choose_gpu(device)
    table = store.dataset(dataset).with_target(target, task)
    features = list(_stored_features(store, table))
    suspects = _suspects(store, table, setups, features) if labels else []
    if not features:
        log.info("With pooled vectors from `fstore materialize`, it also finds similar images and tests each modality.")
    near = [each for setup in features for each in duplicates.near_vectors(setup, similarity, gpu)]
    return Audit(
        table.name,
        table.version,
        table.task,
        balance={split: dict(sorted(table.label_counts(split).items())) for split in table.splits},
        exact_duplicates=list(duplicates.exact_duplicates(table)),
        near_duplicates=[*duplicates.near_texts(table), *near],
        split_groups=list(duplicates.split_groups(table)),
        conflicts=duplicates.conflicts(table),
        lost=list(_losses(table, features)),
        alone=list(filter(None, map(_alone, features))),
        suspects=suspects,
    )


def _stored_features(store: Store, table: Dataset) -> Iterator[Setup]:
    """Each feature that is current and pooled, and doesn't show the target."""
    for feature in store.features(table):
        if feature.stale:
            warn(f"Skipped {feature.name}. {feature.stale}")
        elif not is_token_view(feature.default_view) and table.target not in table.inputs.get(feature.input, ()):
            yield Setup(store, feature.name, table)


def _suspects(store: Store, table: Dataset, named: str | Sequence[str], features: list[Setup]) -> list[Suspect]:
    check_labelled(table)
    if named:
        return rank_labels([Setup(store, text, table) for text in ([named] if isinstance(named, str) else named)])
    if not features:
        raise NotFoundError("Labels are judged from vectors. Run `fstore materialize --model MODEL` first.")
    return rank_labels(with_pairs(features))


def _losses(table: Dataset, setups: list[Setup]) -> Iterator[Loss]:
    shown = {name: {split: table.contents(name, split).positions for split in table.splits} for name in table.inputs}
    for name, kept in shown.items():
        yield from _loss(table, name, kept)
    for setup in setups:
        kept = {split: setup.join(split, labelled=False).positions for split in setup.splits}
        usable = shown.get(setup.features[0].input)
        if usable is None or any(len(kept[split]) < len(usable[split]) for split in kept):
            yield from _loss(table, setup.name, kept)


def _loss(table: Dataset, what: str, kept: dict[str, np.ndarray]) -> Iterator[Loss]:
    labels = np.concatenate([table.rows(split).labels for split in kept])
    missing = np.concatenate([~np.isin(np.arange(table.size(split)), kept[split]) for split in kept])
    if missing.any():
        names = _counted_as(table.task, labels)
        total = count_labels(np.array([name for row in names for name in row], object))
        lost = dict(sorted(Counter(name for row in np.flatnonzero(missing) for name in names[row]).items()))
        yield Loss(what, lost, total, _uneven({label: (lost.get(label, 0), total[label]) for label in total if label}))


def _counted_as(task: Task, labels: np.ndarray) -> list[tuple[str, ...]]:
    """The names under which each row counts: its class, each of its labels, or the half that its number is in."""
    if task == "multilabel":
        return [names or (label,) for names, label in zip(as_sets(labels), labels, strict=True)]
    if task == "regression" and (labels != "").any():
        numbers = TARGETS[task].values(labels)
        median = np.nanmedian(numbers)
        halves = np.where(numbers > median, f"over {median:g}", f"up to {median:g}")
        labels = np.where(np.isnan(numbers), "", halves)
    return [(label,) for label in labels.tolist()]


def _uneven(by_label: dict[str, tuple[int, int]]) -> bool:
    """Whether the labels miss different shares of their rows, by Pearson's chi-squared test at 1%."""
    lost, total = np.array(list(by_label.values())).reshape(-1, 2).T
    if len(total) < 2 or not 0 < lost.sum() < total.sum():
        return False
    rate = lost.sum() / total.sum()
    chi_squared = np.sum((lost - rate * total) ** 2 / (total * rate * (1 - rate)))
    return bool(special.chdtrc(len(total) - 1, chi_squared) < 0.01)


def _alone(setup: Setup) -> Alone | None:
    """Probe a feature that shows one modality, where the dataset has more to show. Any other gives None."""
    table = setup.dataset
    kinds = {table.roles.kind(column) for column in setup.columns}
    if len(kinds) != 1 or len(setup.columns) == len(duplicates.content_columns(table)):
        return None
    target = TARGETS[table.task]
    score = resolve_score(None, target)
    try:
        rows = setup_rows(setup, target, seed=0)
        train = rows.train
        val = rows.val
        if val is None:
            held = rows.folds.held_out()
            train = rows.train.where(~held)
            val = rows.train.where(held)
        model = linear_learner(setup, score, [COST]).fit(read_sample([train]), read_sample([val]), 0)
        [answers] = target.answers(val.labels, model.outputs(val.vectors()))
        value = score.require(answers)
    except InputError as error:
        warn(f"{setup.name} is not tested alone. {error}")
        return None
    bounds = score.interval(answers, groups_of(table, val.split, val.positions))
    chance = chance_scores(answers.truth, target)[score.name]
    truncated = count_truncated(val.selections)
    return Alone(setup.name, kinds.pop(), score.name, value, bounds, chance, bounds[0] > chance, len(val), truncated)
