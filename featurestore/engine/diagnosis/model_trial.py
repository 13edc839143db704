"""Trying a model on made-up rows, with no store: the check that a job runs, then its speed and memory."""

import math
import tempfile
import time
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from featurestore.datasets import Dataset
from featurestore.engine.backends import Machine
from featurestore.engine.encoder import Encoder
from featurestore.engine.naming import model_settings
from featurestore.engine.onnx.rows import made_up
from featurestore.engine.plan import Work, plan, samples
from featurestore.engine.targets import AskedViews, find_targets, towers_by_input
from featurestore.models.settings import ModelOptions
from featurestore.store import Store
from featurestore.util.host import peak_memory

TEXTS = 4096
PHOTOS = 128
TIMING_SECONDS = 1.0
DESCRIPTIONS = {"text": "short texts", "photo": "photos", "both": "photos with texts"}


@dataclass(frozen=True)
class ModelTrial:
    name: str
    precision: str
    device: str
    check: dict[str, Any]  # as in a version's provenance
    rates: dict[str, float]  # rows a second, by kind of row
    peak_bytes: int  # on the card, or else of this process


def try_model(model: str | Path, options: ModelOptions, device: str | None) -> ModelTrial:
    """Load a model, check its fastest path afresh, compiled too where that can help, and time it."""
    with tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder, "store"))
        settings = model_settings(store, "trial", model, options, device=device)
        towers = settings.traits.towers
        dataset = _made_up_dataset(store, Path(folder), with_photos=set(towers) != {"text"})
        works = {}
        for name, tower in towers_by_input(dataset, settings, _inputs(towers)).items():
            targets = find_targets(store, dataset, settings, {name: tower}, ["train"], AskedViews())
            [works[name]] = plan(targets, store.reusable(settings.recipe.fingerprint))
        machine = Machine("torch", device, options.trust_remote_code, recheck=True)
        encoder = Encoder(settings, machine, samples(list(works.values()), dataset))
        encoder.runner.expect(math.inf)  # as a long job would
        rates = {DESCRIPTIONS[name]: _rows_per_second(encoder, work, dataset) for name, work in works.items()}
    on_card = encoder.device.type == "cuda"
    peak = torch.cuda.max_memory_allocated(encoder.device) if on_card else peak_memory()
    provenance = encoder.provenance
    return ModelTrial(settings.name, settings.recipe.precision, provenance["device"], provenance["check"], rates, peak)


def _inputs(towers: dict[str, Any]) -> list[str]:
    if "joint" in towers:
        return ["text", "both"]
    return [{"text": "text", "image": "photo"}[tower] for tower in towers]


def _made_up_dataset(store: Store, folder: Path, with_photos: bool) -> Dataset:
    texts = [f"{number}. {text}" for number, [text] in enumerate(islice(made_up("text"), TEXTS))]
    table = {"split": ["train"] * TEXTS, "text": texts}
    if not with_photos:
        return store.add_dataset("trial", table, text=["text"]).dataset
    files = [str(folder / f"{number}.jpg") for number in range(PHOTOS)]
    photo: Any
    for file, [photo] in zip(files, made_up("image"), strict=False):
        photo.save(file)
    table["photo"] = files + [""] * (TEXTS - PHOTOS)
    dataset = store.add_dataset("trial", table, text=["text"], image=["photo"]).dataset
    return dataset.with_inputs({"both": ["photo", "text"]})


def _rows_per_second(encoder: Encoder, work: Work, dataset: Dataset) -> float:
    """Time ever more rows, with decoding and tokenizing, until that takes long enough. The first round warms up."""
    count = 2
    while True:
        some = work.sample(count)
        windows = [some.window(dataset)]
        started = time.perf_counter()
        rows = sum(encoded.rows for encoded in encoder.embed(windows, work.views, len(some)))
        seconds = time.perf_counter() - started
        if count > 2 and (seconds > TIMING_SECONDS or count >= len(work)):
            return rows / seconds
        count *= 4
