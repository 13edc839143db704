"""Vectors for rows that need not be in the store, made with the recipe of a stored version. Nothing is published."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from featurestore.datasets import Dataset
from featurestore.engine.backends import Machine
from featurestore.engine.plan import Work, plan, samples
from featurestore.engine.targets import Target, towers_by_input
from featurestore.errors import DamagedError, StorageError
from featurestore.models.settings import ModelSettings
from featurestore.probes.arrays import allocate
from featurestore.progress import progress_bar
from featurestore.store import Key, PartWriter, Pool, Store
from featurestore.store.blocks import fetch
from featurestore.store.sources import Search, Source

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Embedded:
    """One feature on one split: the rows that have a vector, and why each of the others has none."""

    positions: np.ndarray
    vectors: np.ndarray
    skipped: dict[str, str]


class _Pool(Pool):
    """A store's vectors, and those of a scratch store that takes what it can't or shouldn't keep."""

    def __init__(self, store: Store, fingerprint: str, scratch: str) -> None:
        super().__init__(store.backend, fingerprint)
        self._scratch = Store(scratch).pool(fingerprint)

    def open_writer(self, stack: ExitStack, keep: bool) -> PartWriter:
        try:
            return stack.enter_context((self if keep else self._scratch).writer())
        except StorageError:
            log.info("The store can't be written to, so new vectors are not kept.")
            return stack.enter_context(self._scratch.writer())

    def read(self, target: Target, view: str) -> Embedded:
        contents = target.contents
        search = Search(self._sources(), contents.digests, [view])
        if search.missing().any():
            raise DamagedError(f"Vectors of {target.key.feature} were removed meanwhile. Run the command again.")
        found = search.found()
        vectors = allocate(int(found.sum()), search.width(view))
        for places, block in fetch(self._backend, search.pieces(view, np.flatnonzero(found))):
            vectors[places] = block
        unreadable = {str(contents.ids[index]): search.reason(index) for index in np.flatnonzero(~found).tolist()}
        return Embedded(contents.positions[found], vectors, contents.skipped | unreadable)

    def _sources(self) -> list[Source]:
        return [*super()._sources(), *self._scratch._sources()]


def embed(
    store: Store,
    settings: ModelSettings,
    dataset: Dataset,
    split: str,
    views: Mapping[str, Sequence[str]],
    machine: Machine,
    keep: bool = True,
) -> dict[tuple[str, str], Embedded]:
    """Some views of some inputs, by (input, view). The model is loaded only for content that the store lacks.

    With `keep`, new vectors stay in the store as unpublished parts, where any later job finds them by content.
    """
    towers = towers_by_input(dataset, settings, list(views))

    def targets_in(table: Dataset) -> list[Target]:
        keys = (Key(table.name, settings.name, name, split) for name in views)
        return [Target(key, table, towers[key.input], list(views[key.input]), None) for key in keys]

    with tempfile.TemporaryDirectory() as scratch:
        pool, targets = _Pool(store, settings.recipe.fingerprint, scratch), targets_in(dataset)
        if works := plan(targets, pool):  # image files matter only if something is to be computed
            dataset = dataset.with_fresh_images(inputs=list(views))
            works = plan(targets := targets_in(dataset), pool)
        if works:
            with ExitStack() as stack:
                _compute(works, dataset, settings, machine, pool.open_writer(stack, keep))
        return {(target.key.input, view): pool.read(target, view) for target in targets for view in target.views}


def _compute(
    works: Sequence[Work], dataset: Dataset, settings: ModelSettings, machine: Machine, writer: PartWriter
) -> None:
    from featurestore.engine.embedder import Embedder

    embedder = Embedder(settings, machine, samples(works, dataset))
    with progress_bar(settings.name, sum(map(len, works))) as bar:
        for work in works:
            windows = (part.window(dataset) for part in work.parts())
            embedder.embed(windows, work.views, writer, len(work), bar.update)
