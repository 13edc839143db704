"""The memory and cores that this process may use. Under Slurm or in a container, that is less than the machine has."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

MEMBERSHIPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
# By controller, which has no name in version 2: the files of the limit and the usage, and memory.stat's prefix.
MEMORY_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}

# mallopt's parameters
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_THRESHOLD = -3


def usable_cores() -> int:
    import joblib

    return joblib.cpu_count()


def available_memory() -> int:
    """Bytes that can be taken without swapping, and without being killed for passing a control group's limit."""
    return int(max(0, min([psutil.virtual_memory().available, *(_room(*group) for group in _control_groups())])))


@cache
def keep_freed_memory() -> None:
    """Have glibc keep some freed memory for reuse, from now on, unless the user has tuned it.

    Left alone, it hands each layer's activations back to the system, and the next layer faults their pages in again.
    """
    is_tuned = "GLIBC_TUNABLES" in os.environ or any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 << 20)  # the most that it takes
        mallopt(M_TOP_PAD, 64 << 20)  # the size of a thread's heap, which otherwise goes back whole
        mallopt(M_TRIM_THRESHOLD, 256 << 20)


def peak_memory() -> int:
    """The most bytes that this process has held at once."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _control_groups() -> Iterator[tuple[str, Path]]:
    """This process's groups and all above them, since Slurm puts its limit on the job and not on the task."""
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller in MEMORY_FILES:
            group = Path(name.lstrip("/"))
            yield from ((controller, CGROUPS / controller / folder) for folder in (group, *group.parents))


def _room(controller: str, folder: Path) -> float:
    """The bytes left under a group's limit. Cached files count as free, since they give way when memory is needed."""
    limit, usage, prefix = MEMORY_FILES[controller]
    with suppress(OSError, ValueError):  # a container can't see the groups above its own, and no limit reads "max"
        stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        cached = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
        return int((folder / limit).read_text()) - int((folder / usage).read_text()) + cached
    return math.inf
