"""Divide groups of rows among train, val and test, in proportion within each class."""

import numpy as np

SHARES = {"train": 0.7, "val": 0.15, "test": 0.15}
TRAIN, VAL, TEST = range(len(SHARES))
UNSET = -1
_SMALL_CLASS = 20  # groups


def stratified(splits: np.ndarray, groups: np.ndarray, labels: np.ndarray, priorities: np.ndarray) -> np.ndarray:
    """The splits, with each unplaced group, the largest first, in the one that is furthest short of its labels.

    All arguments have a number per row. `priorities` orders the groups of one size.
    """
    classes = labels.max() + 1
    _, firsts = np.unique(groups.astype(np.int64) * classes + labels, return_index=True)
    class_groups = np.bincount(labels[firsts])
    rounding = _rounding(class_groups, _counts(splits[firsts], labels[firsts], classes))
    counts = _counts(splits, labels, classes)
    held = (counts - rounding * np.bincount(labels) / class_groups).tolist()

    sizes = np.bincount(groups)
    group_priorities = np.zeros(len(sizes), np.uint64)
    np.maximum.at(group_priorities, groups, priorities)
    rows = np.flatnonzero(splits == UNSET)
    rows = rows[np.lexsort((groups[rows], group_priorities[groups[rows]], -sizes[groups[rows]]))]
    starts = np.flatnonzero(np.diff(groups[rows], prepend=UNSET))
    ends = np.append(starts[1:], len(rows))
    steps = _half_steps(groups, np.where(class_groups[labels] < _SMALL_CLASS, labels, classes))

    ordered = labels[rows].tolist()
    shares = list(SHARES.values())
    chosen = []
    for start, end, step in zip(starts.tolist(), ends.tolist(), steps[groups[rows[starts]]].tolist(), strict=True):
        members = ordered[start:end]
        fullness = [
            (sum(map(has.__getitem__, members)) + step) / share for has, share in zip(held, shares, strict=True)
        ]
        chosen.append(fullness.index(min(fullness)))
        for label in members:
            held[chosen[-1]][label] += 1
    for split in (TEST, VAL):
        # With few groups, train's smallest goes to test or val rather than none.
        if not counts[split].any() and split not in chosen and chosen.count(TRAIN) > 1:
            chosen[-1 - chosen[::-1].index(TRAIN)] = split
    result = splits.copy()
    result[rows] = np.repeat(chosen, ends - starts)
    return result


def _counts(splits: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Rows by split and class."""
    return np.array([np.bincount(labels[splits == split], minlength=classes) for split in (TRAIN, VAL, TEST)])


def _rounding(class_groups: np.ndarray, placed: np.ndarray) -> np.ndarray:
    """By split and class, how many groups a small class gets beyond its exact share. `placed` has those it has.

    Rounded each on its own, classes of three would all give test nothing. So each passes its remainder to the next.
    A class always keeps a group in train.
    """
    shares = np.array(list(SHARES.values()))
    free = class_groups - placed.sum(axis=0)
    small = (class_groups > 1) & (class_groups < _SMALL_CLASS)
    short = (class_groups[small].sum() * shares - placed[:, small].sum(axis=1)).clip(0)
    extra = np.zeros(placed.shape)
    owed = np.zeros(len(SHARES))
    for label in np.flatnonzero(small & (free > 0)):
        owed += free[label] * short / short.sum()
        most = free[label] if placed[TRAIN, label] else free[label] - 1
        held_out = np.clip(round(owed[VAL] + owed[TEST]), 0, most)
        test = np.clip(np.floor((held_out + owed[TEST] - owed[VAL] + 1) / 2), 0, held_out)
        whole = np.array([free[label] - held_out, held_out - test, test])
        owed -= whole
        extra[:, label] = placed[:, label] + whole - class_groups[label] * shares
    return extra


def _half_steps(groups: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """For each group, half of what it would add to a split's fullness, which makes the choice round to nearest."""
    width = strata.max() + 1
    pairs, counts = np.unique(groups.astype(np.int64) * width + strata, return_counts=True)
    return np.bincount(pairs // width, counts**2 / 2)
