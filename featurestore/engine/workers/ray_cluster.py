"""Running workers on a Ray cluster, through Ray Data. fstore joins a cluster, and never starts one."""

import logging
import os
import socket
import warnings
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager

from featurestore.engine.workers.layout import Layout, Workers, share_cluster
from featurestore.engine.workers.worker import IN_FLIGHT, Assignment, Message, Worker, kept_dying
from featurestore.errors import InputError, ModelError, reason_of
from featurestore.util.switches import swap

log = logging.getLogger(__name__)

CONNECT_SECONDS = 10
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


@contextmanager
def connected(workers: Workers) -> Iterator[Layout]:
    """Join the cluster, and yield how it is shared out. A program that has called `ray.init` keeps that connection."""
    import ray

    with ExitStack() as undo:
        if not ray.is_initialized():
            assert workers.address
            # Ray announces each restarted worker on stdout, where --json promises one document.
            if hasattr(ray._private.worker, "_worker_logs_enabled"):
                swap(undo, ray._private.worker, "_worker_logs_enabled", False)
            undo.callback(ray.shutdown)
            _join(workers.address)
        yield _layout(workers)


def results(
    worker: type[Worker], assignment: Assignment, tasks: list[Message], layout: Layout, restarts: int
) -> Generator[Message, None, None]:
    """Yield each task's result as it arrives. Closing the generator ends the workers."""
    import ray.data

    with _quiet_ray_data():
        pool = ray.data.ActorPoolStrategy(
            size=min(layout.workers, len(tasks)),
            max_tasks_in_flight_per_actor=IN_FLIGHT,
            max_concurrent_calls_per_actor=IN_FLIGHT,
            enable_true_multi_threading=True,
        )
        windows = ray.data.from_items(tasks, override_num_blocks=len(tasks))
        context = windows.context  # this dataset's own copy
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        context.execution_no_progress_timeout_s = -1  # a download, or a wait for a free GPU, may take any time
        reserved = {"num_cpus": 0, "num_gpus": 1} if layout.device == "cuda" else {"num_cpus": layout.cores}
        mapped = windows.map(
            worker,
            fn_constructor_args=(assignment,),
            compute=pool,
            max_restarts=restarts,
            max_task_retries=restarts,
            **reserved,
        )
        try:
            # Fetching ahead would hold back the latest result, be it progress or an error.
            for batch in mapped.iter_batches(batch_size=None, prefetch_batches=0):
                yield from ({"report": report} for report in batch["report"])
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
            if getattr(error, "actor_init_failed", False):
                raise ModelError(f"A worker could not start: {str(error).strip().splitlines()[-1]}") from error
            raise kept_dying() from error


def shared_variables(share_credentials: bool) -> dict[str, str]:
    """The AWS settings that workers are sent. Ray sends them in the clear unless it has TLS, so keys stay here."""
    if share_credentials or os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
        names = [name for name in os.environ if name.startswith("AWS_")]
        # The others point at something on this node.
        return {name: os.environ[name] for name in names if not (name.endswith("_FILE") or "CONTAINER" in name)}
    # An address can hold a password, before its @.
    return {name: os.environ[name] for name in PUBLIC_VARIABLES if "@" not in os.environ.get(name, "@")}


def _join(address: str) -> None:
    import ray

    try:
        if address != "auto":
            _check_reachable(address)
        with _quiet_ray_core():
            ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL)
    except (OSError, RuntimeError) as error:
        reason = reason_of(error.__cause__ or error)
        raise InputError(f"Can't join Ray at {address}: {reason}.\nCheck the cluster with `ray status`.") from None


def _check_reachable(address: str) -> None:
    """Refuse a wrong address at once. Ray itself would try it for minutes."""
    host, _, port = address.rpartition(":")
    if "/" in address or not (host and port.isdecimal() and int(port) < 1 << 16):
        raise InputError("--ray takes the head node's HOST:PORT, or auto. Run the command on a node of the cluster.")
    socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()


def _layout(workers: Workers) -> Layout:
    import ray

    layout = share_cluster(workers, [node["Resources"] for node in ray.nodes() if node["Alive"]])
    available = ray.available_resources()
    free = int(available.get("GPU", 0) if layout.device == "cuda" else available.get("CPU", 0) // layout.cores)
    if free < layout.workers:
        log.info("The cluster has room for %d of %d workers now. The rest start as it frees up.", free, layout.workers)
    return layout


@contextmanager
def _quiet_ray_core() -> Iterator[None]:
    """Silence Ray's C++ core, which writes straight to stderr, and undo what Ray does to the environment."""
    variables = dict(os.environ)
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables)


@contextmanager
def _quiet_ray_data() -> Iterator[None]:
    logger = logging.getLogger("ray.data")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`use_push_based_shuffle` is deprecated")  # Ray's own default sets it
            warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # the only way to limit restarts
            yield
    finally:
        logger.setLevel(level)
