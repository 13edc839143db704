"""FAISS on a card. It aborts the process on most CUDA errors, so each card is first tried in a process of its own."""

import ctypes
import re
import subprocess
import sys
import threading
from typing import Any

import faiss
import numpy as np

from featurestore.errors import InputError, warn

DRIVER = "libcuda.so.1"
GPU_MAX_K = 2048
TRIAL_SECONDS = 120
TRIAL = """
import sys
import faiss, numpy
card = int(sys.argv[1])
if card >= faiss.get_num_gpus():
    sys.exit("FAISS finds no such card")
rows = numpy.eye(8, dtype="float32")
found = faiss.knn_gpu(faiss.StandardGpuResources(), rows, rows, 1, device=card)[1]
if found.ravel().tolist() != list(range(8)):
    sys.exit("FAISS gave wrong neighbours")
"""

_problems: dict[int, str | None] = {}  # by card, once it has been tried
_resources: dict[int, Any] = {}  # by card; making them takes longer than most searches
_turn = threading.Lock()  # a card's resources serve one thread at a time


def choose_gpu(device: str | None) -> int | None:
    """The card that FAISS may use, if any. One that is asked for must work. This does not import torch."""
    if device is None:
        return 0 if _has_driver() else None
    if device == "cpu":
        return None
    cuda = re.fullmatch(r"cuda(?::(\d+))?", device)
    if not cuda:
        raise InputError(f"Nearest rows can't be found on {device!r}. Use cpu, cuda or cuda:N.")
    card = int(cuda[1] or 0)
    if problem := problem_with(card):
        raise InputError(f"FAISS finds no device {device!r} that works: {problem}. Leave out --device.")
    return card


def is_tried(card: int) -> bool:
    return card in _problems


def problem_with(card: int) -> str | None:
    """Why FAISS can't use a card, if it can't."""
    if card not in _problems:
        _problems[card] = _try_card(card) if _has_driver() else "this machine has no NVIDIA driver"
    return _problems[card]


def search_on_gpu(card: int, queries: np.ndarray, rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Squared distances and positions of the k nearest rows; None if the card doesn't work, or has stopped working."""
    if is_tried(card) and problem_with(card):
        return None
    with _turn:
        try:
            if not problem_with(card):
                if card not in _resources:
                    _resources[card] = faiss.StandardGpuResources()
                return faiss.knn_gpu(_resources[card], queries, rows, k, device=card)
        except RuntimeError as error:  # such as memory that another job has taken since the trial
            _resources.pop(card, None)
            _problems[card] = _last_line(str(error))
    warn(f"FAISS can't use cuda:{card}, so the CPU finds the same neighbours: {_problems[card]}.")
    return None


def _has_driver() -> bool:
    try:
        ctypes.CDLL(DRIVER)
    except OSError:
        return False
    return hasattr(faiss, "StandardGpuResources")


def _try_card(card: int) -> str | None:
    command = [sys.executable, "-P", "-c", TRIAL, str(card)]  # -P: import nothing from the current folder
    try:
        trial = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        return "the card doesn't answer"
    return _last_line(trial.stderr or f"it ended with status {trial.returncode}") if trial.returncode else None


def _last_line(message: str) -> str:
    return message.strip().rpartition("\n")[2].rpartition("details: ")[2].rstrip(".")
