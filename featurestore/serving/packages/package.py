"""`featurestore.package`: write a run and its encoders into one folder, and check it."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from featurestore.engine.naming import Folders
from featurestore.engine.onnx.plans import INT8_SCHEME
from featurestore.engine.resident import Content
from featurestore.errors import FstoreError, InputError, ModelError, StorageError, warn
from featurestore.evaluation.runs.arrays import pack
from featurestore.evaluation.runs.run import Location, Run, resolve_run
from featurestore.evaluation.runs.saved_classifier import SavedClassifier
from featurestore.models.recipe import SCHEMES
from featurestore.serving.models.model import Placement
from featurestore.serving.models.needs import Needs
from featurestore.serving.packages.card import model_card
from featurestore.serving.packages.manifest import (
    CARD,
    CLASSIFIER,
    ENCODERS,
    MANIFEST,
    Manifest,
    PackagedEncoder,
    files_in,
    read_manifest,
)
from featurestore.serving.packages.reading import unchecked_model
from featurestore.serving.packages.replay import bar_for, replay_test, replay_val, val_rows
from featurestore.serving.packages.self_check import write_check
from featurestore.serving.rows import WINDOW, table_rows
from featurestore.util.arguments import public
from featurestore.util.files import atomic_path, temporary_name
from featurestore.version import __version__

log = logging.getLogger(__name__)

# What a package keeps of a run's record. The rest can quote the table's cells, or this machine's paths.
FACTS = (
    *("kind", "classifier", "task", "classes", "thresholds", "features", "settings", "target_column"),
    *("created", "setup", "dataset", "dataset_version", "score", "scores", "interval", "n_train", "n_test"),
)


@dataclass(frozen=True)
class Packaged:
    """What `package` wrote.

    Attributes:
        folder: The package.
        version: Its digest, which the server's replies name.
        run: The run's id.
        encoders: How each encoder runs, in words.
        score: The name of the run's main score.
        replays: For "test", and in int8 for "val": the `rows`, how many have the `same_answers`, the mean `gap` in
            their probabilities, the `run_score`, the `package_score`, and whether the rows were `learnt` too.
        bytes: The size of its files.
    """

    folder: Path
    version: str
    run: str | None
    encoders: dict[str, str]
    score: str
    replays: dict[str, dict[str, float]]
    bytes: int


@public
def package(
    store: Location,
    run: str | Run,
    out: str | os.PathLike[str],
    *,
    precision: Literal["fp32", "int8"] | None = None,
    copy_weights: bool = False,
    weights: Folders = (),
    device: str | None = None,
    trust_remote_code: bool = False,
) -> Packaged:
    """Write a run's classifier and encoders into a folder that `load` and `serve` take without a store.

    Encoders go in as ONNX graphs where they can. The package is kept only if it gives the run's test answers.

    Args:
        store: A store, or its folder or `s3://` URL.
        run: A run, or its id.
        out: The folder to make. An older package there is replaced.
        precision: That of the graphs. By default fp32, or int8 for a run that was fitted on int8 graphs.
        copy_weights: Copy a hub model that can't be a graph, rather than name its revision.
        weights: The new places of the run's model folders, if they have moved.
        device: Where the package is checked: `"cpu"`, `"mps"`, `"cuda"` or `"cuda:N"`.
        trust_remote_code: Whether to run the code that a checkpoint brings with it.

    Returns:
        What the folder holds, and how it did on the run's rows.

    Example:
        ```python
        made = featurestore.package(store, featurestore.list_runs(store)[0], "verdict")
        print(featurestore.load(made.folder).predict(["a flooded motorway"]).predicted)
        ```
    """
    run = resolve_run(store, run)
    folder = Path(out).expanduser().resolve()
    _check_run(run)
    _check_out(folder)
    if precision == "int8":
        val_rows(run)
    restored = SavedClassifier(store, run, device="cpu").restored
    needs = Needs.of(run.store, run, restored.columns, weights)
    with _replacing(folder) as draft:
        (draft / CLASSIFIER).write_bytes(pack(restored.arrays))
        writer = _EncoderWriter(run, needs, precision, copy_weights, trust_remote_code)
        encoders = {name: writer.write(name, draft / ENCODERS / name) for name in needs.settings}
        if precision and not any(encoder.graphs for encoder in encoders.values()):
            raise InputError("--precision is that of a package's graphs, and this one would have none. Leave it out.")
        manifest = Manifest(
            fstore=__version__, run=_facts(run), columns=needs.columns, features=needs.features, encoders=encoders
        )
        manifest = _checked(manifest, draft, run, Placement(device, trust_remote_code)).sealed(draft)
        manifest.write(draft)
        (draft / CARD).write_text(model_card(folder.name, manifest, draft, restored), encoding="utf-8")
    return Packaged(
        folder=folder,
        version=manifest.version,
        run=run.id,
        encoders={name: encoder.description for name, encoder in encoders.items()},
        score=run.score,
        replays=msgspec.to_builtins(manifest.replays),
        bytes=sum((folder / name).stat().st_size for name in files_in(folder)),
    )


def _check_run(run: Run) -> None:
    if run.asks_model or run.kind in ("estimator", "module"):
        holds = "a model that is asked a question" if run.asks_model else "code of your own"
        raise InputError(
            f"The run {run.id} ({run.classifier}) is {holds}, and a package holds encoders and a classifier's arrays. "
            "Use it from its store with `featurestore.load`, or package a run of logistic, ridge, svm, knn or probe."
        )


def _check_out(folder: Path) -> None:
    """Only an empty folder is replaced, or one with nothing but a package's own files."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        own = {*read_manifest(folder).files, MANIFEST, CARD}
    except FstoreError:
        raise InputError(f"{folder} exists, and is no package. Give --out a new folder.") from None
    if others := [name for name in files_in(folder) if name not in own]:
        raise InputError(f"Replacing {folder} would delete {others[0]}. Move that, or give --out a new folder.")


@contextmanager
def _replacing(folder: Path) -> Iterator[Path]:
    """A draft that takes the folder's place once it is whole."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        old = temporary_name(folder)
        with atomic_path(folder) as draft:
            draft.mkdir()
            yield draft
            _check_out(folder)
            if folder.exists():
                folder.rename(old)
    except OSError as error:
        raise StorageError(f"Can't write {folder}: {error.strerror}. Choose another --out.") from error
    shutil.rmtree(old, ignore_errors=True)


def _facts(run: Run) -> dict[str, Any]:
    options = {"seed": run.options.get("seed", 0)}
    id_column = run.store.dataset(run.dataset, run.dataset_version).roles.id
    return {"id": run.id, "options": options, "id_column": id_column} | {name: getattr(run, name) for name in FACTS}


def _checked(manifest: Manifest, draft: Path, run: Run, placement: Placement) -> Manifest:
    """Load the draft as a user would, replay the run on it, and record its self-check."""
    model = unchecked_model(draft, manifest, placement)
    encoders = manifest.encoders
    bars = {name: bar_for(each.precision, each.recipe["precision"]) for name, each in encoders.items()}
    replays = {}
    if any(each.precision == "int8" != each.recipe["precision"] for each in encoders.values()):
        replays["val"] = replay_val(model, run)
    replays["test"] = replay_test(model, run, bars)
    write_check(model, draft)
    return msgspec.structs.replace(manifest, replays=replays)


@dataclass
class _EncoderWriter:
    run: Run
    needs: Needs
    precision: str | None
    copy_weights: bool
    trust_remote_code: bool

    def write(self, name: str, folder: Path) -> PackagedEncoder:
        """Write an encoder as graphs, or else for the engine."""
        from featurestore.serving.packages.graphs import write_graphs
        from featurestore.serving.packages.weights import packaged_settings

        settings = self.needs.settings[name]
        views = self.needs.views[name]
        recipe = settings.recipe
        precision = self.precision or ("int8" if recipe.quantization == INT8_SCHEME else "fp32")
        if not self.precision and recipe.quantization == SCHEMES.get(recipe.precision, "none"):
            reason = f"The run was fitted on its {recipe.precision} vectors, which only the engine computes"
        else:
            try:
                graphs = write_graphs(settings, views, self._contents(name), precision, folder, self.trust_remote_code)
                return PackagedEncoder(recipe.to_json(), views, graphs)
            except ModelError as error:
                reason = str(error).replace(settings.source, name).partition("\n")[0].partition(". ")[0].rstrip(".")
        shutil.rmtree(folder, ignore_errors=True)
        copy = self.copy_weights or settings.checkpoint().is_local  # a folder has no revision to name
        if copy:
            log.info("%s. So the package runs %s on torch, from a copy of its files.", reason, name)
        else:
            warn(
                f"{reason}. So the package runs {name} on torch, and needs {recipe.weights} from the hub or its cache. "
                "To put those files inside it, give --copy-weights."
            )
        packaged = packaged_settings(settings, folder, copy)
        return PackagedEncoder(recipe.to_json(), views, {}, packaged.to_json(), copy, reason)

    def _contents(self, name: str) -> dict[str, list[Content]]:
        """Some of the test rows' contents, for each of an encoder's towers."""
        table = self.run.store.dataset(self.run.dataset, self.run.dataset_version)
        split = self.run.test_split
        positions = np.sort(np.random.default_rng(0).permutation(table.size(split))[:WINDOW])
        rows = next(table_rows(table, self.needs.columns, split, positions))
        contents: dict[str, list[Content]] = {tower: [] for tower in self.needs.views[name]}
        for feature in self.needs.features:
            if feature.encoder == name:
                contents[feature.tower] += filter(None, map(feature.content, rows))
        return contents
