"""Prompt templates: plain text around {text}, {image} and the names of columns.

Beside {text}, any other word in braces is plain text, so there a column is written {column:NAME}.
"""

import re
from collections.abc import Collection
from functools import lru_cache

from featurestore.errors import InputError, suggest, warn
from featurestore.models.recipe import CHAT
from featurestore.util.names import slug

# Keeps a row's cells apart in the one text that a family is given. Unicode reserves it for such use.
CELL_BREAK = "\ufdd0"

_NAME = r"\w[\w .-]*"
_WORD = re.compile(rf"\{{(?:column:)?(?P<name>{_NAME})\}}")
_BESIDE_TEXT = re.compile(rf"\{{(?:text|image|column:(?P<name>{_NAME}))\}}")
_OWN = ("{text}", "{image}")


def check_template(template: str, takes_images: bool) -> None:
    """Refuse a template that shows no text, that repeats a field, or whose {image} the model has no use for."""
    if template == CHAT:
        return
    columns = columns_of(template)
    texts = template.count("{text}")
    if not (texts or columns) or texts > 1 or template.count("{image}") > takes_images:
        images = ", and {image} at most once" if takes_images else ", and no {image} for this model"
        raise InputError(
            f"A prompt needs {{text}} once{images}, as in --prompt 'query: {{text}}'. Or name columns, or give 'chat'."
        )
    if repeated := [column for column in columns if columns.count(column) > 1]:
        raise InputError(f"The prompt names the column {repeated[0]!r} twice. Name each once.")


@lru_cache
def columns_of(template: str) -> tuple[str, ...]:
    """The columns that a template names, in order."""
    return tuple(slug(found["name"]) for found in _fields(template).finditer(template) if found[0] not in _OWN)


def with_columns_marked(template: str, columns: Collection[str]) -> str:
    """A template as it was typed, with each of these columns that it names beside {text} written as one."""

    def marked(found: re.Match[str]) -> str:
        if found[0] in _OWN or found[0].startswith("{column:"):
            return found[0]
        if slug(found["name"]) in columns:
            return f"{{column:{found['name']}}}"
        warn(
            f"{found[0]} stays as it is in the prompt, since no column has that name. {suggest(found['name'], columns)}"
        )
        return found[0]

    return _WORD.sub(marked, template) if "{text}" in template else template


def lead(template: str) -> str:
    """What a template writes before its first field."""
    return _fields(template).split(template)[0]


def fill(template: str, text: str, image: str = "") -> str:
    """Fill a template in one pass, so that braces in the user's text stay text.

    Where it names columns, `text` holds their cells and then that of {text}, with a `CELL_BREAK` between them.
    """
    count = len(columns_of(template))
    cells = text.split(CELL_BREAK, count)
    cells += [""] * (count + 1 - len(cells))
    own = {"{text}": cells[count], "{image}": image}
    named = iter(cells)
    return _fields(template).sub(lambda found: own[found[0]] if found[0] in own else next(named), template)


def _fields(template: str) -> re.Pattern[str]:
    return _BESIDE_TEXT if "{text}" in template else _WORD
