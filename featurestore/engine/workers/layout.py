"""How many workers a job gets, and which GPUs or cores each of them has."""

import sys
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple

from featurestore.errors import InputError


@dataclass(frozen=True)
class Workers:
    """The workers that a user asks for. `address` is that of a Ray cluster."""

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
        if self.address and not find_spec("ray"):
            raise InputError("--ray needs the ray extra. In fstore's checkout, run `pip install '.[ray]'`.")

    @property
    def on_ray(self) -> bool:
        """Whether they run on a cluster: one that is named, or one that the program has joined itself."""
        return bool(self.address) or ("ray" in sys.modules and sys.modules["ray"].is_initialized())


class Layout(NamedTuple):
    workers: int
    device: str
    cores: int  # of each worker


def share_machine(workers: Workers) -> Layout:
    """Give each worker one of this machine's GPUs, if it has any, and an equal share of its cores."""
    import torch

    from featurestore.util.runtimes.devices import choose_device

    count = workers.count or 1
    on_gpus = choose_device(workers.device).type == "cuda"
    if on_gpus:
        _check_room(count, torch.cuda.device_count(), "GPU", "this machine")
    return Layout(count, "cuda" if on_gpus else "cpu", max(1, torch.get_num_threads() // count))


def share_cluster(workers: Workers, nodes: list[dict[str, Any]]) -> Layout:
    """One worker for each GPU, or else for each node, unless the user gives a count."""
    with_gpus = [node for node in nodes if node.get("GPU", 0) >= 1]
    if workers.device == "cuda" or (with_gpus and not workers.device):
        gpus = sum(int(node["GPU"]) for node in with_gpus)
        count = workers.count or gpus or 1
        _check_room(count, gpus, "GPU", "the cluster")
        cores = min(int(node.get("CPU", 0) // node["GPU"]) for node in with_gpus)
        return Layout(count, "cuda", max(1, cores))
    sizes = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    count = workers.count or len(sizes) or 1
    _check_room(count, sum(sizes), "core", "the cluster")
    cores = max(share for share in range(1, max(sizes) + 1) if sum(size // share for size in sizes) >= count)
    return Layout(count, "cpu", cores)


def _check_room(count: int, room: int, unit: str, place: str) -> None:
    if count > room:
        fix = f"Use --workers {room}." if room else "Add a node that has one, or change --device."
        raise InputError(f"Each worker needs a {unit} of its own, and {place} has {room}. {fix}")
