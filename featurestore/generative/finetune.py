"""Fine-tune a model to answer with the label: train, choose on val, score test once."""

import json
import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from filelock import FileLock

from featurestore.errors import InputError
from featurestore.evaluation.folds import assign_folds, copies_note
from featurestore.evaluation.leaks import copies, enough_without
from featurestore.evaluation.runs import ranking
from featurestore.evaluation.runs.ranking import Evaluation
from featurestore.evaluation.runs.run import Location, Run
from featurestore.evaluation.runs.saving import find_run
from featurestore.generative.answering import WINDOW, answered
from featurestore.generative.schedule import Schedule
from featurestore.generative.task import NEW_TOKENS, Asking, File, PromptedModel, make_task
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.networks.adapters import TRAINING, adapter_identity
from featurestore.store import Store
from featurestore.store import open as open_store
from featurestore.util.arguments import public
from featurestore.util.cache import cache_folder
from featurestore.util.files import atomic_path
from featurestore.util.host import usable_cores

log = logging.getLogger(__name__)

SCORING_VERSION = 1  # raised when a run records more of the same adapter


class RowPlan(NamedTuple):
    """The rows that train the adapter, those that choose its checkpoint, and the split that is scored."""

    train: tuple[str, np.ndarray]  # a split, and a mask of its rows
    val: tuple[str, np.ndarray]
    test: str
    notes: list[str]


@public
def finetune(
    store: Location,
    model: File,
    *,
    out: File | None = None,
    generate: bool = False,
    rank: int = 16,
    alpha: float = 16.0,
    dropout: float = 0.05,
    lr: float = 2e-5,
    epochs: float = 3.0,
    max_steps: int | None = None,
    batch_size: int = 2,
    accumulation: int = 4,
    validations: int = 10,
    max_words: int = 768,
    seed: int = 0,
    dataset: str | None = None,
    prompt: File | None = None,
    wordings: Mapping[str, str] | None = None,
    images: Sequence[str] | None = None,
    name: str | None = None,
    weights: File | None = None,
    revision: str | None = None,
    precision: Literal["nf4", "bf16", "fp32"] | None = None,
    max_tokens: int | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    reuse: bool = False,
) -> Evaluation:
    """Train a LoRA adapter to answer with the label, choose its checkpoint on val, and score test.

    The defaults are the paper's. A run that was stopped resumes from its last validation.

    Args:
        store: A store, or its location.
        model: A preset, a stored name, a hub id or a folder.
        out: The folder for the adapter. By default, a new one in `./adapters`.
        generate: Read the label from a greedy reply. By default it is the likeliest of the labels' wordings.
        rank: LoRA's rank.
        alpha: LoRA's scaling.
        dropout: LoRA's dropout.
        lr: The peak learning rate.
        epochs: Passes over the train rows.
        max_steps: Train for this many updates, whatever `epochs` says.
        batch_size: Rows in a batch.
        accumulation: Batches in an update.
        validations: How often to validate, besides once before training.
        max_words: Truncate each text to this many words.
        seed: Seeds the adapter, the order of rows, and any held-out rows.
        dataset: The dataset's name, where the store holds several.
        prompt: A text file with a template over `{COLUMN}` and `{labels}`. By default, the paper's prompt.
        wordings: How to put each label to the model, as in `{"NEI": "not enough info"}`.
        images: The image columns to show, or `()` for none. By default a model that takes images is shown
            `claim_image`, or else the first image column.
        name: What to call the model.
        weights: A local copy of the model's weights.
        revision: A branch, tag or commit of a hub model.
        precision: That of the frozen base model. By default, `"nf4"`.
        max_tokens: The longest prompt. By default, the model's own limit, up to 8,192.
        device: Where to run, such as `"cpu"` or `"cuda"`. By default, the best that there is.
        trust_remote_code: Run code that comes with the checkpoint.
        reuse: Return a saved run of the same model, question and rows, if there is one.

    Returns:
        One run, whose `details["adapter"]` is the adapter's folder.

    Example:
        ```python
        [run] = featurestore.finetune(store, "smollm2", dataset="claims", precision="fp32", max_steps=1)
        print(run.details["adapter"], run.curves["val_loss"])
        ```
    """
    schedule = Schedule(
        rank=rank,
        alpha=alpha,
        dropout=dropout,
        lr=lr,
        epochs=epochs,
        max_steps=max_steps,
        batch_size=batch_size,
        accumulation=accumulation,
        validations=validations,
        max_words=max_words,
        seed=seed,
    )
    asked = Asking(
        dataset=dataset,
        prompt=prompt,
        wordings=wordings,
        images=images,
        name=name,
        weights=weights,
        revision=revision,
        precision=precision or "nf4",
        max_tokens=max_tokens,
        device=device,
        trust_remote_code=trust_remote_code,
    )
    store = open_store(store)
    prompted = make_task(store, model, asked, "claim_image", NEW_TOKENS if generate else 0)
    prompted = replace(prompted, max_words=schedule.max_words)
    settings = prompted.settings
    if settings.adapter or "GPTQ" in (settings.recipe.quantization or ""):
        raise InputError(f"{settings.name} is an adapter, or in GPTQ. Fine-tune the model that it was made from.")
    plan = _plan(prompted, seed)
    key = _adapter_key(prompted, plan, schedule)
    folder = Path(out or f"adapters/{settings.name}-{prompted.dataset.name}-{key[:6]}").expanduser().resolve()
    scored_key = prompted.key([plan.test], key, prompted.setup, generate, folder, SCORING_VERSION)
    run = find_run(store, scored_key) if reuse and folder.is_dir() else None
    if run is None:
        record = _ensure_adapter(prompted, plan, schedule, folder, key)
        run = _score(store, prompted, plan, schedule, folder, record, scored_key)
    return ranking.rank([run]).with_warnings()


def _plan(prompted: PromptedModel, seed: int) -> RowPlan:
    """Choose the rows. As for the other evaluators, a fifth of train stands in for val, and val for a missing test."""
    dataset = prompted.dataset
    present = [split for split in ("train", "val", "test") if split in dataset.splits]
    labelled = [split for split in present if any(dataset.rows(split).labels)]
    if labelled[:1] != ["train"] or len(labelled) < 2:
        raise InputError("Fine-tuning needs labelled train and test splits. Add the dataset as train=FILE test=FILE.")
    test = labelled[-1]
    positions, skipped = prompted.rows(test)
    prompted.count_skipped(test, skipped, [False] * len(positions))  # so that it fails before training
    has_label = dataset.rows("train").labels != ""
    note = f"Only train and {test} have labels, so {test} is scored, and a fifth of train is held out to choose on."
    if len(labelled) == 3:
        val = dataset.rows("val").labels != ""
        copied = copies(dataset, prompted.columns, ("train", has_label), ("val", val))
        note = copies_note(copied)
        if enough_without(copied):
            val[val] = ~copied
            return RowPlan(("train", has_label), ("val", val), test, [note] if copied.any() else [])
    held = has_label & (assign_folds(dataset, "train", seed) == 0)
    copied = copies(dataset, prompted.columns, ("train", has_label & ~held), ("train", held))
    if enough_without(copied):
        held[held] = ~copied
    return RowPlan(("train", has_label & ~held), ("train", held), test, [note])


def _adapter_key(prompted: PromptedModel, plan: RowPlan, schedule: Schedule) -> str:
    """A digest of all that decides the adapter."""
    val_split, chosen = plan.val
    facts: list[object] = [asdict(schedule)]
    skipped_copies = int(np.count_nonzero(prompted.dataset.rows(val_split).labels != "") - chosen.sum())
    if skipped_copies and val_split == "val":
        facts.append(skipped_copies)
    return prompted.key(["train", val_split], *facts)


def _ensure_adapter(
    prompted: PromptedModel, plan: RowPlan, schedule: Schedule, folder: Path, key: str
) -> dict[str, Any]:
    """Train the adapter unless `folder` holds it already, and give the record of its training."""
    checkpoints = cache_folder("finetune") / key
    with FileLock(checkpoints.with_suffix(".lock")):
        record = Checkpoint(str(folder)).json(TRAINING) if (folder / TRAINING).is_file() else {}
        if record.get("key") == key:
            log.info("%s holds this adapter already.", folder)
            return record
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(
                f"{folder} holds something else, or an adapter of other settings. Give --out a new folder."
            )
        folder.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(folder) as made:
            made.mkdir()  # so that a folder that can't be written fails before training
            record = _train(prompted, plan, schedule, checkpoints, made)
            record["key"] = key
            record["precision"] = prompted.settings.recipe.precision
            record["question"] = asdict(prompted.question)
            (made / TRAINING).write_text(json.dumps(record, indent=2))
        shutil.rmtree(checkpoints)
    return record


def _train(prompted: PromptedModel, plan: RowPlan, schedule: Schedule, checkpoints: Path, out: Path) -> dict[str, Any]:
    """Write the adapter to `out`. Gives its loss curves, its counts of rows, and notes for the user."""
    from featurestore.engine.rows.prepare import threads
    from featurestore.generative.chat import Chat
    from featurestore.generative.training import Rows, train

    rows: dict[str, Rows] = {}
    skipped_by_label = {}
    notes = []
    with threads(usable_cores()) as decoding:
        chat = Chat(prompted, decoding)
        for role, (split, chosen) in {"train": plan.train, "val": plan.val}.items():
            positions, skipped = prompted.rows(split, chosen)
            most = schedule.most_val_rows(len(rows["train"].tokens)) if rows else schedule.most_train_rows()
            if most and len(positions) > most:
                use = "choose the checkpoint" if rows else "are trained on"
                notes.append(
                    f"The run is short, so {most:,} of {len(positions):,} {role} rows, drawn at random, {use}."
                )
                drawn = np.random.default_rng(schedule.seed).choice(len(positions), most, replace=False)
                positions = positions[np.sort(drawn)]
            rows[role] = Rows(split, {})
            truncated: list[bool] = []
            for start in range(0, len(positions), WINDOW):  # an unreadable image must not stop training midway
                asked = chat(split, positions[start : start + WINDOW].tolist())
                rows[role].tokens.update({at: prompt.tokens for at, [prompt] in asked.prompts.items()})
                truncated += asked.truncated.values()
                skipped |= asked.unreadable
            skipped_by_label[role], row_notes = prompted.count_skipped(split, skipped, truncated)
            notes += row_notes
        history = train(chat, rows["train"], rows["val"], schedule, checkpoints, out)
    untuned, *tuned = history["curves"]["val_loss"]
    if tuned and min(tuned) >= untuned:
        notes.append(f"Training made the model worse: validation loss never fell below {untuned:.3f}. Lower --lr.")
    sizes = {f"n_{role}": len(each.tokens) for role, each in rows.items()}
    return history | sizes | {"left_out": skipped_by_label, "notes": notes}


def _score(
    store: Store, prompted: PromptedModel, plan: RowPlan, schedule: Schedule, folder: Path, record: Any, key: str
) -> Run:
    """Score val and test through the saved adapter, so that the scores are those of its files, and save the run."""
    recipe = replace(prompted.settings.recipe, adapter=adapter_identity(str(folder)))
    tuned = replace(prompted, settings=replace(prompted.settings, adapter=str(folder), recipe=recipe))
    with answered(store, tuned, *plan.val) as val, answered(store, tuned, plan.test) as test:
        return test.save(
            store,
            kind="finetune",
            key=key,
            trained_on=plan.train,
            val=val.as_val(),
            val_split=val.split,
            classifier="finetune, generated" if tuned.new_tokens else "finetune",
            protocol="splits" if val.split == "val" else "holdout",
            train_split="train",
            options=asdict(schedule),
            settings={"lr": schedule.lr, "rank": schedule.rank, "best_step": record["best_step"]},
            details={"adapter": str(folder), "validated_at": record["validated_at"]},
            notes=[*plan.notes, *record["notes"]],
            **{name: record[name] for name in ("n_train", "n_val", "left_out", "curves")},
        )
