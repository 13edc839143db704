"""Vectors for rows that need not be in the store, made with the recipe of a stored version. Nothing is published."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from featurestore.datasets import Cell, Dataset
from featurestore.engine.backends import Machine
from featurestore.engine.job import compute
from featurestore.engine.naming import Folders, with_current_folders
from featurestore.engine.onnx.standalone.cached import CachedEncoder, cached_encoder
from featurestore.engine.plan import plan, samples
from featurestore.engine.rows.windows import Samples, Window, kinds_of
from featurestore.engine.targets import Target, towers_by_input
from featurestore.errors import StorageError
from featurestore.models.settings import ModelSettings
from featurestore.store import Key, PartWriter, ReusableVectors, Store
from featurestore.store.io.publishing import again_if_removed

if TYPE_CHECKING:
    from featurestore.engine.encoder import Encoder

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Embedded:
    """One feature on one split: the rows that have a vector, and why each of the others has none."""

    positions: np.ndarray
    blocks: Callable[[np.ndarray], Iterator[np.ndarray]]  # the vectors of some of the positions, which ascend
    skipped: dict[str, str]


@contextmanager
def embed(
    store: Store,
    settings: ModelSettings,
    dataset: Dataset,
    split: str,
    views: Mapping[str, Sequence[str]],
    machine: Machine,
    weights: Folders,
) -> Iterator[dict[tuple[str, str], Embedded]]:
    """Some views of some inputs, by (input, view). The model is loaded only for content that the store lacks.

    New vectors stay in the store as unpublished parts, where any later job finds them by content.
    `weights` are folders that the model may have moved to.
    """
    towers = towers_by_input(dataset, settings, list(views))

    def targets_in(table: Dataset) -> list[Target]:
        keys = (Key(table.name, settings.name, name, split) for name in views)
        return [Target(key, table, towers[key.input], list(views[key.input]), None) for key in keys]

    with computed(store, settings, dataset, targets_in, machine, weights) as (targets, reusable):
        yield {
            (target.key.input, view): _embedded(reusable, target, view) for target in targets for view in target.views
        }


@contextmanager
def computed(
    store: Store,
    settings: ModelSettings,
    dataset: Dataset,
    targets_in: Callable[[Dataset], list[Target]],
    machine: Machine,
    weights: Folders = (),
) -> Iterator[tuple[list[Target], ReusableVectors]]:
    """Compute what a dataset's targets lack, as unpublished parts. Yields the targets, and where their vectors are."""
    with unpublished(store, settings.recipe.fingerprint) as (reusable, open_writer):
        targets = targets_in(dataset)
        if works := plan(targets, reusable):  # image files matter only if something is to be computed
            dataset = dataset.with_fresh_images(inputs=[target.key.input for target in targets])
            targets = targets_in(dataset)
            works = plan(targets, reusable)
        if works:
            encoder = _load(store, settings, machine, weights, samples(works, dataset), sum(map(len, works)))
            is_the_recipe = encoder.settings.recipe == settings.recipe  # and not its export in another precision
            with ExitStack() as stack:
                compute(encoder, works, dataset, open_writer(stack, keep=is_the_recipe))
        yield targets, reusable


@contextmanager
def unpublished(store: Store, fingerprint: str) -> Iterator[tuple[ReusableVectors, Callable[..., PartWriter]]]:
    """A recipe's stored vectors, and a way to add to them. What a read-only store can't keep lasts for the block."""
    with tempfile.TemporaryDirectory() as scratch:
        spare = Store(scratch).reusable(fingerprint)
        reusable = ReusableVectors(store.storage, fingerprint, beside=spare)
        yield reusable, partial(_open_writer, reusable, spare)


def _open_writer(reusable: ReusableVectors, spare: ReusableVectors, stack: ExitStack, keep: bool = True) -> PartWriter:
    try:
        return stack.enter_context((reusable if keep else spare).writer())
    except StorageError:
        log.info("The store can't be written to, so new vectors are not kept.")
        return stack.enter_context(spare.writer())


def _embedded(reusable: ReusableVectors, target: Target, view: str) -> Embedded:
    contents = target.contents
    reasons = reusable.unreadable(contents.digests, view)
    return Embedded(
        np.delete(contents.positions, list(reasons)),
        lambda positions: reusable.blocks(contents.digests[np.searchsorted(contents.positions, positions)], view),
        contents.skipped | {str(contents.ids[index]): reason for index, reason in reasons.items()},
    )


def embed_rows(
    store: Store, settings: ModelSettings, rows: Sequence[Sequence[Cell]], view: str, machine: Machine, weights: Folders
) -> np.ndarray:
    """Vectors for rows of one kind: the store's if it has all their contents, and else new ones, which are not kept."""
    stored = _stored_vectors(store.reusable(settings.recipe.fingerprint), Window.of(rows).digests, view)
    if stored is not None:
        return stored
    tower = settings.traits.tower_for(kinds_of(rows[0]))
    assert tower is not None
    sample = {tower: (Window.of(rows[:1]), [view])}
    return _load(store, settings, machine, weights, sample, len(rows)).encode(rows, view)


@again_if_removed
def _stored_vectors(reusable: ReusableVectors, digests: np.ndarray, view: str) -> np.ndarray | None:
    if reusable.missing(digests, [view]).any() or reusable.unreadable(digests, view):
        return None
    return np.concatenate(list(reusable.blocks(digests, view)))


def _load(
    store: Store, settings: ModelSettings, machine: Machine, weights: Folders, rows: Samples, count: int
) -> "Encoder | CachedEncoder":
    views = {tower: names for tower, (_, names) in rows.items()}
    if machine.backend is None and (cached := cached_encoder(settings, views, machine.device, count)):
        return cached
    from featurestore.engine.encoder import Encoder

    return Encoder(with_current_folders(store, settings, weights), machine, rows)
