import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.engine import tables
from tests.s3_server import s3_server, s3_url  # noqa: F401

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="package")
def ray_home():
    """Ray's logs and its token. The path is short, since it holds sockets."""
    folder = tempfile.mkdtemp(prefix="ray", dir="/tmp")
    yield Path(folder)
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="package")
def ray_environment(ray_home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", str(ray_home))
        patch.setenv("RAY_AUTH_TOKEN", "dummy-token")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # a driver that joins stays on loopback too
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        yield


@pytest.fixture(scope="package")
def head(ray_environment):
    """The process and the address of a running Ray of two cores, which has no AWS variables of its own."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen([sys.executable, "-m", "tests.workers.local_ray"], env=variables, **pipes) as process:
        yield psutil.Process(process.pid), process.stdout.readline().strip()
        process.communicate("\n")


@pytest.fixture(scope="package")
def cluster(head):
    return head[1]


@pytest.fixture
def rows(tmp_path):
    return tables.claims(tmp_path, count=60)


@pytest.fixture
def store(tmp_path, rows):
    return tables.add(tmp_path, rows)
