"""Reaching Ray: a private instance on this machine, or a running cluster."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest.mock import patch

from featurestore.errors import InputError

log = logging.getLogger(__name__)

OBJECT_STORE_BYTES = 256 << 20  # it holds row numbers and digests, never vectors
CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Workers:
    """What a user asks of Ray. With no address, the workers run on this machine."""

    count: int | None
    address: str | None
    device: str | None
    share_credentials: bool = False

    def __post_init__(self) -> None:
        if self.count is not None and self.count < 1:
            raise InputError("--workers is a number from 1 up. Leave it out to compute in this process.")
        if self.device not in (None, "cpu", "cuda"):
            raise InputError(
                f"Workers take --device cpu or cuda, not {self.device!r}. Choose their cards with CUDA_VISIBLE_DEVICES."
            )
        if not find_spec("ray"):
            raise InputError(
                "--workers and --ray need the ray extra. In fstore's checkout, run `pip install '.[ray]'`."
            )


class Layout(NamedTuple):
    workers: int
    device: str
    cores: int  # of each worker
    reserved: dict[str, int]  # what each worker asks of Ray


@contextmanager
def connected(workers: Workers) -> Iterator[Layout]:
    """A program that has called `ray.init` itself keeps that connection."""
    import ray

    if ray.is_initialized():
        yield _cluster_layout(workers)
        return
    # Ray announces each restarted worker on stdout, where --json promises one document.
    with patch("ray._private.worker._worker_logs_enabled", False):
        if workers.address:
            try:
                _join(workers.address)
                yield _cluster_layout(workers)
            finally:
                ray.shutdown()
        else:
            layout = _local_layout(workers)
            with local_instance(layout.workers, layout.workers * layout.reserved["num_gpus"]):
                yield layout


@contextmanager
def local_instance(cpus: int, gpus: int = 0) -> Iterator[str]:
    """Run Ray on the loopback interface, contacting nothing outside this machine. Yields its address."""
    import ray

    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        patch.dict(os.environ, variables),
        # Otherwise Ray listens on the interface that leads to a public DNS server, even when given 127.0.0.1.
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # This process asks three clouds' metadata services where it is, even with usage reports and the dashboard off.
        patch("ray._private.services.start_api_server", return_value=("", None)),
    ):
        try:
            context = _init(
                "local",
                num_cpus=cpus,
                num_gpus=gpus,
                resources={"TPU": 0},  # describing a TPU takes another metadata request
                object_store_memory=OBJECT_STORE_BYTES,
                include_dashboard=False,
                _skip_env_hook=True,  # under `uv run`, the hook would upload the current folder, store and all
            )
            yield context.address_info["gcs_address"]
        finally:
            ray.shutdown()


def _init(address: str, **options: Any) -> Any:
    """Ray's C++ core writes straight to stderr, even to say that it has been told not to."""
    import ray

    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere, patch.dict(os.environ):  # noqa: PTH123
            os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
            os.dup2(nowhere.fileno(), 2)
            return ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL, **options)
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _join(address: str) -> None:
    try:
        if address != "auto":
            _knock(address)
        _init(address)
    except (OSError, RuntimeError) as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise InputError(f"Can't join Ray at {address}: {reason}.\nCheck the cluster with `ray status`.") from None


def _knock(address: str) -> None:
    """Ray itself would try a wrong address for minutes."""
    host, _, port = address.rpartition(":")
    if "/" in address or not (host and port.isdecimal() and int(port) < 1 << 16):
        raise InputError("--ray takes the head node's HOST:PORT, or auto. Run the command on a node of the cluster.")
    socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()


def _local_layout(workers: Workers) -> Layout:
    import torch

    from featurestore.util.devices import choose_device

    count = workers.count or 1
    on_gpus = choose_device(workers.device).type == "cuda"
    if on_gpus:
        _check_room(count, torch.cuda.device_count(), "GPU", "this machine")
    # Ray starts a process for each core that it is told of, so it hears of one for each worker.
    reserved = {"num_cpus": 1, "num_gpus": int(on_gpus)}
    return Layout(count, "cuda" if on_gpus else "cpu", max(1, torch.get_num_threads() // count), reserved)


def _cluster_layout(workers: Workers) -> Layout:
    import ray

    layout = share_out(workers, [node["Resources"] for node in ray.nodes() if node["Alive"]])
    kind, each = ("GPU", 1) if layout.device == "cuda" else ("CPU", layout.cores)
    if (free := int(ray.available_resources().get(kind, 0)) // each) < layout.workers:
        log.info("The cluster has room for %d of %d workers now. The rest start as it frees up.", free, layout.workers)
    return layout


def share_out(workers: Workers, nodes: list[dict[str, Any]]) -> Layout:
    """One worker for each GPU, or else for each node, unless the user gives a count."""
    with_gpus = [node for node in nodes if node.get("GPU", 0) >= 1]
    if workers.device == "cuda" or (with_gpus and not workers.device):
        gpus = sum(int(node["GPU"]) for node in with_gpus)
        _check_room(count := workers.count or gpus or 1, gpus, "GPU", "the cluster")
        cores = min(int(node.get("CPU", 0) // node["GPU"]) for node in with_gpus)
        return Layout(count, "cuda", max(1, cores), {"num_cpus": 0, "num_gpus": 1})
    sizes = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    _check_room(count := workers.count or len(sizes) or 1, sum(sizes), "core", "the cluster")
    cores = max(share for share in range(1, max(sizes) + 1) if sum(size // share for size in sizes) >= count)
    return Layout(count, "cpu", cores, {"num_cpus": cores})


def _check_room(count: int, room: int, unit: str, place: str) -> None:
    if count > room:
        fix = f"Use --workers {room}." if room else "Add a node that has one, or change --device."
        raise InputError(f"Each worker needs a {unit} of its own, and {place} has {room}. {fix}")
