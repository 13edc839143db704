"""The only way in which tests start Ray. As a program, it prints a cluster's address, and runs it until told to stop.

A bare `ray.init()` or `ray start` would listen on the network and ask cloud metadata services where it is.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

OBJECT_STORE_BYTES = 256 << 20  # it holds row numbers and digests, never vectors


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


if __name__ == "__main__":
    with local_instance(cpus=2) as address:
        print(address, flush=True)
        input()
