"""Prompts from a template that names columns. A row's first texts are those columns' cells, in the template's order."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from featurestore.errors import InputError
from featurestore.models.prompts.prompt import Picture, Prompt, Shown
from featurestore.models.prompts.template import CELL_BREAK, columns_of

MakePrompts = Callable[[Sequence[Shown]], list[Prompt]]


def row_prompts(make: MakePrompts, template: str, rows: Sequence[Shown]) -> list[Prompt]:
    """Each row's prompt under any template. `make` is a family's `prompts`."""
    if not columns_of(template):
        return make(rows)
    rows = [as_fields(template, row) for row in rows]
    prompts = make([joined_fields(row) for row in rows])
    for index, (row, prompt) in enumerate(zip(rows, prompts, strict=True)):
        if prompt.truncated and len(_texts(row)) > 1:
            [fitting] = make([joined_fields(shortened(make, row))])
            prompts[index] = replace(fitting, truncated=True)
    return prompts


def as_fields(template: str, row: Shown) -> Shown:
    """A row's pictures, and then one text for each named column and for {text}."""
    texts = [text.replace(CELL_BREAK, "\N{REPLACEMENT CHARACTER}") for text in _texts(row)]
    pictures = _pictures(row)
    count = len(columns_of(template))
    if not texts:  # for an image tower, which has no template
        return row
    if "{text}" not in template and len(texts) == count:
        return [*pictures, *texts]
    if "{text}" in template and count <= len(texts) and count < len(row):
        return [*pictures, *texts[:count], "\n".join(texts[count:])]
    raise wrong_cells_error(template)


def joined_fields(row: Shown) -> Shown:
    """A row of `as_fields` as a family takes it, with one text."""
    texts = _texts(row)
    return [*_pictures(row), CELL_BREAK.join(texts)] if texts else row


def shortened(make: MakePrompts, row: Shown) -> Shown:
    """A row of `as_fields` whose longest texts are cut to the greatest length at which its prompt fits."""

    def within(length: int) -> Shown:
        return [cell[:length] if isinstance(cell, str) else cell for cell in row]

    fits = 0
    too_long = max(map(len, _texts(row))) + 1
    while too_long - fits > 1:
        length = (fits + too_long) // 2
        if make([joined_fields(within(length))])[0].truncated:
            too_long = length
        else:
            fits = length
    if not fits:
        raise InputError("The prompt and its images leave no room for a row's texts. Raise --max-tokens.")
    return within(fits)


def wrong_cells_error(template: str) -> InputError:
    fields = [*columns_of(template), "text"] if "{text}" in template else columns_of(template)
    return InputError(f"This model's prompt shows {', '.join(fields)}. Give each row a text for each, in that order.")


def _texts(row: Shown) -> list[str]:
    return [cell for cell in row if isinstance(cell, str)]


def _pictures(row: Shown) -> list[Picture]:
    return [cell for cell in row if isinstance(cell, Picture)]
