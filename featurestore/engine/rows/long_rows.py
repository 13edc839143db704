"""A long text in overlapping windows, each a prompt with the template and any images, and their pooled vectors."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from featurestore.engine.rows.windows import Vectors
from featurestore.models.base import Model
from featurestore.models.prompts.columns import as_fields, joined_fields, shortened
from featurestore.models.prompts.prompt import Prompt, Shown
from featurestore.models.prompts.prompter import common_prefix
from featurestore.models.prompts.rendering import join_texts
from featurestore.models.prompts.template import columns_of
from featurestore.util.arrays.tokens import end_to_end, is_token_view

UNIT_VIEWS = ("sentence",)  # often normalized, so their length must not tell how many windows a row has


def in_windows(model: Model, row: Shown, prompt: Prompt) -> list[Prompt]:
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


def _around_longest_text(model: Model, row: Shown) -> tuple[Prompt, int, int]:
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


class WindowPooler:
    """Holds each window's vectors until its row's other windows, which may run in other batches, are done."""

    def __init__(self, places: Mapping[Prompt, int]) -> None:
        self._places = places
        self._windows = defaultdict(list)
        for prompt, place in places.items():
            if prompt.counted:
                self._windows[place].append(prompt)
        self._done: dict[Prompt, Vectors] = {}

    def finished(self, prompts: Sequence[Prompt], vectors: Vectors) -> tuple[list[Prompt], Vectors]:
        """Take a batch's vectors. Gives a prompt of each row that it completes, and those rows' vectors."""
        if not any(prompt.counted for prompt in prompts):
            return list(prompts), vectors
        finished = {}
        for index, prompt in enumerate(prompts):
            # Copies, so that a window that waits doesn't keep its whole batch.
            self._done[prompt] = {view: copy.deepcopy(values[index : index + 1]) for view, values in vectors.items()}
            windows = self._windows.get(self._places[prompt], [prompt])
            if all(window in self._done for window in windows):
                finished[prompt] = _pooled(windows, [self._done.pop(window) for window in windows])
        rows = finished.values()
        return list(finished), {
            view: np.concatenate([vectors[view][:0], *(row[view] for row in rows)]) for view in vectors
        }


def _pooled(windows: Sequence[Prompt], vectors: Sequence[Vectors]) -> Vectors:
    """The mean of the windows' vectors, each weighted by the tokens that count in it. Token views are joined."""
    if len(windows) == 1:
        return vectors[0]
    weights = [stop - first for first, stop in filter(None, (window.counted for window in windows))]
    pooled = {}
    for view in vectors[0]:
        stacked = np.concatenate([each[view] for each in vectors])
        if is_token_view(view):
            pooled[view] = np.full((1, 1), None)
            pooled[view][0, 0] = end_to_end(stacked)
            continue
        mean = np.average(stacked, axis=0, weights=weights)
        if view in UNIT_VIEWS and mean.any():
            mean *= np.average(np.linalg.norm(stacked, axis=1), weights=weights) / np.linalg.norm(mean)
        pooled[view] = mean[None].astype(np.float32)
    return pooled
