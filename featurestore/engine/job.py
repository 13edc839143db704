"""One run: plan, compute and publish, until every target has its version."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from featurestore.datasets import Dataset
from featurestore.engine.backends import Machine
from featurestore.engine.plan import Work, plan, samples
from featurestore.engine.sink import CountingSink
from featurestore.engine.targets import Target
from featurestore.engine.workers.ray_cluster import Workers
from featurestore.engine.workers.ray_driver import embed_on_workers
from featurestore.errors import DamagedError, warn
from featurestore.models.settings import ModelSettings
from featurestore.store import ReusableVectors, Store
from featurestore.util.progress import progress_bar
from featurestore.version import __version__

if TYPE_CHECKING:
    pass

if TYPE_CHECKING:
    from featurestore.engine.encoder import Encoder

log = logging.getLogger(__name__)


@dataclass
class Job:
    store: Store
    stored_dataset: Dataset
    dataset: Dataset  # the same, with any new inputs and changed image files
    settings: ModelSettings
    machine: Machine
    workers: Workers | None = None
    computed: int = 0
    load_seconds: float = 0.0
    provenance: dict[str, Any] = field(default_factory=dict)

    def run(self, targets: Sequence[Target], force: bool) -> None:
        if not targets:
            return self._remember()
        reusable = self.store.reusable(self.settings.recipe.fingerprint, fresh=force)
        try:
            works = plan(targets, reusable)
            while not self._finish(targets, works, reusable):
                targets = [target for target in targets if not target.version]
                works = plan(targets, reusable)
        except KeyboardInterrupt as stop:
            again = "the same command without --force" if force else "the same command again"
            stop.add_note(f"Finished work is kept: run {again} to go on.")
            raise
        return reusable.release()

    def _load(self, works: Sequence[Work]) -> "Encoder":
        started = time.perf_counter()
        from featurestore.engine.encoder import Encoder

        encoder = Encoder(self.settings, self.machine, samples(works, self.dataset))
        self._loaded(encoder.provenance, time.perf_counter() - started)
        if self.machine.device in (None, "cuda"):
            _mention_other_gpus()
        return encoder

    def _loaded(self, provenance: dict[str, Any], seconds: float) -> None:
        self.provenance = provenance
        self.load_seconds = self.load_seconds + seconds
        where = f"{provenance['backend']} on {provenance['device']}"
        log.info("Embedding with %s in %s, through %s.", self.settings.name, self.settings.recipe.precision, where)
        self._remember()

    def _finish(self, targets: Sequence[Target], works: Sequence[Work], reusable: ReusableVectors) -> bool:
        """Compute and publish. False when vectors that were to be reused turn out to be damaged."""
        if not works:
            self._remember()
        elif self.workers:
            self._distribute(works, self.workers)
        else:
            self._compute(works, reusable)
        try:
            for target in targets:
                self._publish(target, reusable)
        except DamagedError as damage:
            if not any(reusable.missing(target.contents.digests, target.views).any() for target in targets):
                raise
            warn(str(damage).partition(". ")[0].rstrip(".") + ". Computing those rows again.")
            return False
        return True

    def _compute(self, works: Sequence[Work], reusable: ReusableVectors) -> None:
        encoder = self._load(works)
        with progress_bar(self.settings.name, sum(map(len, works))) as bar, reusable.writer() as writer:
            sink = CountingSink(writer)
            for work in works:
                windows = (part.window(self.dataset) for part in work.parts())
                encoder.embed(windows, work.views, sink, len(work), bar.update)
        self.computed += sink.computed
        self.provenance = encoder.provenance  # the path may have changed on the way

    def _distribute(self, works: Sequence[Work], workers: Workers) -> None:
        started = time.perf_counter()
        self._save_table()
        reports = embed_on_workers(workers, self.store, self.dataset, self.settings, self.machine, works)
        with closing(reports), progress_bar(self.settings.name, sum(map(len, works))) as bar:
            for number, report in enumerate(reports):
                if number == 0:
                    self._loaded(report.provenance, time.perf_counter() - started - report.seconds)
                    bar.unpause()  # start-up is no part of the rate
                self.provenance = max(report.provenance, self.provenance, key=_failed_paths)
                self.computed += report.computed
                bar.update(report.rows)

    def _remember(self) -> None:
        """Save the table and the settings once the model is known to load, so that a rerun needs no flags."""
        self._save_table()
        self.store.save_model_settings(self.dataset.name, self.settings.name, self.settings.to_json())

    def _save_table(self) -> None:
        if self.dataset.digest != self.stored_dataset.digest:
            self.stored_dataset = self.store.save_dataset(self.dataset, after=self.stored_dataset.version)
        self.dataset = self.stored_dataset

    def _publish(self, target: Target, reusable: ReusableVectors) -> None:
        target.version = reusable.publish(
            target.key,
            self.dataset,
            target.contents,
            views=target.views,
            default_view=self.settings.traits.default_view,
            recipe=self.settings.recipe.to_json(),
            settings=self.settings.to_json(),
            provenance={"fstore": __version__} | (self.provenance or {"backend": "reused"}),
        )


def _failed_paths(provenance: dict[str, Any]) -> int:
    """Of several workers, a version records the one that fell back furthest."""
    return len(provenance.get("check", {}).get("failed", []))


def _mention_other_gpus() -> None:
    import torch

    if (count := torch.cuda.device_count()) > 1:
        log.info("This machine has %d GPUs, and one is in use. Add --workers %d to use them all.", count, count)
