"""One run: plan, compute and publish, until every target has its version."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from featurestore.datasets import Dataset
from featurestore.engine.backends import Machine
from featurestore.engine.plan import Work, plan, reusable_for, samples
from featurestore.engine.targets import Target
from featurestore.engine.workers.driver import embed_on_workers
from featurestore.engine.workers.layout import Workers
from featurestore.errors import DamagedError, warn
from featurestore.models.settings import ModelSettings
from featurestore.store import PartWriter, ReusableVectors, Store
from featurestore.util.progress import progress_bar
from featurestore.version import __version__

if TYPE_CHECKING:
    from featurestore.engine.encoder import Encoder
    from featurestore.engine.onnx.standalone.cached import CachedEncoder

log = logging.getLogger(__name__)

PUBLISH_TRIES = 3


@dataclass
class Job:
    """One model's run on one dataset, and what it has computed so far."""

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
        reusable = reusable_for(self.store, self.settings.recipe, fresh=force)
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
        tries = 0
        while unpublished := [target for target in targets if not target.version]:
            try:
                self._publish(unpublished[0], reusable)
            except DamagedError as damage:
                if any(reusable.missing(target.contents.digests, target.views).any() for target in targets):
                    warn(str(damage).partition(". ")[0].rstrip(".") + ". Computing those rows again.")
                    return False
                # Another writer's version, or an intact copy, has those vectors now.
                tries += 1
                if tries == PUBLISH_TRIES:
                    raise
        return True

    def _compute(self, works: Sequence[Work], reusable: ReusableVectors) -> None:
        encoder = self._load(works)
        with reusable.writer() as writer:
            self.computed += compute(encoder, works, self.dataset, writer)
        self.provenance = encoder.provenance  # the path may have changed on the way

    def _distribute(self, works: Sequence[Work], workers: Workers) -> None:
        started = time.perf_counter()
        self._save_dataset()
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
        """Save the dataset and the settings once the model is known to load, so that a rerun needs no flags."""
        self._save_dataset()
        self.store.save_model_settings(self.dataset.name, self.settings.name, self.settings.to_json())

    def _save_dataset(self) -> None:
        if self.dataset.digest != self.stored_dataset.digest:
            self.stored_dataset = self.store.save_dataset(self.dataset, after=self.stored_dataset.version)
        self.dataset = self.stored_dataset

    def _publish(self, target: Target, reusable: ReusableVectors) -> None:
        target.version = reusable.publish(
            target.key,
            self.dataset,
            target.contents,
            views=target.views,
            default_view=target.default_view,
            recipe=self.settings.recipe.to_json(),
            settings=self.settings.to_json(),
            provenance={"fstore": __version__} | (self.provenance or {"backend": "reused"}),
        )


def compute(encoder: "Encoder | CachedEncoder", works: Sequence[Work], dataset: Dataset, writer: PartWriter) -> int:
    """Embed works in this process, with a progress bar. Gives the number of contents that got vectors."""
    computed = 0
    with progress_bar(encoder.settings.name, sum(map(len, works))) as bar:
        for work in works:
            with closing(encoder.embed(work.windows(dataset), work.views, len(work))) as results:
                for encoded in results:
                    encoded.write(writer)
                    computed += len(encoded.places)
                    bar.update(encoded.rows)
    return computed


def _failed_paths(provenance: dict[str, Any]) -> int:
    """How many paths failed the check. Of several workers, a version records the one that fell back furthest."""
    return len(provenance.get("check", {}).get("failed", []))


def _mention_other_gpus() -> None:
    import torch

    if (count := torch.cuda.device_count()) > 1:
        log.info("This machine has %d GPUs, and one is in use. Add --workers %d to use them all.", count, count)
