"""`fstore demo`."""

import shlex
from typing import TYPE_CHECKING

import click

import featurestore
from featurestore.cli.common import device_option, emit, json_option, table
from featurestore.cli.root import fstore

if TYPE_CHECKING:
    from featurestore.workflows.demo import Demo

STORY = """\
Each claim names a colour, and is supported if the shape in its picture has that colour. Every claim and every
picture is supported as often as it is refuted, so neither alone can beat 0.5. Intrinsic fusion shows both to one
vision-language model; extrinsic fusion joins the vectors of a text model and an image model.
The test pictures and claims are new to the probe. They are few, so an interval can be wide."""


@fstore.command()
@click.argument("folder", default="fstore-demo")
@click.option("--store", metavar="PATH", help="An empty store to use.  [default: FOLDER/store]")
@device_option
@json_option
def demo(folder: str, store: str | None, device: str | None, as_json: bool) -> None:
    """See the whole job on generated pictures and claims.

    The data and its store go to FOLDER (./fstore-demo), apart from your own.
    """
    result = featurestore.demo(folder, store=store, device=device)
    emit(as_json, result, lambda: f"\n{_scores(result)}\n\n{STORY}\n\n{_next_steps(result)}")


def _scores(result: "Demo") -> str:
    from featurestore.evaluation.runs.summary import describe_interval, describe_rows

    rows = [
        (seen, run.setup, f"{run.macro_f1:.3f}", describe_interval(run.interval), describe_rows(run))
        for seen, run in result.runs.items()
    ]
    rows.append(("nothing", "guessing", f"{result.evaluation[0].guessing['macro_f1']:.3f}", "", ""))
    return table(["the probe sees", "setup", "test macro-F1", "95% interval", "scored on"], rows)


def _next_steps(result: "Demo") -> str:
    store = f"--store {shlex.quote(result.store)}"
    return f"""\
The vectors are stored, so these load no model:
  fstore ls {store}
  fstore logistic --control {store}
  fstore predict {result.evaluation[0].id} {store}
  fstore report --out demo.html {store}

Then try a table of your own:
  fstore dataset add mine TABLE.csv
  fstore compare minilm siglip-base"""
