"""The options that ask an evaluator a further question."""

from collections.abc import Callable
from typing import Any

import click

_OPTIONS = [
    click.option(
        "--shots", type=int, multiple=True, metavar="N", help="Learn from only N rows of each class. Repeats."
    ),
    click.option("--draws", type=int, metavar="N", help="How many times --shots draws its rows.  [default: 10]"),
    click.option("--cv", type=int, metavar="K", help="Cross-validate train and val in K folds, by group."),
    click.option("--by", multiple=True, metavar="COL", help="Also score the test rows by this column. Repeats."),
    click.option("--where", multiple=True, metavar="COL=VALUE", help="Use only the rows with this cell. Repeats."),
]


def question_options(command: Callable[..., Any]) -> Any:
    for option in _OPTIONS if isinstance(command, click.Command) else reversed(_OPTIONS):
        option(command)
    return command
