"""Vectors for rows that need not be in the store, made with the recipe of a stored version. Nothing is published."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from featurestore.datasets import Dataset
from featurestore.engine.backends import Machine
from featurestore.engine.moved_models import Folders, with_current_folders
from featurestore.engine.plan import Work, plan, samples
from featurestore.engine.targets import Target, towers_by_input
from featurestore.errors import StorageError
from featurestore.models.settings import ModelSettings
from featurestore.store import Key, PartWriter, ReusableVectors, Store
from featurestore.util.progress import progress_bar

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
    keep: bool = True,
) -> Iterator[dict[tuple[str, str], Embedded]]:
    """Some views of some inputs, by (input, view). The model is loaded only for content that the store lacks.

    With `keep`, new vectors stay in the store as unpublished parts, where any later job finds them by content.
    `weights` are folders that the model may have moved to.
    """
    towers = towers_by_input(dataset, settings, list(views))

    def targets_in(table: Dataset) -> list[Target]:
        keys = (Key(table.name, settings.name, name, split) for name in views)
        return [Target(key, table, towers[key.input], list(views[key.input]), None) for key in keys]

    with tempfile.TemporaryDirectory() as scratch:
        spare = Store(scratch).reusable(settings.recipe.fingerprint)  # takes what the store can't or shouldn't keep
        reusable = ReusableVectors(store.storage, spare.fingerprint, beside=spare)
        targets = targets_in(dataset)
        if works := plan(targets, reusable):  # image files matter only if something is to be computed
            dataset = dataset.with_fresh_images(inputs=list(views))
            works = plan(targets := targets_in(dataset), reusable)
        if works:
            settings = with_current_folders(store, settings, weights)
            with ExitStack() as stack:
                _compute(works, dataset, settings, machine, _open_writer(stack, reusable if keep else spare, spare))
        yield {
            (target.key.input, view): _embedded(reusable, target, view) for target in targets for view in target.views
        }


def _open_writer(stack: ExitStack, reusable: ReusableVectors, spare: ReusableVectors) -> PartWriter:
    try:
        return stack.enter_context(reusable.writer())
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


def _compute(
    works: Sequence[Work], dataset: Dataset, settings: ModelSettings, machine: Machine, writer: PartWriter
) -> None:
    from featurestore.engine.encoder import Encoder

    encoder = Encoder(settings, machine, samples(works, dataset))
    with progress_bar(settings.name, sum(map(len, works))) as bar:
        for work in works:
            windows = (part.window(dataset) for part in work.parts())
            encoder.embed(windows, work.views, writer, len(work), bar.update)
