"""Fine-tune a model to answer with the label: train, choose on val, score test once."""

import json
import logging
import shutil
import tempfile
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from filelock import FileLock

from featurestore.errors import InputError
from featurestore.evaluation.folds import assign_folds, copies_note
from featurestore.evaluation.leaks import copies, enough_without
from featurestore.evaluation.runs.ranking import Evaluation, rank
from featurestore.evaluation.runs.run import Location, Run
from featurestore.evaluation.runs.saving import find_run
from featurestore.generative.answering import WINDOW, answered
from featurestore.generative.schedule import Schedule, Tuning
from featurestore.generative.task import NEW_TOKENS, File, PromptedModel, make_task
from featurestore.models.adapters import TRAINING, adapter_identity
from featurestore.models.checkpoint import Checkpoint
from featurestore.scores.metrics import score
from featurestore.store import Store
from featurestore.store import open as open_store
from featurestore.util.cache import cache_folder
from featurestore.util.host import usable_cores

log = logging.getLogger(__name__)

SCORING = 1  # raised when a run records more of the same adapter
TRAINABLE = ("nf4", "bf16", "fp32")
Parts = dict[str, tuple[str, np.ndarray]]  # for "train" and "val": the split, and which of its rows


def finetune(
    store: Location,
    model: File,
    *,
    out: File | None = None,
    generate: bool = False,
    reuse: bool = False,
    **options: Unpack[Tuning],
) -> Evaluation:
    """One run, whose `details["adapter"]` is the adapter's folder.

    The base is in NF4 unless `precision` says otherwise. By default a model that sees is shown the claim's image.
    """
    asked: Any = {**options, "precision": options.get("precision") or "nf4"}
    schedule = Schedule(**{each.name: asked.pop(each.name) for each in fields(Schedule) if each.name in asked})
    if asked["precision"] not in TRAINABLE:
        raise InputError(f"A model can't be fine-tuned in {asked['precision']}. Give --precision nf4, bf16 or fp32.")
    store = open_store(store)
    task = make_task(store, model, asked, "claim_image", NEW_TOKENS * generate)
    task = replace(task, max_words=schedule.max_words)
    if task.settings.adapter or "GPTQ" in (task.settings.recipe.quantization or ""):
        raise InputError(f"{task.settings.name} is an adapter, or in GPTQ. Fine-tune the model that it was made from.")
    parts, test, notes = _plan(task, schedule.seed)
    splits = [split for split, _ in parts.values()]
    key = task.key(splits, asdict(schedule), *_copies_left_out(task, parts))
    folder = Path(out or f"adapters/{task.settings.name}-{task.dataset.name}-{key[:6]}").expanduser().resolve()
    scored_key = task.key([test], key, task.setup, generate, folder, SCORING)
    if not (reuse and folder.is_dir() and (run := find_run(store, scored_key))):
        record = _adapter(task, parts, schedule, folder, key)
        facts = {"key": scored_key, "notes": [*notes, *record["notes"]], "options": asdict(schedule)}
        run = _scored(store, task, parts, test, folder, record, facts)
    return rank([run]).with_warnings()


def _plan(task: PromptedModel, seed: int) -> tuple[Parts, str, list[str]]:
    """As for the other evaluators, a fifth of train stands in for val, and val for a missing test."""
    table = task.dataset
    labelled = [split for split in ("train", "val", "test") if split in table.splits and any(table.rows(split).labels)]
    if labelled[:1] != ["train"] or len(labelled) < 2:
        raise InputError("Fine-tuning needs labelled train and test splits. Add the dataset as train=FILE test=FILE.")
    test = labelled[-1]
    positions, lacking = task.rows(test)
    task.losses(test, lacking, [False] * len(positions))  # so that it fails before training
    has_label = table.rows("train").labels != ""
    note = f"Only train and {test} have labels, so {test} is scored, and a fifth of train is held out to choose on."
    if len(labelled) == 3:
        val = table.rows("val").labels != ""
        copied = copies(table, task.columns, ("train", has_label), ("val", val))
        note = copies_note(copied)
        if enough_without(copied):
            val[val] = ~copied
            return {"train": ("train", has_label), "val": ("val", val)}, test, [note] if copied.any() else []
    held = has_label & (assign_folds(table, "train", seed) == 0)
    copied = copies(table, task.columns, ("train", has_label & ~held), ("train", held))
    if enough_without(copied):
        held[held] = ~copied
    return {"train": ("train", has_label & ~held), "val": ("train", held)}, test, [note]


def _copies_left_out(task: PromptedModel, parts: Parts) -> list[int]:
    """For the adapter's key: how many labelled rows of the val split don't choose, if any."""
    split, chosen = parts["val"]
    count = int(np.count_nonzero(task.dataset.rows(split).labels != "") - chosen.sum())
    return [count] if count and split == "val" else []


def _adapter(task: PromptedModel, parts: Parts, schedule: Schedule, folder: Path, key: str) -> dict[str, Any]:
    """The record of training. The folder appears once it is whole, and one of the same key is used as it is."""
    checkpoints = cache_folder("finetune") / key
    with FileLock(checkpoints.with_suffix(".lock")):
        if (folder / TRAINING).is_file() and (record := Checkpoint(str(folder)).json(TRAINING)).get("key") == key:
            log.info("%s holds this adapter already.", folder)
            return record
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise InputError(
                f"{folder} holds something else, or an adapter of other settings. Give --out a new folder."
            )
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
            made = Path(scratch) / "adapter"
            record = _trained(task, parts, schedule, checkpoints, made)
            record |= {"key": key, "precision": task.settings.recipe.precision, "question": asdict(task.question)}
            (made / TRAINING).write_text(json.dumps(record, indent=2))
            made.replace(folder)
        shutil.rmtree(checkpoints)
    return record


def _trained(task: PromptedModel, parts: Parts, schedule: Schedule, checkpoints: Path, out: Path) -> dict[str, Any]:
    from featurestore.engine.prepare import threads
    from featurestore.generative.chat import Chat
    from featurestore.generative.training import Rows, train

    rows = {}
    left_out = {}
    notes = list[str]()
    with threads(usable_cores()) as decoding:
        chat = Chat(task, decoding)
        for part, (split, chosen) in parts.items():
            positions, lacking = task.rows(split, chosen)
            rows[part] = Rows(split, {})
            cut = list[bool]()
            for start in range(0, len(positions), WINDOW):  # an unreadable image must not stop training midway
                asked = chat(split, positions[start : start + WINDOW].tolist())
                rows[part].tokens.update({at: prompt.tokens for at, [prompt] in asked.prompts.items()})
                cropped = zip(asked.prompts.values(), task.cropped(split, list(asked.prompts)), strict=True)
                cut += [shortened or prompt.truncated for [prompt], shortened in cropped]
                lacking |= asked.unreadable
            left_out[part], said = task.losses(split, lacking, cut)
            notes += said
        history = train(chat, rows["train"], rows["val"], schedule, checkpoints, out)
    untuned, *tuned = history["curves"]["val_loss"]
    if tuned and min(tuned) >= untuned:
        notes.append(f"Training made the model worse: validation loss never fell below {untuned:.3f}. Lower --lr.")
    sizes = {f"n_{part}": len(each.tokens) for part, each in rows.items()}
    return history | sizes | {"left_out": left_out, "notes": notes}


def _scored(store: Store, task: PromptedModel, parts: Parts, test: str, folder: Path, record: Any, facts: Any) -> Run:
    """Through the saved adapter, so that the score is that of the files."""
    recipe = replace(task.settings.recipe, adapter=adapter_identity(str(folder)))
    task = replace(task, settings=replace(task.settings, adapter=str(folder), recipe=recipe))
    with answered(store, task, *parts["val"]) as val, answered(store, task, test) as rows:
        answers = val.as_val()
        return rows.save(
            store,
            trained_on=parts["train"],
            val=answers,
            val_split=val.split,
            classifier="finetune, generated" if task.new_tokens else "finetune",
            protocol="splits" if val.split == "val" else "holdout",
            train_split="train",
            val_macro_f1=score(answers.labels, answers.predicted).macro_f1,
            settings={name: facts["options"][name] for name in ("lr", "rank")} | {"best_step": record["best_step"]},
            details={"adapter": str(folder), "validated_at": record["validated_at"]},
            **{name: record[name] for name in ("n_train", "n_val", "left_out", "curves")},
            **facts,
        )
