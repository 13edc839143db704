"""A setup: features joined by id into what one classifier sees."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from featurestore.datasets.dataset import Dataset
from featurestore.errors import InputError, NotFoundError, StaleError
from featurestore.evaluation.setups.spaces import check_one_space
from featurestore.evaluation.setups.terms import TABLE, Column, Pair, Term, features_of, parse_terms
from featurestore.probes.inputs.blocks import Block, Stored, TableColumn, pair_blocks
from featurestore.probes.inputs.transform import Layout
from featurestore.scores.metrics import count_labels
from featurestore.store import FeatureName, Selection, Store, Version
from featurestore.store.features.current import find_feature, list_features
from featurestore.store.features.selection import select_pooled
from featurestore.store.keys import version_number
from featurestore.util.arrays.joins import positions_of
from featurestore.util.arrays.matrices import allocate, fill
from featurestore.util.arrays.tokens import as_column, is_token_view
from featurestore.util.names import POOLED, parts_of


@dataclass(frozen=True, eq=False)
class Joined:
    """The rows of one split that every feature of a setup has, in table order."""

    split: str
    positions: np.ndarray  # within the table's split
    ids: np.ndarray
    labels: np.ndarray
    selections: list[Selection]
    skipped: dict[str, int]  # by label
    cells: dict[str, np.ndarray]  # of each `table:` column

    def __len__(self) -> int:
        return len(self.ids)

    def vectors(self) -> np.ndarray:
        """The stored features, end to end."""
        return side_by_side(self.selections, len(self))

    def tokens(self) -> np.ndarray:
        """Each row's `Tokens` for each feature. Those that outgrow memory are read from a temporary file."""
        stored = [selection.tokens() for selection in self.selections]
        return np.hstack([as_column(*each.whole(spill=True), each.offsets) for each in stored])

    def where(self, chosen: np.ndarray) -> "Joined":
        selections = [each.subset(chosen) for each in self.selections]
        rows = {name: getattr(self, name)[chosen] for name in ("positions", "ids", "labels")}
        cells = {column: each[chosen] for column, each in self.cells.items()}
        return replace(self, **rows, selections=selections, cells=cells)


class Setup:
    """Some features and columns of one dataset, resolved to the versions that will be read."""

    def __init__(self, store: Store, text: str, today: Dataset) -> None:
        self.store = store
        self._today = today
        self._selections = dict[tuple[FeatureName, str], Selection]()
        terms = parse_terms(store.stored_names(text, today), _inputs_of_table_model(store, today, text))
        self.features = features_of(terms)
        found = [self._splits_of(feature) for feature in self.features] or [list(today.splits)]
        shared = [split for split in found[0] if all(split in others for others in found)]
        if not shared:
            raise NotFoundError(f"The features of {text} share no split. Run `fstore materialize` for the rest.")
        pinned = next((feature for feature in self.features if feature.ref), None)
        self.dataset = _labelled_like(self._select(pinned, shared[0]).dataset, today) if pinned else today
        self.splits = [split for split in shared if split in self.dataset.splits]
        self.terms = [_checked_column(self.dataset, term) if isinstance(term, Column) else term for term in terms]
        for feature in self.features:
            if self.dataset.target in self.dataset.inputs.get(feature.input, ()):
                raise InputError(
                    f"{feature} shows the target {self.dataset.target!r}, so it would give the answers away. "
                    "Name other features."
                )
        self.name = "+".join(map(str, self.terms))
        self.pairs = [term for term in self.terms if isinstance(term, Pair)]
        self.table_columns = list(dict.fromkeys(term.name for term in self.terms if isinstance(term, Column)))
        for pair in self.pairs:
            check_one_space(pair, self._select(pair.first, shared[0]), self._select(pair.second, shared[0]))

    @property
    def columns(self) -> list[str]:
        """The cells that its features show. An imported feature of an unknown input may show any."""
        content = self.dataset.roles.content
        shown = [column for each in self.features for column in self.dataset.inputs.get(each.input, content)]
        # A kept column that a prompt names, such as a speaker, is no content that links rows.
        return [column for column in dict.fromkeys(shown) if column in content]

    @property
    def has_tokens(self) -> bool:
        return any(is_token_view(self._select(feature, self.splits[0]).view) for feature in self.features)

    def check_views(self, tokens: bool) -> None:
        """Refuse token views where pooled ones are needed. With `tokens`, refuse all else."""
        selections = [self._select(feature, self.splits[0]) for feature in self.features]
        for selection in selections:
            key = selection.version.key
            if not tokens:
                selection.check_pooled()
            elif not is_token_view(selection.view):
                if stored := next(filter(is_token_view, selection.version.views), None):
                    raise InputError(f"Attention needs token views, so name {key.feature}:{stored}.")
                raise InputError(
                    f"Attention needs token views, so name {key.feature}:tokens, which `fstore materialize "
                    f"--model {key.model} --input {key.input} --view tokens` stores."
                )
        if tokens and (self.pairs or self.table_columns):
            raise InputError(f"Token views are joined with + alone, so {self.name} can't be read. Leave out the rest.")

    def layout(self, split: str) -> Layout:
        """The blocks of the classifier's matrix, with the widths that the features have on a split."""
        widths = tuple(self._select(feature, split).width for feature in self.features)
        if not self.pairs and not self.table_columns:
            return Layout(widths, tuple(Stored(str(each), place) for place, each in enumerate(self.features)))
        return Layout(widths, tuple(block for term in dict.fromkeys(self.terms) for block in self._blocks(term)))

    def join(self, split: str, labelled: bool = True, where: Sequence[str] = ()) -> Joined:
        """The rows of a split that pass the filters in `where`, and have every feature."""
        rows = self.dataset.rows(split)
        selections = [self._checked(feature, split) for feature in self.features]
        places = [positions_of(rows.ids, selection.ids) for selection in selections]
        wanted = self.dataset.matches(where, split)
        kept = wanted & (rows.labels != "") if labelled else wanted.copy()
        for place in places:
            kept &= place >= 0
        chosen = [selection.subset(place[kept]) for selection, place in zip(selections, places, strict=True)]
        skipped = count_labels(rows.labels[wanted & ~kept])
        cells = {column: self.dataset.column(column, split)[kept] for column in self.table_columns}
        return Joined(split, np.flatnonzero(kept), rows.ids[kept], rows.labels[kept], chosen, skipped, cells)

    def versions(self, splits: Sequence[str]) -> list[Version]:
        return [self._select(feature, split).version for feature in self.features for split in splits]

    def describe(self, splits: Sequence[str]) -> list[dict[str, Any]]:
        """Exactly what is read of each feature."""
        described = []
        for feature in self.features:
            first, *others = (self._select(feature, split) for split in splits)
            if any(
                (each.version.fingerprint, each.width) != (first.version.fingerprint, first.width) for each in others
            ):
                raise StaleError(
                    f"The splits of {feature} come from different recipes. Leave out the ref, or use a tag."
                )
            described.append(
                {"model": feature.model, "input": feature.input, "view": first.view, "width": first.width}
                | {"precision": first.version.recipe.get("precision"), "fingerprint": first.version.fingerprint}
                | {"versions": {each.version.key.split: each.version.number for each in (first, *others)}}
            )
        return described

    def _blocks(self, term: Term) -> list[Block]:
        if isinstance(term, Column):
            return [TableColumn(str(term), term.name)]
        if isinstance(term, Pair):
            return pair_blocks(str(term), self.features.index(term.first), self.features.index(term.second))
        return [Stored(str(term), self.features.index(term))]

    def _splits_of(self, feature: FeatureName) -> list[str]:
        if feature.ref and version_number(feature.ref) is None:
            return [version.key.split for version in self.store.show(feature, dataset=self._today.name)]
        return list(find_feature(self.store.storage, self._today, feature).splits)

    def _select(self, feature: FeatureName, split: str) -> Selection:
        if (feature, split) not in self._selections:
            self._selections[feature, split] = self.store.resolve(feature, split, self._today)
        return self._selections[feature, split]

    def _checked(self, feature: FeatureName, split: str) -> Selection:
        """A feature pinned to another version of the table will do while that shows the same on this split."""
        if split == POOLED:
            return select_pooled(self.dataset, [self._checked(feature, part) for part in parts_of(split)])
        selection = self._select(feature, split)
        tables = (selection.dataset, self.dataset)
        if tables[0].version != tables[1].version:
            shown = {table.signature(feature.input, split) for table in tables if feature.input in table.inputs}
            if len(shown) > 1:
                raise StaleError(
                    f"{self.name} mixes v{tables[0].version} and v{tables[1].version} of the table, whose {split} rows "
                    "differ. Pin every feature with one tag, or none."
                )
        return selection


def _inputs_of_table_model(store: Store, dataset: Dataset, text: str) -> list[str]:
    """Vectors may be stored under the model name "table". Those names then mean the vectors, not columns."""
    if f"{TABLE}:" not in str(text):
        return []
    return [feature.input for feature in list_features(store.storage, dataset, f"{dataset.name}/{TABLE}")]


def _labelled_like(pinned: Dataset, today: Dataset) -> Dataset:
    """An earlier version of a dataset, with the target that was asked of today's."""
    return pinned.with_target(today.target, today.task) if today.is_retargeted else pinned


def _checked_column(dataset: Dataset, column: Column) -> Column:
    """The column under its own name, unless it would give the labels away."""
    name = dataset.column_name(column.name)
    own_labels = () if dataset.target else (*dataset.roles.label_columns, "label" if dataset.roles.indicators else "")
    if name == dataset.target or name in own_labels:
        raise InputError(f"{column} is the target itself, so it would give the answers away. Leave it out.")
    if name in dataset.image_columns:
        raise InputError(f"{column} holds images. Embed them with `fstore materialize`, and name that feature.")
    return Column(name)


def count_truncated(selections: Sequence[Selection]) -> int:
    """In how many of the selections' common rows a text was truncated to a model's length limit."""
    return int(np.count_nonzero(np.logical_or.reduce([selection.truncated for selection in selections])))


def side_by_side(selections: Sequence[Selection], rows: int = 0) -> np.ndarray:
    """Selections of the same rows as one matrix. With none, it has `rows` rows and no columns."""
    joined = allocate(len(selections[0]) if selections else rows, sum(selection.width for selection in selections))
    left = 0
    for selection in selections:
        fill(joined[:, left : left + selection.width], selection.blocks())
        left += selection.width
    return joined
