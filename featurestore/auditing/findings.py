"""What an audit found, and how it reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from featurestore.auditing.duplicates import Conflict, Shared
from featurestore.auditing.suspects import Suspect
from featurestore.datasets.tasks import Task
from featurestore.scores.catalog import SCORES
from featurestore.util.arrays.frames import data_frame

if TYPE_CHECKING:
    import pandas

IMBALANCE = 5  # a largest class this many times the smallest is worth a line


@dataclass(frozen=True)
class Loss:
    """Rows that an input can't show, or that are missing from a feature beyond those.

    Attributes:
        what: The input or the feature.
        lost: The missing rows, by label.
        out_of: All rows, by label.
        uneven: Whether the labels miss different shares, beyond chance.
    """

    what: str
    lost: dict[str, int]
    out_of: dict[str, int]
    uneven: bool


@dataclass(frozen=True)
class Alone:
    """A linear probe on one modality, scored on val so that the test stays unseen.

    Attributes:
        feature: The feature.
        modality: "text" or "image".
        score: The name of the task's main score.
        val_score: The probe's value of it.
        interval: Its 95% interval.
        chance: What guessing scores.
        predicts: Whether the interval lies above chance.
        n_val: The number of rows that were scored.
        n_cut: How many had their text truncated to the model's length limit.
    """

    feature: str
    modality: str
    score: str
    val_score: float
    interval: tuple[float, float]
    chance: float
    predicts: bool
    n_val: int
    n_cut: int

    @property
    def val_macro_f1(self) -> float | None:
        """The score, where it is macro-F1."""
        return self.val_score if self.score == "macro_f1" else None

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "val_macro_f1": self.val_macro_f1}


@dataclass(frozen=True)
class Audit:
    """What an audit found.

    Attributes:
        dataset: The dataset's name.
        dataset_version: The version that was checked.
        task: How its labels were read.
        balance: Rows by split, and then by label or range of numbers.
        exact_duplicates: Equal texts or images in two splits.
        near_duplicates: Nearly equal texts or vectors in two splits.
        split_groups: Groups that stand in two splits.
        conflicts: Equal rows with different labels.
        lost: Rows that are missing from an input or a feature.
        alone: How well each single modality predicts the label.
        suspects: If labels were ranked, every labelled row that has vectors, the likeliest mistake first.
    """

    dataset: str
    dataset_version: int
    task: Task
    balance: dict[str, dict[str, int]]
    exact_duplicates: list[Shared]
    near_duplicates: list[Shared]
    split_groups: list[Shared]
    conflicts: list[Conflict]
    lost: list[Loss]
    alone: list[Alone]
    suspects: list[Suspect]

    @property
    def findings(self) -> list[str]:
        """A sentence for each thing that deserves attention."""
        return [*self._leaks(), *self._labels()]

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "findings": self.findings}

    def to_pandas(self) -> "pandas.DataFrame":
        """The suspects, or if labels were not ranked, the findings."""
        return data_frame([vars(each) for each in self.suspects] or {"finding": self.findings})

    def _leaks(self) -> Iterator[str]:
        for each in self.exact_duplicates:
            yield f"{each.other} and {each.split} share {each.values:,} of the values of {each.what} ({_share(each)})."
        for each in self.split_groups:
            yield f"{each.values:,} groups stand in both {each.other} and {each.split} ({_share(each)})."
        for each in self.near_duplicates:
            yield f"By {each.what}, {_share(each)} nearly repeat a row of {each.other}."

    def _labels(self) -> Iterator[str]:
        if self.conflicts:
            yield f"{len(self.conflicts):,} sets of rows have equal content and different labels."
        if self.task != "regression":
            yield from self._balance()
        for loss in self.lost:
            if loss.uneven:
                yield f"{loss.what} loses more rows of some labels than of others, which shifts the balance."
        for each in self.alone:
            if each.predicts:
                scores = f"val {SCORES[each.score].title} {each.val_score:.3f}, chance {each.chance:.3f}"
                yield f"{each.feature} predicts the label from {each.modality} alone ({scores})."

    def _balance(self) -> Iterator[str]:
        classes = {label for counts in self.balance.values() for label in counts} - {""}
        for split, counts in self.balance.items():
            sizes = [count for label, count in counts.items() if label]
            missing = sorted(classes - counts.keys())
            if sizes and missing:
                yield f"{split} has no row labelled {', '.join(missing[:10])}."
            if sizes and max(sizes) >= IMBALANCE * min(sizes):
                yield f"The largest class of {split} has {max(sizes) / min(sizes):.0f} times the rows of the smallest."


def _share(shared: Shared) -> str:
    return f"{shared.rows:,} of {shared.out_of:,} {shared.split} rows"
