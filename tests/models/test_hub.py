"""Downloads, from a stand-in for the hub on localhost."""

import hashlib
import json
import logging
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest
import torch
from huggingface_hub import HfApi, constants

from featurestore import FstoreError, materialize, presets
from featurestore.models.networks import memory
from tests.models.tiny import checkpoint, tensors_of

pytestmark = pytest.mark.slow

COMMIT = "c0ffee" + "0" * 34


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlparse(self.path).path
        files = {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        name = path.rpartition("/")[2]
        if "/tree/" in path:
            listing = [dict(type="file", path=name, size=len(data), oid=digest(data)) for name, data in files.items()]
            body = json.dumps(listing).encode()
        elif path.startswith("/api/"):
            body = json.dumps(dict(id="a/b", sha=COMMIT, siblings=[{"rfilename": name} for name in files])).encode()
        else:
            body = files[name]
        self.send_response(200)
        for header, value in {"X-Repo-Commit": COMMIT, "ETag": digest(body), "Content-Length": len(body)}.items():
            self.send_header(header, value)
        self.end_headers()
        if self.command == "GET":
            self.server.events.append(name)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Its `events` are the files that it sent, and what the user was told, in order."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.events = []
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    assert HfApi().endpoint == endpoint
    log = logging.getLogger("featurestore.models.checkpoint")
    monkeypatch.setattr(log, "info", lambda message, *values: server.events.append(message % values))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def fetched_weights(hub):
    return [event for event in hub.events if event.endswith((".bin", ".safetensors"))]


@pytest.mark.parametrize(("preset", "suffix"), [("qwen-vl", "bin"), ("mistral", "safetensors"), ("gemma", "bin")])
def test_the_size_is_said_first_and_one_format_is_fetched(hub, store, tmp_path, preset, suffix):
    hub.folder = shutil.copytree(checkpoint(preset), tmp_path / "repo")
    if preset != "qwen-vl":  # which has only sharded pickles; Mistral has both formats, and this Gemma one pickle
        torch.save(tensors_of(hub.folder), hub.folder / "pytorch_model.bin")
    for file in list(hub.folder.glob("model*")) if preset == "gemma" else ():
        file.unlink()
    assert materialize(store, preset, inputs=["claim"], precision="fp32").computed
    assert sorted(fetched_weights(hub)) == sorted(file.name for file in hub.folder.glob(f"*.{suffix}"))
    [said] = [at for at, event in enumerate(hub.events) if event.startswith("Downloading")]
    assert said < hub.events.index(fetched_weights(hub)[0])


def test_what_cannot_fit_is_not_downloaded(hub, store, monkeypatch):
    hub.folder = checkpoint("mistral")
    monkeypatch.setattr(memory, "free_memory", lambda device: 400_000)
    with pytest.raises(FstoreError, match='Use precision="bf16"'):
        materialize(store, "mistral", precision="fp32")
    assert "config.json" in hub.events
    assert not fetched_weights(hub)


@pytest.mark.parametrize("preset", ["qwen-vl", "mistral"])
def test_pickles_that_an_older_client_cached_load_offline(hub, store, tmp_path, monkeypatch, preset):
    """Such a cache has no listing of the repository. Mistral's also holds the index of weights that are missing."""
    repo = tmp_path / "hub" / f"models--{presets()[preset].source.replace('/', '--')}"
    snapshot = shutil.copytree(checkpoint(preset), repo / "snapshots" / COMMIT)
    if preset == "mistral":
        torch.save(tensors_of(snapshot), snapshot / "pytorch_model.bin")
    for file in snapshot.glob("*.safetensors"):
        file.unlink()
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert materialize(store, preset, inputs=["claim"], precision="fp32").computed
    assert hub.events == []
