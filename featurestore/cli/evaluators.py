"""knn, svm, logistic, ridge and probe."""

from collections.abc import Callable
from typing import Any

import click

import featurestore
from featurestore.cli.common import dataset_option, device_option, json_option, store_option
from featurestore.cli.questions import question_options
from featurestore.cli.results import print_evaluation, score_option, target_option, task_option
from featurestore.cli.root import fstore

Command = Callable[..., None]

SETUPS = (
    "A setup is one feature or several joined by +, such as smollm2:claim+siglip-base:claim_image. A~B compares "
    "two features of one space, and table:COL is a column of the table. With no setups, "
    "each stored feature is evaluated. It is fitted on train, chosen on val, scored once on test, and saved as a run."
)


def evaluator(standardize: bool | None = False) -> Callable[[Command], click.Command]:
    """A command with the arguments and options that all evaluators share."""
    shared = [
        click.option("--model", "models", multiple=True, metavar="NAME", help="Only this model's features. Repeats."),
        click.option("--input", "inputs", multiple=True, metavar="NAME", help="Only this input's features. Repeats."),
        click.option(
            "--standardize/--no-standardize",
            default=standardize,
            show_default="on, but off for a scikit-learn estimator" if standardize is None else True,
            help="Scale each number by train's mean and deviation.",
        ),
        click.option("--control", is_flag=True, help="Also run on shuffled labels, to check that the score is earned."),
        click.option("--seed", default=0, show_default=True, help="For held-out rows, weights and shuffles."),
        score_option,
        target_option,
        task_option,
        question_options,
        dataset_option,
        store_option,
        json_option,
    ]

    def decorate(function: Command) -> click.Command:
        command = fstore.command(epilog=SETUPS)(click.argument("setups", nargs=-1)(function))
        for option in shared:
            option(command)
        return command

    return decorate


def _run(name: str, store: str, setups: tuple[str, ...], as_json: bool, **options: Any) -> None:
    given = {option: value for option, value in options.items() if value != ()}
    print_evaluation(as_json, getattr(featurestore, name)(store, *setups, **given))


def _repeated(name: str, kind: type, text: str, default: str) -> Callable[[Command], Command]:
    flags = [f"--{name}", f"-{name}"] if len(name) == 1 else [f"--{name}"]
    return click.option(
        *flags, type=kind, multiple=True, help=f"{text} Repeat it to let val choose.  [default: {default}]"
    )


max_iter_option = click.option("--max-iter", default=1000, show_default=True, help="The solver's limit.")
class_weight_option = click.option(
    "--class-weight", type=click.Choice(["balanced"]), help="Let a rare class weigh as much as a common one."
)


@evaluator()
@_repeated("k", int, "How many neighbours vote.", "7; with --shots, 1 to 7")
@click.option("--metric", type=click.Choice(["euclidean", "cosine"]), default="euclidean", show_default=True)
@click.option(
    "--weights",
    type=click.Choice(["uniform", "distance"]),
    default="uniform",
    show_default=True,
    help="Equal votes, or votes weighted by 1/distance.",
)
@click.option("--approximate", is_flag=True, help="Search 100,000 train rows or more through a cached index.")
@device_option
def knn(**options: Any) -> None:
    """Score setups by the vote of their nearest train rows."""
    _run("knn", **options)


@evaluator()
@_repeated("c", float, "The cost of an error; lower is smoother.", "1")
@max_iter_option
@class_weight_option
def svm(**options: Any) -> None:
    """Score setups with a linear SVM."""
    _run("svm", **options)


@evaluator(standardize=True)
@_repeated("c", float, "The cost of an error; lower is smoother.", "0.0001 to 10")
@max_iter_option
@class_weight_option
def logistic(**options: Any) -> None:
    """Score setups with logistic regression."""
    _run("logistic", **options)


@evaluator(standardize=True)
@_repeated("alpha", float, "The penalty on the weights; higher is smoother.", "0.01 to 1,000,000")
def ridge(**options: Any) -> None:
    """Score setups with ridge regression, in closed form."""
    _run("ridge", **options)


@evaluator(standardize=None)
@click.option(
    "--grid",
    is_flag=False,
    flag_value="",
    metavar="[FILE]",
    help="Search the paper's 180 settings, or those in a TOML or JSON file.",
)
@click.option("--halving", is_flag=True, help="Search the grid, pruning poor settings early.")
@_repeated("lr", float, "The peak learning rate.", "0.001")
@_repeated("batch-size", int, "Rows a step.", "32")
@_repeated("hidden", int, "Units for each feature.", "256")
@_repeated("dropout", float, "The share of units dropped.", "0.1")
@click.option("--epochs", type=int, help="The most epochs to train.  [default: 20, or enough for 1,000 steps]")
@click.option(
    "--patience", type=int, help="Stop after this many epochs with no lower val loss.  [default: 5, or 100 steps]"
)
@click.option("--seeds", default=1, show_default=True, help="Train the winner this many times, and give the spread.")
@click.option(
    "--classifier", metavar="FILE.py:NAME", help="Your own estimator or torch module, or 'attention' for token views."
)
@device_option
def probe(grid: str | None, setups: tuple[str, ...], **options: Any) -> None:
    """Score setups with a small neural network, or a classifier of your own."""
    if grid and ":" in grid and not grid.lower().endswith((".toml", ".json")):
        setups = (grid, *setups)  # in `probe --grid SETUP`, click takes the setup for the file
        grid = ""
    _run("probe", grid=grid or grid == "", setups=setups, **options)
