"""Token views in memory. Where a pooled view has a matrix of numbers, they have a column of `Tokens` objects."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

PATCH = -1  # the id of a position that is no token of a vocabulary, such as an image's patch
LEADING = -2  # the id of an image's class or register token


@dataclass(frozen=True, eq=False)
class Tokens:
    """One row's states.

    Attributes:
        vectors: An array of shape (tokens, width).
        ids: Each token's id, with -1 for an image's patch and -2 for its class and register tokens.
    """

    vectors: np.ndarray
    ids: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)


def is_token_view(view: str) -> bool:
    """Whether a view, such as `tokens-l12`, has a vector for each token."""
    return view.partition("-l")[0] == "tokens"


def offsets_of(lengths: np.ndarray | list[int]) -> np.ndarray:
    """Where each row starts among all rows' tokens, and then where the last ends."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def as_column(vectors: np.ndarray, ids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Tokens that lie end to end as an object array of shape (rows, 1). It shares their memory."""
    column = np.empty((len(offsets) - 1, 1), object)
    for row, (start, stop) in enumerate(pairwise(offsets.tolist())):
        column[row, 0] = Tokens(vectors[start:stop], ids[start:stop])
    return column


def end_to_end(column: np.ndarray) -> Tokens:
    """A copy of all the tokens of some rows, one row after another."""
    rows = column[:, 0]
    return Tokens(np.concatenate([row.vectors for row in rows]), np.concatenate([row.ids for row in rows]))


def finite_rows(vectors: np.ndarray) -> np.ndarray:
    """Which rows of a pooled or a token view hold neither NaN nor infinity."""
    if vectors.dtype != object:
        return np.isfinite(vectors).all(axis=1)
    return np.array([np.isfinite(row.vectors).all() for row in vectors[:, 0]], bool)
