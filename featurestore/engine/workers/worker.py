"""A worker: it reads rows from the store, embeds them, and writes parts back to it."""

import json
import logging
import os
import socket
import time
import warnings
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from logging.handlers import QueueHandler
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

import numpy as np

from featurestore import errors
from featurestore.datasets import ImageRef, UnreadableImage, open_image
from featurestore.engine.backends import Machine
from featurestore.engine.plan import Work
from featurestore.engine.rows.windows import Samples
from featurestore.errors import FstoreError, InputError, ModelError, StaleError, StorageError
from featurestore.models.settings import ModelSettings
from featurestore.store import Store

if TYPE_CHECKING:
    from featurestore.engine.encoder import Encoder

IMAGES_TRIED = 8
ARRAYS = {"source": "<i8", "positions": "<i8", "digests": "S16"}
IN_FLIGHT = 2  # tasks on each worker: one computes while the next is prepared

Message = dict[str, Any]  # a task or its result, in the types that a row of Ray Data may hold


@dataclass(repr=False)  # Ray logs its tasks' arguments
class Assignment:
    """What every worker is told when it starts."""

    variables: dict[str, str]  # not in Ray's runtime_env, which shows in its logs and in the process list
    store: str
    proof: str  # a folder that only the driver's store has, and no copy of it
    dataset: str
    dataset_version: int
    settings: ModelSettings
    machine: Machine
    samples: Samples
    works: list[Work]  # without their rows
    shares: list[int]  # of each work's rows
    cores: int


def kept_dying() -> ModelError:
    return ModelError(
        "A worker kept dying, which is most often for lack of memory. "
        "Finished work is kept: run the command again, with fewer --workers."
    )


def as_task(number: int, piece: Work) -> Message:
    """A window's worth of the assignment's work of that number."""
    return {"work": number} | {name: getattr(piece, name).astype(kind).tobytes() for name, kind in ARRAYS.items()}


class Worker:
    """Loads the model in a process of its own, and is called with each task.

    A user's error travels as a result: raised, it would reach the driver inside a traceback.
    """

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.host = socket.gethostname()
        self.failure: Exception | None = None
        self.notes: SimpleQueue[logging.LogRecord] = SimpleQueue()
        logging.getLogger("featurestore").addHandler(QueueHandler(self.notes))
        logging.getLogger("featurestore").setLevel(logging.INFO)
        warnings.showwarning = self._note_warning
        self._for_life = ExitStack()
        self._for_life.enter_context(errors.on_command_line())  # the driver words messages for their reader
        os.environ.update(assignment.variables)
        try:
            store = self._open_store()
            self._check_model_folder()
            self._check_images()
            self.dataset = store.dataset(assignment.dataset, assignment.dataset_version)
            self.reusable = store.reusable(assignment.settings.recipe.fingerprint)
            self.encoder = self.load()
        except (FstoreError, OSError) as error:
            self.failure = error

    def load(self) -> "Encoder":
        import torch

        from featurestore.engine.encoder import Encoder

        torch.set_num_threads(self.assignment.cores)
        return Encoder(self.assignment.settings, self.assignment.machine, self.assignment.samples)

    def __call__(self, task: Message) -> Message:
        try:
            report = _described(self.failure) if self.failure else self._embed(task)
        except (FstoreError, OSError) as error:
            report = _described(error)
        return {"report": json.dumps(report | {"notes": self._new_notes()})}

    def _embed(self, task: Message) -> Message:
        started = time.perf_counter()
        arrays = {name: np.frombuffer(task[name], kind) for name, kind in ARRAYS.items()}
        piece = replace(self.assignment.works[task["work"]], **arrays)  # type: ignore[arg-type]
        results = self.encoder.embed([piece.window(self.dataset)], piece.views, self.assignment.shares[task["work"]])
        computed = 0
        # The writer closes before the task ends, so a task that counts as done is safe in the store.
        with self.reusable.writer() as writer, closing(results):
            for encoded in results:
                encoded.write(writer)
                computed += len(encoded.places)
        seconds = time.perf_counter() - started
        return {
            "rows": len(piece),
            "computed": computed,
            "seconds": seconds,
            "provenance": self.encoder.provenance,
        }

    def _note_warning(self, message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if issubclass(category, errors.FstoreWarning):
            logging.getLogger("featurestore").warning("%s", message)

    def _new_notes(self) -> list[tuple[int, str]]:
        notes = []
        with suppress(Empty):
            while record := self.notes.get_nowait():
                notes.append((record.levelno, record.getMessage()))
        return notes

    def _open_store(self) -> Store:
        problem = f"The worker on {self.host} can't see the store {self.assignment.store}."
        try:
            store = Store(self.assignment.store)
            if store.storage.walk(self.assignment.proof):
                return store
        except StorageError as error:
            raise StorageError(
                f"{problem} {error} Workers use their own node's AWS credentials, unless Ray has TLS "
                "or you pass --share-credentials."
            ) from None
        raise StorageError(f"{problem} Keep it on S3, or on a disk that every node mounts at that path.")

    def _check_model_folder(self) -> None:
        checkpoint = self.assignment.settings.checkpoint()
        if checkpoint.is_local and not Path(checkpoint.source).is_dir():
            raise ModelError(
                f"The worker on {self.host} can't see the model folder {checkpoint.source}. "
                "Put it at that path on every node, or use a hub id."
            )

    def _check_images(self) -> None:
        cells = (cell for window, _ in self.assignment.samples.values() for row in window.rows for cell in row)
        images = list(dict.fromkeys(cell for cell in cells if isinstance(cell, ImageRef)))
        for image in images[:: max(1, len(images) // IMAGES_TRIED)]:
            try:
                with suppress(UnreadableImage):
                    open_image(image)
            except StaleError:
                raise InputError(
                    f"The worker on {self.host} can't see the image {image.location}, or finds other bytes there. "
                    "Keep the images on S3, or on a disk that every node mounts at that path."
                ) from None


def _described(error: Exception) -> Message:
    public = (kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    return {"error": next(public, StorageError.__name__), "message": str(error)}
