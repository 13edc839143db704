"""Exports that passed the gate, in the user's cache folder: RECIPE/TOWER-PROVIDER-HARDWARE/VIEWS/."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from featurestore.datasets import file_digests
from featurestore.engine.onnx.plans import Plan
from featurestore.models.recipe import Recipe
from featurestore.util.cache import cache_folder

FORMAT = 1  # raise it when graphs or records change, so that old ones are made again
RECORD = "export.json"
STEPS = "steps.json"  # in an export that stands alone, with any tokenizer's file
TOKENIZERS = ("tokenizer.json", "spiece.model")


@dataclass(frozen=True)
class Export:
    """One tower of one recipe, as it was checked and timed on this hardware.

    Attributes:
        folder: Where its files are, in the cache.
        tower: `"text"` or `"image"`.
        views: Those that the graph puts out.
        plan: The provider, precision and shapes that it was built for.
        exporter: What made the graph, or the file that was adopted.
        hardware: The processor or GPU, and the library's version.
        may_pad: Whether rows of different lengths may share a batch.
        gate: How close it came to torch: the `measure`, its `figure`, the `bar`, and each of the `cases`.
        rows_per_second: Its speed.
        torch_rows_per_second: torch's, on the same rows.
        torch_precision: What torch was timed in.
        timed_by: The version of fstore that timed both.
    """

    folder: Path
    tower: str
    views: list[str]
    plan: Plan
    exporter: str
    hardware: str
    may_pad: bool
    gate: dict[str, Any]
    rows_per_second: float
    torch_rows_per_second: float
    torch_precision: str
    timed_by: str | None = None

    @property
    def speedup(self) -> float:
        """How many times as fast as torch it is."""
        return self.rows_per_second / self.torch_rows_per_second


def has_any(recipe: Recipe) -> bool:
    """Whether the cache has any export of a recipe."""
    try:
        return any(_root(recipe).glob(f"*/*/{RECORD}"))
    except OSError:  # a job on torch needs no cache folder
        return False


def find_standalone(recipe: Recipe, tower: str, views: Sequence[str]) -> Export | None:
    """An export that needs no torch, and that passed on this ONNX Runtime. Like a package, it suits any processor."""
    from featurestore.util.runtimes.ort import onnxruntime

    for steps in sorted(_root(recipe).glob(f"{tower}-cpu-*/*/{STEPS}")):
        export = _read(steps.with_name(RECORD))
        if export and set(views) <= set(export.views):
            is_current = ExportCache(recipe, tower, "cpu", export.hardware).folder == steps.parents[1]
            if is_current and export.hardware.startswith(f"onnxruntime {onnxruntime.__version__} "):
                return export
    return None


class ExportCache:
    """The exports of one tower for one provider on one kind of hardware, with one version of its library."""

    def __init__(self, recipe: Recipe, tower: str, provider: str, hardware: str) -> None:
        key = xxhash.xxh3_64_hexdigest(f"{FORMAT} {hardware}".encode())
        self.folder = _root(recipe) / f"{tower}-{provider}-{key}"

    def find(self, views: Sequence[str]) -> Export | None:
        """The newest export that has these views, and whose files are still those that passed."""
        records = sorted(self.folder.glob(f"*/{RECORD}"), key=lambda record: -record.stat().st_mtime_ns)
        exports = (_read(record) for record in records)
        return next((export for export in exports if export and set(views) <= set(export.views)), None)

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """An empty folder to build in, for one process at a time. Unless it is kept, it goes."""
        from filelock import FileLock

        draft = self.folder / "draft"
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / "lock"):
            shutil.rmtree(draft, ignore_errors=True)  # a killed export's
            draft.mkdir()
            try:
                yield draft
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def keep(self, export: Export) -> Export:
        """Move a draft into place. The record comes last, since it is what makes a folder an export."""
        folder = self.folder / xxhash.xxh3_64_hexdigest(" ".join(sorted(export.views)).encode())
        shutil.rmtree(folder, ignore_errors=True)
        export.folder.rename(folder)
        record = asdict(export) | {"folder": None, "files": _digests(folder)}
        (folder / RECORD).write_text(json.dumps(record, indent=2))
        return replace(export, folder=folder)


def _root(recipe: Recipe) -> Path:
    return cache_folder("exports") / recipe.fingerprint


def _read(record: Path) -> Export | None:
    try:
        stored = json.loads(record.read_bytes())
        if stored.pop("files") != _digests(record.parent):
            return None
        return Export(**stored | {"folder": record.parent, "plan": Plan.from_json(stored["plan"])})
    except (OSError, ValueError, KeyError, TypeError):  # damaged, so it is made again
        return None


def _digests(folder: Path) -> dict[str, str]:
    files = sorted(file for pattern in ("model.*", STEPS, *TOKENIZERS) for file in folder.glob(pattern))
    digests = file_digests([str(file) for file in files])
    return {file.name: (digest or b"").hex() for file, digest in zip(files, digests, strict=True)}
