"""Classes whose rows lie in so few groups that a split can't have them on both sides."""

import numpy as np

from featurestore.datasets.splits.stratify import SHARES, TEST, TRAIN, VAL
from featurestore.errors import warn

_WARNED_ROWS = 7  # a class of so many would have rows in val and test, if they weren't linked


def with_classes_in_train(splits: np.ndarray, new: np.ndarray, groups: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The splits, changed so that train has every class of three rows or more, where only `new` groups need to move.

    `labels` numbers the classes, with -1 for none. A split that this empties gets a group that train can spare.
    """
    result = splits.copy()
    sizes = np.bincount(groups)
    rows = np.bincount(labels[labels >= 0])
    for label in np.setdiff1d(np.flatnonzero(rows >= len(SHARES)), labels[result == TRAIN]):
        own = labels == label
        movable = np.unique(groups[own & new])
        if len(movable) and not (result[own] == TRAIN).any():
            result[groups == movable[np.argmin(sizes[movable])]] = TRAIN
    for split in (TEST, VAL):
        if (splits == split).any() and not (result == split).any():
            spare = _spare_groups(result == TRAIN, new, groups, labels)
            if len(spare):
                result[groups == spare[np.argmin(sizes[spare])]] = split
    return result


def _spare_groups(train: np.ndarray, new: np.ndarray, groups: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The new groups in train whose classes all have another group there."""
    known = train & (labels >= 0)
    pairs = np.unique(np.stack([labels[known], groups[known]]), axis=1)
    needed = pairs[1, np.bincount(pairs[0])[pairs[0]] == 1]
    return np.setdiff1d(groups[known & new], needed)


def warn_of_unscored(
    splits: np.ndarray, groups: np.ndarray, labels: np.ndarray, names: list[str], by: str | None
) -> None:
    """Say so if val and test lack classes because each one's rows are all in one group. `by` is the group column."""
    known = labels >= 0
    pairs = np.unique(np.stack([labels[known], groups[known]]), axis=1)
    whole = (np.bincount(pairs[0]) == 1) & (np.bincount(labels[known]) >= _WARNED_ROWS)
    unscored = np.setdiff1d(np.flatnonzero(whole), labels[splits != TRAIN])
    if not len(unscored):
        return
    if by:
        cause = f"lie in one group of {by!r} each"
        fix = "If one group's rows may be in several splits, add the table again with --group '' --resplit."
    else:
        cause = "have rows that all share a text or a picture"
        fix = "If that column is no input, name the others with --text or --image, and give --resplit."
    warn(
        f"{len(unscored):,} of {len(names):,} classes, such as {names[unscored[0]]!r}, {cause}. "
        f"Such rows stay together, so these classes are in train alone and can't be scored.\n{fix}"
    )
