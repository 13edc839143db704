"""The driver's side of a run on workers: hand out the windows, and hear how each went."""

import json
import logging
import secrets
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from featurestore import errors
from featurestore.datasets import Dataset
from featurestore.engine.backends import Machine
from featurestore.engine.plan import Work, samples
from featurestore.engine.workers import processes, ray_cluster
from featurestore.engine.workers.layout import Workers, share_machine
from featurestore.engine.workers.worker import Assignment, Message, Worker, as_task
from featurestore.errors import ModelError
from featurestore.models.settings import ModelSettings
from featurestore.store import Store
from featurestore.store.features.parts import PARTS, at_work

log = logging.getLogger(__name__)

TASKS_PER_WORKER = 16  # at least, so that workers finish close together
RESTARTS = 3  # a worker that dies more often would die for ever


class Report(NamedTuple):
    """A worker's account of one window, whose vectors are in the store."""

    rows: int
    computed: int
    seconds: float
    provenance: dict[str, Any]


def embed_on_workers(
    workers: Workers, store: Store, dataset: Dataset, settings: ModelSettings, machine: Machine, works: Sequence[Work]
) -> Generator[Report, None, None]:
    """Have workers embed the works, and yield a report for each window. They read the dataset from the store."""
    if not workers.address:
        with suppress(ModelError):  # downloads once, with a bar; what is wrong shows when the model loads
            settings.checkpoint().weight_files()
    proof = f"{PARTS}/{settings.recipe.fingerprint}/{secrets.token_hex(12)}"
    on_ray = workers.on_ray
    connection = ray_cluster.connected(workers) if on_ray else nullcontext(share_machine(workers))
    with connection as layout, at_work(store.storage, proof):
        log.info("Starting %d %s on %s.", layout.workers, "worker" if layout.workers == 1 else "workers", layout.device)
        assignment = Assignment(
            ray_cluster.shared_variables(workers.share_credentials) if on_ray else {},
            store.location,
            proof,
            dataset.name,
            dataset.version,
            settings,
            replace(machine, device=layout.device),
            samples(works, dataset),
            [work.subset(np.arange(0)) for work in works],
            [len(work) // layout.workers for work in works],
            layout.cores,
        )
        pieces = layout.workers * TASKS_PER_WORKER
        tasks = [as_task(number, piece) for number, work in enumerate(works) for piece in work.divided(pieces)]
        run = ray_cluster.results if on_ray else processes.results
        with closing(run(Worker, assignment, tasks, layout, RESTARTS)) as results:
            for report in _reports(results):
                yield report._replace(provenance=report.provenance | {"workers": layout.workers})


def _reports(results: Iterator[Message]) -> Iterator[Report]:
    """Read the workers' results. It raises their errors here, and passes each of their notes on once."""
    passed_on = set()
    for result in results:
        report = json.loads(result["report"])
        for level, note in report.pop("notes"):
            if note in passed_on:
                continue
            passed_on.add(note)
            if level >= logging.WARNING:
                errors.warn(note)
            else:
                log.info("%s", note)
        if "error" in report:
            raise getattr(errors, report["error"])(report["message"])
        yield Report(**report)
