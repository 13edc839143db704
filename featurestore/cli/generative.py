"""`fstore zero-shot` and `fstore finetune`."""

from collections.abc import Callable
from typing import Any

import click

import featurestore
from featurestore.cli.common import dataset_option, emit, json_option, store_option
from featurestore.cli.models import model_options
from featurestore.cli.results import evaluation_text
from featurestore.cli.root import fstore
from featurestore.util.plain_text import printable


def asking_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options that both commands take."""
    options: list[Callable[..., Any]] = [
        click.option("--as", "name", metavar="NAME", help="Call the model by this name."),
        click.option("--prompt", metavar="FILE", help="A template over {COLUMN} and {labels}.  [default: the paper's]"),
        click.option("--wording", multiple=True, metavar="LABEL=WORDS", help="How to put a label to it. Repeats."),
        click.option("--image", multiple=True, metavar="COLUMN", help="Show this image. Repeats."),
        click.option("--text-only", is_flag=True, help="Show no image."),
        click.option("--generate", is_flag=True, help="Read the label from a greedy reply, not from likelihoods."),
        model_options,
        store_option,
        dataset_option,
        json_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


@fstore.command("zero-shot")
@click.option("--model", "models", multiple=True, required=True, help="A preset, hub id, folder or adapter. Repeats.")
@click.option("--split", default="test", show_default=True)
@click.option("--two-step", is_flag=True, help="Ask whether the evidence suffices, then whether it supports.")
@click.option("--max-new-tokens", type=int, default=20, show_default=True, help="The longest reply, with --generate.")
@asking_options
def zero_shot(models: tuple[str, ...], **options: Any) -> None:
    """Ask a generative model for each row's label."""
    _call(featurestore.zero_shot, models, **options)


@fstore.command()
@click.option("--model", required=True, help="A preset, hub id or folder.")
@click.option("--out", metavar="DIR", help="Where the adapter goes.  [default: a new folder in ./adapters]")
@click.option("--rank", type=int, help="[default: 16]")
@click.option("--alpha", type=float, help="[default: 16]")
@click.option("--dropout", type=float, help="[default: 0.05]")
@click.option("--lr", type=float, help="[default: 2e-5]")
@click.option("--epochs", type=float, help="[default: 3]")
@click.option("--max-steps", type=int, help="Train for this many updates, whatever --epochs says.")
@click.option("--batch-size", type=int, help="[default: 2]")
@click.option("--accumulation", type=int, help="Batches to an update.  [default: 4]")
@click.option("--validations", type=int, help="[default: 10]")
@click.option("--max-words", type=int, help="Truncate each text to this many words.  [default: 768]")
@click.option("--seed", type=int, help="[default: 0]")
@asking_options
def finetune(model: str, **options: Any) -> None:
    """Train a QLoRA adapter on train, choose it on val, and score test.

    The base model is in NF4 unless --precision says bf16 or fp32.
    """
    _call(featurestore.finetune, (model,), **options)


def _call(
    function: Callable[..., Any],
    models: tuple[str, ...],
    store: str,
    as_json: bool,
    wording: tuple[str, ...],
    image: tuple[str, ...],
    text_only: bool,
    **options: Any,
) -> None:
    """Call `zero_shot` or `finetune` with the options that were given, and print its runs."""
    if image and text_only:
        raise featurestore.FstoreError("--text-only shows no image. Leave it out, or --image.")
    if bare := [text for text in wording if "=" not in text]:
        raise featurestore.FstoreError(f"--wording {bare[0]} names no label. Write it as 'NEI=not enough info'.")
    wordings = {label.strip(): words for label, _, words in (text.partition("=") for text in wording)}
    given = {name: value for name, value in options.items() if value is not None}
    if image or text_only:
        given["images"] = image
    runs = function(store, *models, wordings=wordings, **given)
    emit(as_json, runs, lambda: "\n\n".join([evaluation_text(runs), *filter(None, map(_footnote, runs))]))


def _footnote(run: "featurestore.Run") -> str:
    """What the table of runs doesn't show: how many replies name a label, and where an adapter is."""
    lines = []
    if run.predictions.probabilities is None:
        line = f"{run.setup}: {run.n_answered:,} of {run.n_test:,} replies name a label."
        if run.n_answered:
            answered = run.answered_scores.get(run.score, run.test_score)
            line += f" Their {run.scorer.title} is {answered:.3f}, and that of all rows {run.test_score:.3f}."
        lines.append(line)
    if adapter := run.details.get("adapter"):
        first, *later = run.curves["val_loss"]
        best = min(loss for loss in later if loss is not None)
        lines.append(f"Validation loss went from {first:.3f} to {best:.3f}. Use the adapter with --model {adapter}")
    return "\n".join(map(printable, lines))
