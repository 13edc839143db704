"""Train a LoRA adapter on a model's attention matrices, through PEFT and transformers' Trainer."""

import json
import logging
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from featurestore.devices import choose_device
from featurestore.errors import InputError, ModelError
from featurestore.generative.chat import Chat
from featurestore.generative.losses import Example, answer_loss
from featurestore.generative.schedule import WARMUP, Schedule
from featurestore.models import families
from featurestore.models.base import PackedModel
from featurestore.models.loading import quiet
from featurestore.models.nf4 import import_bitsandbytes
from featurestore.models.traits import VISION_SIDE
from featurestore.progress import progress_bar

log = logging.getLogger(__name__)

Row = tuple[str, int]  # a split, and a position in it


class AnswerTrainer(transformers.Trainer):
    """Its datasets are lists of rows, and a batch's prompts are made when it is needed."""

    chat: Chat

    def compute_loss(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> torch.Tensor:
        loss = answer_loss(self.chat.model, examples(self.chat, inputs["split"], inputs["positions"].tolist()))
        if not loss.isfinite():
            raise ModelError("The loss became NaN or infinite, so no adapter was saved. Lower --lr.")
        return loss

    @torch.no_grad()
    def prediction_step(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> tuple[Any, None, None]:
        return self.compute_loss(model, inputs), None, None


class Progress(transformers.TrainerCallback):
    def __init__(self, bar: Any) -> None:
        self.bar = bar

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.update(state.global_step - self.bar.n)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **_: Any) -> None:
        log.info("Step %d of %d: validation loss %.4f.", state.global_step, self.bar.total, metrics["eval_loss"])


def examples(chat: Chat, split: str, positions: Sequence[int]) -> list[Example]:
    """An answer includes its end token, so that the tuned model learns to stop."""
    prompts, labels = chat(split, positions).prompts, chat.task.dataset.rows(split).labels
    answers, end = dict(zip(chat.task.question.offered, chat.answers, strict=True)), chat.model.tokenizer.eos_token_id
    return [Example(prompts[at][0], np.r_[answers[labels[at]], end]) for at in positions]


def train(
    chat: Chat, rows: Sequence[Row], val: Sequence[Row], schedule: Schedule, checkpoints: Path, out: Path
) -> dict[str, Any]:
    """Write the adapter with the lowest validation loss to `out`, resuming from `checkpoints`. Gives the history."""
    device, steps, resume = choose_device(chat.task.device), schedule.steps(len(rows)), _last_whole(checkpoints)
    if device.index:
        raise InputError(f"Training runs on the first visible card. Set CUDA_VISIBLE_DEVICES={device.index} instead.")
    transformers.set_seed(schedule.seed)
    adapted, interval = with_new_adapter(chat, schedule, device), math.ceil(steps / schedule.validations)
    arguments = transformers.TrainingArguments(
        checkpoints,
        max_steps=steps,
        learning_rate=schedule.lr,
        lr_scheduler_type="cosine",
        warmup_steps=int(WARMUP * steps),  # rounded down, since the first step of a warm-up learns nothing
        per_device_train_batch_size=schedule.batch_size,
        per_device_eval_batch_size=schedule.batch_size,
        gradient_accumulation_steps=schedule.accumulation,
        eval_strategy="steps",
        eval_steps=interval,
        eval_on_start=not resume,
        logging_steps=interval,
        save_steps=interval,
        save_total_limit=2,
        load_best_model_at_end=True,
        seed=schedule.seed,
        use_cpu=device.type == "cpu",
        dataloader_pin_memory=False,
        remove_unused_columns=False,
        disable_tqdm=True,
        report_to="none",
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or the Trainer copies the model to every card
    if resume:
        log.info("Resuming from step %s.", resume.name.removeprefix("checkpoint-"))
    with quiet(), progress_bar(chat.task.setup, steps, "steps") as bar:
        trainer = AnswerTrainer(adapted, arguments, _batch, rows, val, callbacks=[Progress(bar)])
        trainer.chat, trainer.model_accepts_loss_kwargs = chat, False
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train(resume and str(resume))
        adapted.save_pretrained(out)
    history = trainer.state.log_history
    train_loss = {entry["step"]: entry["loss"] for entry in history if "loss" in entry}
    val_loss = {entry["step"]: entry["eval_loss"] for entry in history if "eval_loss" in entry}
    curves = {"train_loss": [train_loss.get(step) for step in val_loss], "val_loss": list(val_loss.values())}
    return {"curves": curves, "validated_at": list(val_loss), "best_step": trainer.state.best_global_step}


def with_new_adapter(chat: Chat, schedule: Schedule, device: torch.device) -> Any:
    import_bitsandbytes()
    import peft

    model, settings = chat.model, chat.task.settings
    with families.explained(model.checkpoint):
        generator = model.load_with_head(device)
    for module in generator.modules():
        # Or bitsandbytes rearranges its weights at the first validation, into a form that has no backward pass.
        module.support_avx512bf16_for_cpu = False
    if device.type == "cuda" and isinstance(model, PackedModel):
        model.text_model.gradient_checkpointing_enable({"use_reentrant": False})
    targets = [
        re.escape(name)
        for name, module in generator.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and re.search("attn|attention", name.rpartition(".")[0])
        and set(VISION_SIDE).isdisjoint(name.split("."))
    ]
    if not targets:
        raise ModelError(f"{settings.name} has no attention matrices to adapt. Choose another model.")
    config = peft.LoraConfig(
        r=schedule.rank,
        lora_alpha=schedule.alpha,
        lora_dropout=schedule.dropout,
        target_modules="|".join(targets),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in generator.modules()),
    )
    adapted = peft.get_peft_model(generator, config, revision=settings.checkpoint().revision)
    config.base_model_name_or_path = settings.source
    return adapted


def _batch(rows: Sequence[Row]) -> dict[str, Any]:
    return {"positions": torch.tensor([at for _, at in rows]), "split": rows[0][0]}


def _last_whole(checkpoints: Path) -> Path | None:
    """The Trainer writes a checkpoint's state last, so one whose state can be read is whole."""
    steps = {}
    for state in checkpoints.glob("checkpoint-*/trainer_state.json"):
        with suppress(ValueError):
            steps[json.loads(state.read_bytes())["global_step"]] = state.parent
    return steps[max(steps)] if steps else None
