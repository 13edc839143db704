"""`featurestore.package`: write a run and its encoders into one folder, and check it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from featurestore.engine.naming import Folders
from featurestore.errors import FstoreError, InputError, StorageError
from featurestore.evaluation.runs.run import Location, Run, resolve_run
from featurestore.serving.models.model import Placement, ResidentModel
from featurestore.serving.models.vectors import VectorModel
from featurestore.serving.packages.card import model_card, traces_of_train
from featurestore.serving.packages.manifest import (
    CARD,
    MANIFEST,
    Manifest,
    Replay,
    files_in,
    read_manifest,
)
from featurestore.serving.packages.reading import unchecked_model
from featurestore.serving.packages.replay import bar_for, replay_answers, replay_test, replay_val, val_rows
from featurestore.serving.packages.self_check import write_check
from featurestore.serving.packages.writer import Writer
from featurestore.util.arguments import public
from featurestore.util.files import atomic_path, temporary_name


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
        task: "classes", "multilabel" or "regression".
        traces: What its holder could learn of the train rows, in sentences.
    """

    folder: Path
    version: str
    run: str | None
    encoders: dict[str, str]
    score: str
    replays: dict[str, dict[str, float]]
    bytes: int
    task: str
    traces: list[str]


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
    if run.kind in ("estimator", "module"):
        raise InputError(
            f"The run {run.id} needs the code of {run.classifier}, and a package holds no code or pickle. "
            "Use it from its store with `featurestore.load`, or package a run of a built-in classifier."
        )
    _check_out(folder)
    if precision == "int8":
        val_rows(run)
    with _replacing(folder) as draft:
        writer = Writer(run, draft, precision, copy_weights, weights, trust_remote_code)
        manifest = writer.question() if run.asks_model else writer.classifier()
        if precision and not any(encoder.graphs for encoder in manifest.encoders.values()):
            raise InputError("--precision is that of a package's graphs, and this one would have none. Leave it out.")
        model = unchecked_model(draft, manifest, Placement(device, trust_remote_code))
        manifest = msgspec.structs.replace(manifest, replays=_replays(model, manifest, run))
        write_check(model, draft)
        manifest = manifest.sealed(draft)
        manifest.write(draft)
        (draft / CARD).write_text(model_card(folder.name, manifest, draft, model), encoding="utf-8")
    return Packaged(
        folder=folder,
        version=manifest.version,
        run=run.id,
        encoders={name: encoder.description for name, encoder in manifest.encoders.items()},
        score=run.score,
        replays=msgspec.to_builtins(manifest.replays),
        bytes=sum((folder / name).stat().st_size for name in files_in(folder)),
        task=run.task,
        traces=traces_of_train(model),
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


def _replays(model: ResidentModel, manifest: Manifest, run: Run) -> dict[str, Replay]:
    encoders = manifest.encoders
    bars = {name: bar_for(each.precision, each.recipe["precision"]) for name, each in encoders.items()}
    if not isinstance(model, VectorModel):
        return {"test": replay_answers(model, run, bar_for(*bars.values()))}
    replays = {}
    if any(each.precision == "int8" != each.recipe["precision"] for each in encoders.values()):
        replays["val"] = replay_val(model, run)
    return replays | {"test": replay_test(model, run, bars)}
