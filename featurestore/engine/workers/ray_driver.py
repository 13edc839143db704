"""The driver's side of a run on Ray Data: hand out the windows, and hear how each went."""

import json
import logging
import os
import secrets
import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from featurestore import errors
from featurestore.datasets import Dataset
from featurestore.engine.backends import Machine
from featurestore.engine.plan import Work, samples
from featurestore.engine.workers.ray_cluster import Layout, Workers, connected
from featurestore.engine.workers.worker import Assignment, Row, Worker, task
from featurestore.errors import ModelError
from featurestore.models.settings import ModelSettings
from featurestore.store import Store
from featurestore.store.features.parts import PARTS, at_work

log = logging.getLogger(__name__)

TASKS_PER_WORKER = 16  # at least, so that workers finish close together
IN_FLIGHT = 2  # on each worker: one task computes while the next is prepared
RESTARTS = 3  # a worker that dies more often would die for ever
PUBLIC_VARIABLES = (
    "AWS_ENDPOINT",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ALLOW_HTTP",
    "AWS_VIRTUAL_HOSTED_STYLE_REQUEST",
    "AWS_REQUEST_PAYER",
    "AWS_SKIP_SIGNATURE",
)


class Report(NamedTuple):
    """Of one window whose vectors are in the store."""

    rows: int
    computed: int
    seconds: float
    provenance: dict[str, Any]


def embed_on_workers(
    workers: Workers, store: Store, dataset: Dataset, settings: ModelSettings, machine: Machine, works: Sequence[Work]
) -> Generator[Report, None, None]:
    """The dataset must be in the store, since workers read their rows there."""
    if not workers.address:
        with suppress(ModelError):  # downloads once, with a bar; what is wrong shows when the model loads
            settings.checkpoint().weight_files()
    proof = f"{PARTS}/{settings.recipe.fingerprint}/{secrets.token_hex(12)}"
    with connected(workers) as layout, at_work(store.storage, proof):
        log.info("Starting %d worker%s on %s.", layout.workers, "s" * (layout.workers > 1), layout.device)
        assignment = Assignment(
            shared_variables(workers.share_credentials),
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
        tasks = [task(number, part) for number, work in enumerate(works) for part in work.parts(pieces)]
        with _quietly(), closing(_results(tasks, assignment, layout)) as results:
            for report in _reports(results):
                yield report._replace(provenance=report.provenance | {"workers": layout.workers})


def _results(tasks: list[Row], assignment: Assignment, layout: Layout) -> Generator[Row, None, None]:
    import ray.data

    pool = ray.data.ActorPoolStrategy(
        size=min(layout.workers, len(tasks)),
        max_tasks_in_flight_per_actor=IN_FLIGHT,
        max_concurrent_calls_per_actor=IN_FLIGHT,
        enable_true_multi_threading=True,
    )
    windows = ray.data.from_items(tasks, override_num_blocks=len(tasks))
    context = windows.context  # this dataset's own copy
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_no_progress_timeout_s = -1  # a download, or a wait for a free GPU, may take any time
    results = windows.map(
        Worker,
        fn_constructor_args=(assignment,),
        compute=pool,
        max_restarts=RESTARTS,
        max_task_retries=RESTARTS,
        **layout.reserved,
    )
    try:
        # Fetching ahead would hold back the latest result, be it progress or an error.
        for batch in results.iter_batches(batch_size=None, prefetch_batches=0):
            yield from map(json.loads, batch["report"])
    except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
        if getattr(error, "actor_init_failed", False):
            raise ModelError(f"A worker could not start: {str(error).strip().splitlines()[-1]}") from error
        raise ModelError(
            "A worker kept dying, which is most often for lack of memory. "
            "Finished work is kept: run the command again, with fewer --workers."
        ) from error


def _reports(results: Iterator[Row]) -> Iterator[Report]:
    """Raises a worker's error here, and logs once what several workers note."""
    heard = set()
    for report in results:
        for level, note in report.pop("notes"):
            if note in heard:
                continue
            heard.add(note)
            if level >= logging.WARNING:
                errors.warn(note)
            else:
                log.info("%s", note)
        if "error" in report:
            raise getattr(errors, report["error"])(report["message"])
        yield Report(**report)


def shared_variables(share_credentials: bool) -> dict[str, str]:
    """The AWS settings that workers are sent. Ray sends them in the clear unless it has TLS, so keys stay here."""
    if share_credentials or os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
        names = [name for name in os.environ if name.startswith("AWS_")]
        # The others point at something on this node.
        return {name: os.environ[name] for name in names if not (name.endswith("_FILE") or "CONTAINER" in name)}
    # An address can hold a password, before its @.
    return {name: os.environ[name] for name in PUBLIC_VARIABLES if "@" not in os.environ.get(name, "@")}


@contextmanager
def _quietly() -> Iterator[None]:
    import ray.data  # noqa: F401 (it sets its logger up on import)

    logger = logging.getLogger("ray.data")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # the only way to limit restarts
            yield
    finally:
        logger.setLevel(level)
