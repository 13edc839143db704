"""A real S3 server on localhost. Import the fixtures `s3_server` and `s3_url` into a conftest.py or a test module."""

import http.client
import os
import secrets
import shutil
import socket
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

BUCKET = "fstore"
ACCESS_KEY = "dummy-access-key"
SECRET_KEY = "dummy-secret-key"


def environment(port):
    """The variables that point a client at a server on localhost, and nowhere else."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }


def use_environment(monkeypatch, variables):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


class S3Server:
    """MinIO with one empty bucket. It can be stopped, and started again with its data."""

    def __init__(self, folder):
        self.folder = Path(folder)
        (self.folder / "data" / BUCKET).mkdir(parents=True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.environment = environment(self.port)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()

    def new_url(self):
        return f"s3://{BUCKET}/{secrets.token_hex(6)}"

    def start(self):
        settings = {
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "HOME": str(self.folder),
            "PATH": os.environ["PATH"],
        }
        command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{self.port}", self.folder / "data"]
        with (self.folder / "minio.log").open("ab") as log:
            self._process = subprocess.Popen(command, env=settings, stdout=log, stderr=log)
        deadline = time.monotonic() + 60
        while not self._is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"minio didn't start:\n{(self.folder / 'minio.log').read_text()}")
            time.sleep(0.05)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _is_ready(self):
        with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)) as connection:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        return False


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not shutil.which("minio"):
        message = "The S3 tests need `minio` on PATH (conda-forge's minio-server)."
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(message)
    with S3Server(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def s3_url(s3_server, monkeypatch):
    """An unused s3://bucket/prefix, with the environment set to reach it."""
    use_environment(monkeypatch, s3_server.environment)
    return s3_server.new_url()
