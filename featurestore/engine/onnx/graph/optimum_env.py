"""Optimum pins an older transformers, so it runs in an environment of its own, made on first use."""

import logging
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

import xxhash
from filelock import FileLock

from featurestore.engine.onnx.graph.tracing import OPSET
from featurestore.errors import ModelError
from featurestore.models.checkpoint import Checkpoint
from featurestore.util.cache import cache_folder

log = logging.getLogger(__name__)

REQUIREMENT = "optimum-onnx==0.1.0"
SCRIPT = Path(__file__).with_name("optimum_script.py")


def export_with_optimum(checkpoint: Checkpoint, tower: str, fuse: bool, folder: Path) -> Path:
    """Write a tower's graph under `folder`, and give its file."""
    checkpoint.weight_files()
    options = ["--fuse"] if fuse else []
    if checkpoint.trust_remote_code:
        options.append("--trust-remote-code")
    # -I keeps the script's own folder, and the user's PYTHONPATH, from hiding that environment's packages.
    command: list[str | Path] = [_python(), "-I", SCRIPT, checkpoint.folder, tower, str(OPSET), folder, *options]
    _run(command, f"Optimum can't export {checkpoint.source}")
    return folder / "model.onnx"


def _python() -> Path:
    """The interpreter of Optimum's environment, which also finds this one's packages, such as torch."""
    key = xxhash.xxh3_64_hexdigest(f"{REQUIREMENT} {sys.prefix} {sys.version}".encode())
    home = cache_folder("optimum") / key
    paths = sysconfig.get_paths("venv", {"base": home, "platbase": home})
    python = Path(paths["scripts"]) / "python"
    ready = home / "ready"
    with FileLock(f"{home}.lock"):
        if not ready.exists():
            log.info("Installing %s into %s, once.", REQUIREMENT, home)
            _run([sys.executable, "-m", "venv", "--clear", home], "Can't make an environment for Optimum")
            shared = site.getsitepackages()
            if site.ENABLE_USER_SITE:
                shared.append(site.getusersitepackages())
            (Path(paths["purelib"]) / "fstore.pth").write_text("\n".join(shared), encoding="utf-8")
            _run([python, "-I", "-m", "pip", "install", REQUIREMENT], f"Can't install {REQUIREMENT}")
            ready.touch()
    return python


def _run(command: list[str | Path], failure: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        reason = (done.stderr.strip() or done.stdout.strip() or f"exit status {done.returncode}").splitlines()[-1]
        raise ModelError(f"{failure}: {reason.rstrip('.')}.\nLeave out --exporter to use transformers' own.")
