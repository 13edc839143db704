"""Measuring how far a fast path's vectors lie from the one-row path's, on the same loaded weights."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np
import torch
import xxhash

from featurestore.engine.rows.windows import Vectors
from featurestore.engine.torch.backend import ONE_ROW, ComputePath, TorchBackend, compiler_settings
from featurestore.engine.torch.checking.check_rows import Case
from featurestore.engine.torch.pending import PendingVectors
from featurestore.engine.torch.runners import PackedRunner, Runner
from featurestore.models.base import Model, PackedModel
from featurestore.util.cache import cache_folder
from featurestore.util.runtimes.devices import float32_products, processor_name, without_cudnn_attention
from featurestore.util.switches import swap
from featurestore.version import __version__

# The largest relative error that passes. docs/engine.md has the rounding and the faults that they lie between.
TOLERANCES = {"fp32": 1e-4, "fp16": 0.02, "bf16": 0.06, "nf4": 0.06, "int8": 0.16, "fp8": 0.16}
ONE_TOKEN_SLACK = 3  # a view of one token rounds about this much more than a mean over all
NARROW_WINDOW = 4  # tokens
NARROW_SLACK = 2  # no model was trained on such a window, and rounding grows
LIBRARIES = ("torch", "transformers", "bitsandbytes", "triton", "numba")


class PathCheck:
    """Compares paths with the one-row path, and remembers in the user's cache those that passed."""

    def __init__(self, backend: TorchBackend, cases: Sequence[Case], remember: bool = True) -> None:
        self.backend = backend
        self.cases = cases
        self.remember = remember
        self.tolerance = TOLERANCES[backend.model.recipe.precision]
        self._plain: list[list[Vectors]] | None = None

    def remembered(self, path: ComputePath) -> float | None:
        """The error with which this path passed before, with this recipe, device and libraries."""
        if self.remember:
            with suppress(OSError, ValueError):
                return float(self._record(path).read_text())
        return None

    def plain_vectors(self) -> list[list[Vectors]]:
        """The one-row path's vectors. The first call leaves the network set up for that path."""
        if self._plain is None:
            self._plain = self._compute(ONE_ROW, self.backend.use(ONE_ROW))
        return self._plain

    def measure(self, path: ComputePath, runner: Runner) -> float:
        """The largest relative error of any row in any view. `plain_vectors` must have been called."""
        assert self._plain is not None
        errors = []
        rounds = zip((1, NARROW_SLACK), self._compute(path, runner), self._plain, strict=False)
        for slack, got_cases, want_cases in rounds:
            errors += [_worst_error(got, want) / slack for got, want in zip(got_cases, want_cases, strict=True)]
        error = max(errors, default=0.0)
        if errors and error <= self.tolerance:
            with suppress(OSError):  # a read-only cache only means checking again
                self._record(path).write_text(repr(error))
        return error

    def _compute(self, path: ComputePath, runner: Runner) -> list[list[Vectors]]:
        """Each case's vectors; and again under a narrow window, since rows that pass the real one are long and rare."""
        pictures = [picture for case in self.cases for prompt in case.prompts for picture in prompt.pictures]
        for picture in pictures:
            picture.features = None  # or the image tower would run on the first path only
        with torch.inference_mode(), float32_products(tf32=False), without_cudnn_attention(), compiler_settings(path):
            rounds = [[_vectors(runner, case) for case in self.cases]]
            if not path.compiled:  # which would compile once more, to call the same kernel
                with _narrow_windows(runner.model) as narrowed:
                    if narrowed:
                        rounds.append([_vectors(runner, case) for case in self.cases])
        return rounds

    def _record(self, path: ComputePath) -> Path:
        model = self.backend.model
        on_card = model.device.type == "cuda"
        hardware = torch.cuda.get_device_name(model.device) if on_card else f"{model.device.type} {processor_name()}"
        covered = [
            (sorted({len(prompt.pictures) for prompt in case.prompts}), list(map(str, case.views)))
            for case in self.cases
        ]
        versions = [__version__, torch.__version__, *map(_installed, LIBRARIES)]
        key = json.dumps([model.recipe.fingerprint, str(path), hardware, versions, covered])
        return cache_folder("checks") / xxhash.xxh3_128_hexdigest(key.encode())


def _vectors(runner: Runner, case: Case) -> Vectors:
    vectors = _embedded(runner, case)
    if isinstance(runner, PackedRunner) and runner.last_layer:
        # Beside the check's own mean, a job's views would skip no tokens.
        sparing = [view for view in case.views if runner.last_layer.spares(view)]
        if sparing and sparing != case.views:
            vectors |= _embedded(runner, Case(case.prompts, sparing))
    return vectors


def _embedded(runner: Runner, case: Case) -> Vectors:
    batches = list(runner.batches(case.prompts))
    pieces = [runner.embed(runner.collate(batch), case.views) for batch in batches]
    order = np.argsort([case.prompts.index(prompt) for batch in batches for prompt in batch])
    return {view: vectors[order] for view, vectors in PendingVectors.joined(pieces).result().items()}


def _worst_error(got: Vectors, want: Vectors) -> float:
    slack = {view: 1 if view.startswith("mean") else ONE_TOKEN_SLACK for view in want}
    return max(_relative_error(got[view], want[view]) / slack[view] for view in want)


@np.errstate(all="ignore")
def _relative_error(got: np.ndarray, want: np.ndarray) -> float:
    """Of the worst row. Rows that the model itself can't compute don't count: the job names those."""
    errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1).clip(min=1e-30)
    errors = errors[np.isfinite(want).all(axis=1)]
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0))


@contextmanager
def _narrow_windows(model: Model) -> Iterator[bool]:
    """Shrink a packed text model's sliding windows. Yields whether it has any."""
    owners = [model.text_model.config, *model.text_model.modules()] if isinstance(model, PackedModel) else []
    windowed = [owner for owner in owners if getattr(owner, "sliding_window", None)]
    # All shrink by as much, since a layer's window may count the token itself and its config's not.
    excess = min((owner.sliding_window for owner in windowed), default=0) - NARROW_WINDOW
    with ExitStack() as undo:
        for owner in windowed:
            swap(undo, owner, "sliding_window", owner.sliding_window - excess)
        yield bool(windowed)


def _installed(library: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(library)
    return None
