"""Content that an audit finds in two splits, or under two labels."""

import itertools
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from featurestore.datasets import digests
from featurestore.datasets.dataset import Dataset
from featurestore.evaluation.leaks import repeated, stands_in
from featurestore.evaluation.setups import Setup
from featurestore.probes.neighbours import in_space, nearest
from featurestore.scores.metrics import encode
from featurestore.store import Selection
from featurestore.util.arrays.joins import positions_of
from featurestore.util.arrays.matrices import allocate, blocks, fill
from featurestore.util.arrays.strings import as_objects

EXAMPLES = 5
MAX_QUERIES = 5000  # rows of a split whose nearest neighbour is looked up


@dataclass(frozen=True)
class Shared:
    """Rows of one split that repeat something in another.

    Attributes:
        what: A column, a feature, or "group".
        split: The split of the rows.
        other: The split that they repeat.
        values: The number of distinct texts, images or groups.
        rows: The number of rows.
        out_of: The number of rows that were checked.
        examples: Pairs of an id in `split` and its duplicate's in `other`.
    """

    what: str
    split: str
    other: str
    values: int
    rows: int
    out_of: int
    examples: list[tuple[str, str]]


@dataclass(frozen=True)
class Conflict:
    """Rows with equal cells and different labels.

    Attributes:
        splits: Each row's split.
        ids: Each row's id.
        labels: Each row's label.
    """

    splits: list[str]
    ids: list[str]
    labels: list[str]


def exact_duplicates(dataset: Dataset) -> Iterator[Shared]:
    """Cells that stand in two splits, in any column."""
    columns = content_columns(dataset)
    for other, split in itertools.combinations(dataset.splits, 2):
        for column, found in repeated(dataset, columns, (other, slice(None)), (split, slice(None))).items():
            if found.any():
                theirs = np.concatenate([dataset.cell_digests(each, other) for each in columns])
                yield _shared(dataset, column, split, other, found, dataset.cell_digests(column, split), theirs)


def split_groups(dataset: Dataset) -> Iterator[Shared]:
    """Named groups that stand in two splits."""
    for other, split in itertools.combinations(dataset.splits, 2):
        ours = dataset.rows(split).groups
        theirs = dataset.rows(other).groups
        if ours is None or theirs is None:
            continue
        found = (positions_of(ours, theirs) >= 0) & (ours != "")
        if found.any():
            yield _shared(dataset, "group", split, other, found, ours, theirs)


def near_texts(dataset: Dataset) -> Iterator[Shared]:
    """Texts that differ in case, spacing or punctuation alone."""
    for column in dataset.text_columns if len(dataset.splits) > 1 else ():
        keys = {split: _word_digests(dataset, column, split) for split in dataset.splits}
        for other, split in itertools.combinations(dataset.splits, 2):
            exact = repeated(dataset, [column], (other, slice(None)), (split, slice(None)))[column]
            found = stands_in(keys[split], keys[other]) & ~exact
            if found.any():
                yield _shared(dataset, column, split, other, found, keys[split], keys[other])


def near_vectors(setup: Setup, similarity: float, gpu: int | None) -> Iterator[Shared]:
    """Rows of other content whose centred cosine is at least `similarity`. A large split is sampled."""
    dataset = setup.dataset
    joined = [setup.join(split, labelled=False) for split in setup.splits]
    joined = [rows for rows in joined if len(rows)]
    for index, other in enumerate(joined[:-1]):
        [stored] = other.selections
        total = np.sum([block.sum(axis=0, dtype=np.float64) for block in stored.blocks()], axis=0)
        centre = (total / len(stored)).astype(np.float32)
        vectors = _directions(stored, centre)
        for rows in joined[index + 1 :]:
            asked = np.sort(np.random.default_rng(0).permutation(len(rows))[:MAX_QUERIES])
            found = nearest(vectors, _directions(rows.selections[0].subset(asked), centre), 1, gpu)
            sides = (other.split, other.positions), (rows.split, rows.positions[asked])
            exact = np.logical_and.reduce([*repeated(dataset, setup.columns, *sides).values()])
            near = (1 - found.squares[:, 0] / 2 >= similarity) & ~exact
            if near.any():
                matches = other.ids[found.positions[near, 0]]
                examples = list(zip(rows.ids[asked][near][:EXAMPLES].tolist(), matches.tolist(), strict=False))
                yield Shared(setup.name, rows.split, other.split, len(set(matches)), len(matches), len(asked), examples)


def conflicts(dataset: Dataset) -> list[Conflict]:
    """Each set of rows with equal cells and different labels."""
    cells = [np.concatenate([dataset.cell_digests(c, s) for s in dataset.splits]) for c in content_columns(dataset)]
    if not cells:
        return []
    rows = [dataset.rows(split) for split in dataset.splits]
    ids = np.concatenate([each.ids for each in rows])
    labels = np.concatenate([each.labels for each in rows])
    splits = np.repeat(as_objects(dataset.splits), [len(each.ids) for each in rows])
    known = np.flatnonzero((labels != "") & np.logical_or.reduce([each != b"" for each in cells]))
    content = np.unique(digests.of_rows(*cells)[known], return_inverse=True)[1]
    classes, (codes,) = encode(labels[known])
    disputed = np.bincount(np.unique(content * len(classes) + codes) // max(1, len(classes)))[content] > 1
    order = np.argsort(content[disputed], kind="stable")
    sets = np.split(known[disputed][order], np.flatnonzero(np.diff(content[disputed][order])) + 1)
    return [Conflict(splits[each].tolist(), ids[each].tolist(), labels[each].tolist()) for each in sets if len(each)]


def content_columns(dataset: Dataset) -> list[str]:
    return [*dataset.text_columns, *dataset.image_columns]


def _shared(
    dataset: Dataset, what: str, split: str, other: str, found: np.ndarray, ours: np.ndarray, theirs: np.ndarray
) -> Shared:
    """Describe the `found` rows. `ours` and `theirs` are values by row; `theirs` may be several columns, joined."""
    ids = dataset.rows(split).ids
    other_ids = dataset.rows(other).ids
    firsts = np.flatnonzero(found)[:EXAMPLES]
    matches = other_ids[positions_of(ours[firsts], theirs) % len(other_ids)]
    examples = list(zip(ids[firsts].tolist(), matches.tolist(), strict=True))
    return Shared(what, split, other, len(set(ours[found].tolist())), int(found.sum()), len(found), examples)


def _word_digests(dataset: Dataset, column: str, split: str) -> np.ndarray:
    positions = np.arange(dataset.size(split))
    pieces = (dataset.cells(split, positions[block], [column]) for block in blocks(len(positions), 2**12))
    texts = (unicodedata.normalize("NFKC", str(row[column] or "")).casefold() for piece in pieces for row in piece)
    return digests.of_texts(" ".join(re.findall(r"\w+", text)) or None for text in texts)


def _directions(rows: Selection, centre: np.ndarray) -> np.ndarray:
    return fill(allocate(len(rows), rows.width + 1), (in_space(block - centre, "cosine") for block in rows.blocks()))
