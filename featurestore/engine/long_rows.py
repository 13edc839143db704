"""Pooling the windows of a long text, which may run in different batches, into its row's vectors."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from featurestore.engine.windows import Vectors
from featurestore.models.base import Prompt
from featurestore.util.tokens import end_to_end, is_token_view

UNIT_VIEWS = ("sentence",)  # often normalized, so their length must not tell how many windows a row has


class WindowPooler:
    """Holds each window's vectors until its row's other windows are done."""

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
