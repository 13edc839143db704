"""A checkpoint that would give wrong vectors is refused."""

import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from safetensors.torch import load_file, save_file

from featurestore import FstoreError, materialize
from tests.engine import reference, tables
from tests.engine.tiny import checkpoint, edit_json

OWN_CODE = """
from transformers import LlamaModel

class Doubled(LlamaModel):
    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.last_hidden_state = output.last_hidden_state * 2
        return output
"""


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(checkpoint("llama"), tmp_path / "mine")


def test_a_renamed_tensor_fails(store, folder):
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.1.mlp.upper.weight"] = weights.pop("model.layers.1.mlp.up_proj.weight")
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(FstoreError, match=r"missing.*layers\.1\.mlp\.up_proj"):
        materialize(store, folder)


@pytest.mark.parametrize(
    ("change", "problem"), [({"num_hidden_layers": 1}, "no place"), ({"vocab_size": 9}, "misshapen")]
)
def test_a_config_that_disagrees_with_the_weights_fails(store, folder, change, problem):
    edit_json(folder / "config.json", **change)
    with pytest.raises(FstoreError, match=problem):
        materialize(store, folder)


@pytest.mark.parametrize("lost", ["model.safetensors", "config.json", "tokenizer*"])
def test_a_missing_file_is_one_line(store, folder, lost):
    for file in folder.glob(lost):
        file.unlink()
    with pytest.raises(FstoreError, match="mine") as error:
        materialize(store, folder)
    assert "\n" not in str(error.value)


def test_a_model_that_is_random_in_eval_mode_is_refused(store):
    with pytest.raises(FstoreError, match="different vectors for the same input"):
        materialize(store, checkpoint("vit-mae"))


def test_own_code_runs_only_when_trusted_each_time(store, rows, folder, tmp_path):
    (folder / "doubled.py").write_text(OWN_CODE)
    edit_json(folder / "config.json", auto_map={"AutoModel": "doubled.Doubled"})
    with pytest.raises(FstoreError, match="trust_remote_code=True"):
        materialize(store, folder)
    materialize(store, folder, inputs="claim", precision="fp32", trust_remote_code=True)
    stock = reference.Text(checkpoint("llama"), 256)([], rows[0]["claim"])["mean"]
    assert tables.relative_error(tables.vectors(store, "mine:claim")["r0"], 2 * stock) < 1e-4
    with pytest.raises(FstoreError, match="trust_remote_code=True"):
        materialize(store, "mine", inputs="evidence")


class RefusingHub(BaseHTTPRequestHandler):
    def do_GET(self):
        gated = "gated" in self.path
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("model", "running", "advice"),
    [
        ("lab/gated", True, "Accept its terms"),
        ("smolvml", True, "'smolvlm'"),
        ("lab/model", False, "Check the network"),
    ],
)
@pytest.mark.slow
def test_a_gated_misspelt_or_unreachable_model_is_one_line(store, tmp_path, monkeypatch, model, running, advice):
    with ThreadingHTTPServer(("127.0.0.1", 0), RefusingHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        if not running:
            hub.shutdown()
            hub.server_close()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        command = [sys.executable, "-m", "featurestore", "materialize", "--model", model, "--store", store.location]
        done = subprocess.run(command, capture_output=True, text=True)
        hub.shutdown()
    assert done.returncode == 1
    assert advice in done.stderr
    assert len(done.stderr.splitlines()) == 1
