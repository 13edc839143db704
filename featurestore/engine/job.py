"""One run: plan, compute and publish, until every target has its version."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np

from featurestore.datasets import Dataset
from featurestore.engine.backends import Machine
from featurestore.engine.plan import Work, plan, samples
from featurestore.engine.targets import Target
from featurestore.errors import DamagedError
from featurestore.models.settings import ModelSettings
from featurestore.progress import progress_bar
from featurestore.store import Pool, Store

if TYPE_CHECKING:
    from featurestore.engine.embedder import Embedder

log = logging.getLogger(__name__)


@dataclass
class CountingSink:
    writer: Any
    computed: int = 0

    def add(self, digests: np.ndarray, vectors: dict[str, np.ndarray], cut: np.ndarray) -> None:
        self.writer.add(digests, vectors, cut)
        self.computed += len(digests)

    def skip(self, digest: bytes, reason: str) -> None:
        self.writer.skip(digest, reason)


@dataclass
class Job:
    store: Store
    stored_dataset: Dataset
    dataset: Dataset  # the same, with any new inputs and changed image files
    settings: ModelSettings
    machine: Machine
    computed: int = 0
    load_seconds: float = 0.0
    provenance: dict[str, Any] = field(default_factory=dict)

    def run(self, targets: Sequence[Target], force: bool) -> None:
        if not targets:
            return self._remember()
        pool = self.store.pool(self.settings.recipe.fingerprint, fresh=force)
        try:
            works = plan(targets, pool)
            while not self._finish(targets, works, pool):
                targets = [target for target in targets if not target.version]
                works = plan(targets, pool)
        except KeyboardInterrupt as stop:
            again = "the same command without --force" if force else "the same command again"
            stop.add_note(f"Finished work is kept: run {again} to go on.")
            raise
        return pool.release()

    def _load(self, works: Sequence[Work]) -> "Embedder":
        started = time.perf_counter()
        from featurestore.engine.embedder import Embedder

        embedder = Embedder(self.settings, self.machine, samples(works, self.dataset))
        self.load_seconds += time.perf_counter() - started
        self.provenance = embedder.provenance
        where = f"{self.provenance['backend']} on {self.provenance['device']}"
        log.info("Embedding with %s in %s, through %s.", self.settings.name, self.settings.recipe.precision, where)
        return embedder

    def _finish(self, targets: Sequence[Target], works: Sequence[Work], pool: Pool) -> bool:
        """Compute and publish. False when vectors that were to be reused turn out to be damaged."""
        self._compute(works, pool) if works else self._remember()
        try:
            for target in targets:
                self._publish(target, pool)
        except DamagedError as damage:
            if not any(pool.missing(target.contents.digests, target.views).any() for target in targets):
                raise
            log.warning("%s Computing those rows again.", str(damage).partition(". ")[0].rstrip(".") + ".")
            return False
        return True

    def _compute(self, works: Sequence[Work], pool: Pool) -> None:
        embedder = self._load(works)
        self._remember()
        with progress_bar(self.settings.name, sum(map(len, works))) as bar, pool.writer() as writer:
            sink = CountingSink(writer)
            for work in works:
                windows = (part.window(self.dataset) for part in work.parts())
                embedder.embed(windows, work.views, sink, len(work), bar.update)
        self.computed += sink.computed

    def _remember(self) -> None:
        """Save the table and the settings once the model is known to load, so that a rerun needs no flags."""
        if self.dataset.digest != self.stored_dataset.digest:
            self.dataset = self.stored_dataset = self.store.save_dataset(
                self.dataset, after=self.stored_dataset.version
            )
        self.store.save_model_settings(self.dataset.name, self.settings.name, self.settings.to_json())

    def _publish(self, target: Target, pool: Pool) -> None:
        target.version = pool.publish(
            target.key,
            self.dataset,
            target.contents,
            views=target.views,
            default_view=self.settings.traits.default_view,
            recipe=self.settings.recipe.to_json(),
            settings=self.settings.to_json(),
            provenance={"fstore": version("fstore")} | (self.provenance or {"backend": "reused"}),
        )
