"""What could make a dataset's scores mislead."""

import logging
from collections.abc import Iterator

import numpy as np
from scipy import special

from featurestore.auditing import duplicates
from featurestore.auditing.findings import Alone, Audit, Loss
from featurestore.datasets.dataset import Dataset
from featurestore.errors import InputError, warn
from featurestore.evaluation.fitting import Labelled, Learner
from featurestore.evaluation.groups import groups_of
from featurestore.evaluation.runs.run import Location
from featurestore.evaluation.setup_rows import setup_rows
from featurestore.evaluation.setups import Joined, Setup, count_truncated
from featurestore.probes.faiss_gpu import choose_gpu
from featurestore.probes.linear import Logistic
from featurestore.scores.catalog import MACRO_F1
from featurestore.scores.metrics import count_labels, distinct
from featurestore.scores.targets import CLASSES
from featurestore.store import open as open_store
from featurestore.util.arguments import public

log = logging.getLogger(__name__)

MAX_FIT_ROWS = 20_000
COST = 0.01  # the C of the logistic probe on one modality


@public
def audit(store: Location, dataset: str | None = None, similarity: float = 0.95, device: str | None = None) -> Audit:
    """Look for leaks between splits, conflicting labels, missing rows and shortcuts. It saves nothing.

    Args:
        store: A store, or its path. Whatever vectors it has of the dataset are checked too.
        dataset: Needed when the store holds several.
        similarity: The centred cosine from which two vectors are near duplicates.
        device: Where nearest rows are found: "cpu", "cuda" or "cuda:N".

    Returns:
        What was found.

    Example:
        ```python
        featurestore.audit(store).findings
        ```
    """
    if not 0 < similarity <= 1:
        raise InputError("--similarity must be above 0 and at most 1.")
    store = open_store(store)
    gpu = choose_gpu(device)
    table = store.dataset(dataset)
    setups = []
    for feature in store.features(table):
        if feature.stale:
            warn(f"Skipped {feature.name}. {feature.stale}")
        else:
            setups.append(Setup(store, feature.name, table))
    if not setups:
        log.info(
            "With vectors from `fstore materialize`, the audit also finds similar images, and tests each modality."
        )
    near = [each for setup in setups for each in duplicates.near_vectors(setup, similarity, gpu)]
    return Audit(
        table.name,
        table.version,
        balance={split: count_labels(table.rows(split).labels) for split in table.splits},
        exact_duplicates=list(duplicates.exact_duplicates(table)),
        near_duplicates=[*duplicates.near_texts(table), *near],
        split_groups=list(duplicates.split_groups(table)),
        conflicts=duplicates.conflicts(table),
        lost=list(_losses(table, setups)),
        alone=list(filter(None, map(_alone, setups))),
    )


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
    labels = {split: table.rows(split).labels for split in kept}
    total = count_labels(np.concatenate(list(labels.values())))
    if lost := count_labels(np.concatenate([np.delete(labels[split], kept[split]) for split in kept])):
        yield Loss(what, lost, total, _uneven({label: (lost.get(label, 0), total[label]) for label in total if label}))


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
    try:
        rows = setup_rows(setup, CLASSES, seed=0)
        train = np.arange(len(rows.train))
        val = rows.val
        if val is None:
            held = rows.folds.held_out()
            train = train[~held]
            val = rows.train.where(held)
        sample = np.sort(np.random.default_rng(0).permutation(train)[:MAX_FIT_ROWS])
        fit = _read(rows.train.where(sample))
        scored = _read(val)
        learner = Learner(Logistic([COST], 1000), True, (fit.vectors.shape[1],), CLASSES, MACRO_F1)
        model = learner.fit(fit, scored, 0, {"C": COST})
    except InputError as error:
        warn(f"{setup.name} is not tested alone. {error}")
        return None
    [answers] = CLASSES.answers(scored.labels, model.outputs(scored.vectors))
    bounds = MACRO_F1.interval(answers, groups_of(table, val.split, val.positions))
    chance = 1 / len(distinct(scored.labels))
    truncated = count_truncated(val.selections)
    return Alone(setup.name, kinds.pop(), MACRO_F1(answers), bounds, chance, bounds[0] > chance, len(val), truncated)


def _read(rows: Joined) -> Labelled:
    return Labelled(rows.vectors(), rows.labels)
