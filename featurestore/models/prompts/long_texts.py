"""A long text in overlapping windows, each a prompt with the whole template and any images."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from featurestore.models.prompts.columns import as_fields, joined_fields, shortened
from featurestore.models.prompts.prompt import Prompt, Shown
from featurestore.models.prompts.prompter import common_prefix
from featurestore.models.prompts.rendering import join_texts
from featurestore.models.prompts.template import columns_of

if TYPE_CHECKING:
    from featurestore.models.base import Model


def in_windows(model: "Model", row: Shown, prompt: Prompt) -> list[Prompt]:
    """What stands for a row: its prompt or, if that was truncated, the windows that the recipe asks for.

    They slide over the row's longest text. If the rest of the prompt leaves that no room, the row stays truncated.
    """
    recipe = model.recipe
    if not (prompt.truncated and recipe.max_windows and recipe.window_overlap):
        return [prompt]
    whole, before, after = _around_longest_text(model.with_limit(recipe.max_tokens * recipe.max_windows), row)
    room = recipe.max_tokens - before - after
    if room < 1:
        return [prompt]
    end = len(whole.ids) - after
    overlap = int(room * recipe.window_overlap)
    all_starts = range(before, end - overlap, room - overlap)
    starts = all_starts[: recipe.max_windows]
    windows = []
    for start in starts:
        kept = np.r_[:before, start : min(start + room, end), end : len(whole.ids)]
        # Each token counts in the first window that holds it, and the template's ending in the last.
        first = 0 if start == starts[0] else before + overlap
        stop = len(kept) if start == starts[-1] else len(kept) - after
        truncated = whole.truncated or len(starts) < len(all_starts)
        windows.append(replace(model.excerpt(whole, kept), counted=(first, stop), truncated=truncated))
    return windows


def _around_longest_text(model: "Model", row: Shown) -> tuple[Prompt, int, int]:
    """A row's prompt, and how many of its tokens come before and after its longest text."""
    template = model.recipe.template
    has_columns = bool(columns_of(template))
    cells = as_fields(template, row) if has_columns else join_texts(row)
    longest = max(range(len(cells)), key=lambda at: len(cell) if isinstance(cell := cells[at], str) else -1)

    def prompt_of(shown: Shown) -> Prompt:
        return model.prompts([joined_fields(shown) if has_columns else shown])[0]

    whole = prompt_of(cells)
    if whole.truncated and has_columns:
        cells = shortened(model.prompts, cells)
        whole = replace(prompt_of(cells), truncated=True)
    # What two different texts have in common is the rest of the prompt.
    one, other = (prompt_of([*cells[:longest], stand_in, *cells[longest + 1 :]]).ids for stand_in in ("a", "the"))
    before = min(common_prefix(one, other), common_prefix(one, whole.ids))
    return whole, before, common_prefix(one[::-1], other[::-1])
