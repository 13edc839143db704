"""Train a LoRA adapter on a model's attention matrices, through PEFT and transformers' Trainer."""

import json
import logging
import math
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from featurestore.errors import InputError, ModelError
from featurestore.generative.chat import Chat
from featurestore.generative.losses import Example, answer_losses
from featurestore.generative.schedule import WARMUP, Schedule
from featurestore.models import families
from featurestore.models.base import PackedModel
from featurestore.models.networks.loading import quiet
from featurestore.models.quantization.nf4 import import_bitsandbytes
from featurestore.models.traits import VISION_SIDE
from featurestore.util.batching import padded_batches
from featurestore.util.progress import progress_bar
from featurestore.util.runtimes.devices import choose_device, without_cudnn_attention

log = logging.getLogger(__name__)

VALIDATION_TOKENS = 2048  # in a batch: about what a training batch of two long rows holds, with no gradients to keep


class Rows(NamedTuple):
    """The rows of a split that training uses."""

    split: str
    tokens: dict[int, int]  # the length of each one's prompt, by position


class AnswerTrainer(transformers.Trainer):
    """A Trainer whose items are rows' positions, and whose loss is on the answers alone.

    It trains on a list of rows, and validates on a list of batches. Prompts are made when they are needed.
    """

    chat: Chat

    def compute_loss(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> torch.Tensor:
        return self._losses(inputs).mean()

    @torch.no_grad()
    def prediction_step(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> tuple[Any, None, None]:
        return self._losses(inputs), None, None  # the Trainer joins them, so each row counts alike

    def _losses(self, inputs: dict[str, Any]) -> torch.Tensor:
        losses = answer_losses(self.chat.model, examples(self.chat, inputs["split"], inputs["positions"].tolist()))
        if not losses.isfinite().all():
            raise ModelError("The loss became NaN or infinite, so no adapter was saved. Lower --lr.")
        return losses


class Progress(transformers.TrainerCallback):
    """Shows the steps on our progress bar, and logs each validation."""

    def __init__(self, bar: Any) -> None:
        self.bar = bar

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.update(state.global_step - self.bar.n)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **_: Any) -> None:
        log.info("Step %d of %d: validation loss %.4f.", state.global_step, self.bar.total, metrics["eval_loss"])


def examples(chat: Chat, split: str, positions: Sequence[int]) -> list[Example]:
    """Rows as prompts with their answers. An answer includes the end token, so that the model learns to stop."""
    prompts = chat(split, positions).prompts
    labels = chat.prompted.dataset.rows(split).labels
    answers = dict(zip(chat.prompted.question.offered, chat.answers, strict=True))
    end = chat.model.tokenizer.eos_token_id
    return [Example(prompts[at][0], np.r_[answers[labels[at]], end]) for at in positions]


def train(chat: Chat, rows: Rows, val: Rows, schedule: Schedule, checkpoints: Path, out: Path) -> dict[str, Any]:
    """Write the adapter with the lowest validation loss to `out`, resuming from `checkpoints`. Gives the history."""
    device = choose_device(chat.prompted.device)
    if device.index:
        raise InputError(f"Training runs on the first visible card. Set CUDA_VISIBLE_DEVICES={device.index} instead.")
    steps = schedule.steps(len(rows.tokens))
    resume = _last_complete(checkpoints)
    if resume:
        log.info("Resuming from step %s.", resume.name.removeprefix("checkpoint-"))
    train_items = [(rows.split, [at]) for at in sorted(rows.tokens)]
    val_items = [(val.split, batch) for batch in padded_batches(val.tokens, val.tokens.__getitem__, VALIDATION_TOKENS)]
    with _seeded(schedule.seed, device), quiet(), without_cudnn_attention():
        adapted = with_new_adapter(chat, schedule, device)
        arguments = _arguments(schedule, steps, device, checkpoints, resuming=resume is not None)
        with progress_bar(chat.prompted.setup, steps, "steps") as bar:
            trainer = AnswerTrainer(adapted, arguments, _collate, train_items, val_items, callbacks=[Progress(bar)])
            trainer.chat = chat
            trainer.model_accepts_loss_kwargs = False
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train(str(resume) if resume else None)
        adapted.save_pretrained(out)
    return _history(trainer.state)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators, which the Trainer draws from, and give the host program its own states back."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.enter_context(torch.random.fork_rng([0] if device.type == "cuda" else []))
        transformers.set_seed(seed)
        yield


def _arguments(schedule: Schedule, steps: int, device: torch.device, checkpoints: Path, resuming: bool) -> Any:
    interval = math.ceil(steps / schedule.validations)
    arguments = transformers.TrainingArguments(
        checkpoints,
        max_steps=steps,
        learning_rate=schedule.lr,
        lr_scheduler_type="cosine",
        warmup_steps=int(WARMUP * steps),  # rounded down, since the first step of a warm-up learns nothing
        per_device_train_batch_size=schedule.batch_size,
        per_device_eval_batch_size=1,
        gradient_accumulation_steps=schedule.accumulation,
        eval_strategy="steps",
        eval_steps=interval,
        eval_on_start=not resuming,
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
    return arguments


def _history(state: Any) -> dict[str, Any]:
    """The losses at each validation, its step, and the best of those steps."""
    history = state.log_history
    train_loss = {entry["step"]: entry["loss"] for entry in history if "loss" in entry}
    val_loss = {entry["step"]: entry["eval_loss"] for entry in history if "eval_loss" in entry}
    curves = {"train_loss": [train_loss.get(step) for step in val_loss], "val_loss": list(val_loss.values())}
    return {"curves": curves, "validated_at": list(val_loss), "best_step": state.best_global_step}


def with_new_adapter(chat: Chat, schedule: Schedule, device: torch.device) -> Any:
    """Load the model, and add an untrained LoRA adapter to its language model's attention matrices."""
    import_bitsandbytes()
    import peft

    model = chat.model
    settings = chat.prompted.settings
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


def _collate(items: Sequence[tuple[str, list[int]]]) -> dict[str, Any]:
    return {"positions": torch.tensor([at for _, positions in items for at in positions]), "split": items[0][0]}


def _last_complete(checkpoints: Path) -> Path | None:
    """The newest complete checkpoint. The Trainer writes the state last, so a readable state marks one."""
    steps = {}
    for state in checkpoints.glob("checkpoint-*/trainer_state.json"):
        with suppress(ValueError):
            steps[json.loads(state.read_bytes())["global_step"]] = state.parent
    return steps[max(steps)] if steps else None
