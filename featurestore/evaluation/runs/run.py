"""A saved evaluation, and its record in a store."""

import math
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from featurestore.datasets.dataset import Dataset
from featurestore.datasets.tasks import Task
from featurestore.errors import DamagedError, InputError
from featurestore.evaluation.predicted import Predicted
from featurestore.evaluation.runs.arrays import DRAWS, PREDICTIONS, Predictions, unpack
from featurestore.evaluation.runs.arrays import ValAnswers as ValAnswers
from featurestore.scores.catalog import SCORES, chance_scores, resolve_score
from featurestore.scores.score import Score
from featurestore.scores.targets import TARGETS, Outputs, Target
from featurestore.store import Store
from featurestore.store import open as open_store
from featurestore.util.arguments import public
from featurestore.util.arrays.frames import Records

if TYPE_CHECKING:
    import pandas as pd

Location = Store | str | PathLike[str]
Kind = Literal[
    "knn",
    "svm",
    "logistic",
    "ridge",
    "probe",
    "attention",
    "estimator",
    "module",
    "auto",
    "zero-shot",
    "finetune",
    "predictions",
]
GENERATIVE = ("zero-shot", "finetune")

_SET_BY_RANK = ("difference", "shared_val_score")


@dataclass(frozen=True)
class Difference:
    """A run's score minus that of the best run on val, on the test rows that both have.

    Attributes:
        against: The other run's setup.
        against_run: Its id.
        n_paired: The number of test rows that both have.
        score: The score's name.
        value: The difference.
        interval: Its 95% interval.
        p_value: From the paired test, after Holm's correction over the table.
        uncorrected_p_value: Before that correction.
    """

    against: str
    against_run: str | None
    n_paired: int
    score: str
    value: float
    interval: tuple[float, float]
    p_value: float
    uncorrected_p_value: float

    @property
    def macro_f1(self) -> float | None:
        """The difference, if it is one of macro-F1."""
        return self.value if self.score == "macro_f1" else None

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), self.score: self.value}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Trained:
    """How a run was fitted and chosen. It is all empty for a run that learnt nothing, such as a zero-shot one.

    Attributes:
        protocol: "splits", "holdout" or "cross-validation".
        train_split: The split that it learnt from.
        val_split: The split in which its val rows stand.
        n_train: The number of rows that it learnt from.
        n_val: The number of rows that chose its settings.
        val_scores: Each score on val, by name.
        thresholds: For a multi-label target, the probability above which each label is given.
        candidates: Each setting that was tried, with its val score.
        curves: Losses and scores during training.
        overlap: By column, the test rows whose cell also stands in train.
        n_copies: The test rows that show just what a train row shows.
        without_copies: The scores and `interval` on the other test rows.
        seeds: With several seeds, each score for each, and the `mean` and `std` of the main score.
        shots: In a few-shot run, the rows that it learnt from for each class. Its scores are then means over its
            draws, while its predictions, confusions and classifier are those of the first draw.
        draws: With several draws, each score for each, and the `mean` and `std` of the main score.
        control: The scores and `interval` after training on shuffled labels.
    """

    protocol: str = "splits"
    train_split: str | None = None
    val_split: str | None = None
    n_train: int | None = None
    n_val: int | None = None
    val_scores: dict[str, float] = field(default_factory=dict)
    thresholds: dict[str, float] = field(default_factory=dict)
    candidates: list[dict[str, Any]] = field(default_factory=list)
    curves: dict[str, list[float | None]] = field(default_factory=dict)
    overlap: dict[str, int] = field(default_factory=dict)
    n_copies: int = 0
    without_copies: dict[str, Any] | None = None
    seeds: dict[str, Any] | None = None
    shots: int | None = None
    draws: dict[str, Any] | None = None
    control: dict[str, Any] | None = None

    @property
    def val_macro_f1(self) -> float | None:
        return self.val_scores.get("macro_f1")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scored:
    """How a run did on its test rows.

    Attributes:
        task: The kind of target: "classes", "multilabel" or "regression".
        target_column: The column that was predicted, if it is not the dataset's label. In JSON it is `target`.
        classes: The labels of the probabilities' columns. Regression has none.
        score: The name of the main score, which ranks and is tested.
        scores: Every score that fits the task, by name.
        interval: The main score's 95% interval.
        answered_scores: The scores over the answered rows alone, if some had no answer.
        f1: F1 by label.
        support: Test rows by true label.
        confusion: For classes, rows by true label, and then by predicted label.
        baseline: The scores of always answering one `label`: train's commonest, or its mean. For numbers and a
            setup with a pair, `cosine` has the correlations of that pair's untrained cosine.
        slices: For each `value` of each `column` in `by`: its `n_test`, `scores` and `interval`, the weakest first.
        test_split: The split that was scored. It is "train+val" where both were cross-validated.
        n_test: The number of rows that were scored.
        n_answered: How many of them got an answer.
        n_groups: How many groups they form. It is None in a run that was saved without counting them.
        n_cut: How many had their text truncated to a model's length limit.
    """

    task: Task = "classes"
    target_column: str | None = None
    classes: list[str]
    score: str = "macro_f1"
    scores: dict[str, float]
    interval: list[float]
    answered_scores: dict[str, float] = field(default_factory=dict)
    f1: dict[str, float] = field(default_factory=dict)
    support: dict[str, int] = field(default_factory=dict)
    confusion: dict[str, dict[str, int]] = field(default_factory=dict)
    baseline: dict[str, Any]
    slices: list[dict[str, Any]] = field(default_factory=list)
    test_split: str
    n_test: int
    n_answered: int
    n_groups: int | None = None
    n_cut: int = 0

    @property
    def target(self) -> Target:
        return TARGETS[self.task]

    @property
    def scorer(self) -> Score:
        """The main score, as an object that measures and tests."""
        return resolve_score(self.score, self.target)

    @property
    def test_score(self) -> float:
        """The main score's value."""
        return self.scores[self.score]

    @property
    def macro_f1(self) -> float | None:
        return self.scores.get("macro_f1")

    @property
    def accuracy(self) -> float | None:
        return self.scores.get("accuracy")

    @property
    def answered_macro_f1(self) -> float | None:
        return self.answered_scores.get("macro_f1")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Run(Scored, Trained):
    """One classifier's evaluation on one setup. It also has the attributes of `Scored` and `Trained`.

    Attributes:
        id: Its id, or None if the store could not be written to.
        kind: What made it. "estimator" and "module" are your own classifiers, and "predictions" has answers alone.
        created: When it was saved.
        setup: The features, or the model that was asked.
        classifier: The classifier's name.
        dataset: The dataset's name.
        dataset_version: The version of it that was read.
        versions: The paths of the feature versions that were read.
        features: The model, input, view, width and recipe of each feature.
        precision: That of the models.
        key: A digest, equal for runs of the same versions, labels and options.
        left_out: Skipped rows, by split and then by label.
        options: What was asked for.
        settings: What val chose.
        details: Whatever else its kind records, such as a question or an adapter's folder.
        notes: Its warnings.
        difference: Set by `rank`: its paired test against the best run on val.
        shared_val_score: Set by `rank`: its score on the val rows that the runs share, if theirs differ.
    """

    id: str | None
    kind: Kind
    created: str = ""
    setup: str
    classifier: str
    dataset: str
    dataset_version: int
    versions: list[str]
    features: list[dict[str, Any]] = field(default_factory=list)
    precision: str | None = None
    key: str | None = None
    left_out: dict[str, dict[str, int]] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    difference: Difference | None = None
    shared_val_score: float | None = None
    store: Store
    file: Callable[[str], bytes]

    def __repr__(self) -> str:
        return f"<Run {self.id}: {self.classifier} on {self.setup}, {self.scorer.title} {self.test_score:.3f}>"

    @property
    def asks_model(self) -> bool:
        """Whether its answers come from a generative model."""
        return self.kind in GENERATIVE

    @property
    def reads_vectors(self) -> bool:
        """Whether it is a classifier of stored vectors."""
        return not self.asks_model and self.kind != "predictions"

    @property
    def chosen_by(self) -> Score:
        """The score that chose among its candidates. A table may rank it by another."""
        return resolve_score(self.options.get("score"), self.target)

    @property
    def val_score(self) -> float | None:
        """The main score on val."""
        return self.val_scores.get(self.score)

    @property
    def shared_val_macro_f1(self) -> float | None:
        return self.shared_val_score if self.score == "macro_f1" else None

    @cached_property
    def predictions(self) -> Predictions:
        """Its answer to each test row."""
        return Predictions(**self.arrays(PREDICTIONS))

    @cached_property
    def guessing(self) -> dict[str, Any]:
        """The scores of guessing by the test's label shares, or of guessing its mean."""
        if self.task == "classes":
            truth = np.repeat(np.arange(len(self.support)), list(self.support.values()))
        else:
            truth = self.target.answers(self.predictions.labels, self.outputs(self.predictions))[0].truth
        shares = {label: rows / self.n_test for label, rows in self.support.items()}
        return {**chance_scores(truth, self.target), "f1": shares}

    def table(self) -> Dataset:
        """The version of the dataset that it read, with the labels that it predicts."""
        return self.store.dataset(self.dataset, self.dataset_version).with_target(self.target_column, self.task)

    def to_pandas(self) -> "pd.DataFrame":
        """A DataFrame with a line for each test row: its id, label, the answer, and each class's probability."""
        rows = self.predictions
        frame = Predicted.from_outputs(rows.ids, self.outputs(rows), self.task).to_pandas()
        frame.insert(1, "label", self.target.values(rows.labels))
        return frame

    def outputs(self, rows: Predictions | ValAnswers, chosen: np.ndarray | slice = slice(None)) -> Outputs:
        """What it gave for some of its test or val rows."""
        probabilities = None if rows.probabilities is None else rows.probabilities[chosen]
        return Outputs(rows.predicted[chosen], probabilities, self.classes)

    def draw_outputs(self, chosen: np.ndarray | slice = slice(None)) -> list[Outputs]:
        """What each of its few-shot draws gave for some test rows. Any other run is a single draw."""
        found = [self.outputs(self.predictions, chosen)]
        arrays = self.arrays(DRAWS) if self.draws else {}
        for number in range(1, self.draws["draws"] if self.draws else 1):
            probabilities = arrays.get(f"probabilities.{number}")
            shares = None if probabilities is None else probabilities[chosen]
            found.append(Outputs(arrays[f"predicted.{number}"][chosen], shares, self.classes))
        return found

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        """The arrays in one of its files."""
        try:
            return unpack(self.file(name))
        except (ValueError, zipfile.BadZipFile) as error:
            raise DamagedError(f"{name} of the run {self.id} holds no plain arrays. Evaluate again.") from error

    def to_record(self) -> dict[str, Any]:
        """What a store keeps of it. The commonest scores also stand at the top level."""
        flat: dict[str, Any] = {name: self.scores.get(name) for name in ("macro_f1", "accuracy")}
        flat |= {"val_macro_f1": self.val_macro_f1, "answered_macro_f1": self.answered_macro_f1}
        flat["interval"] = [end if math.isfinite(end) else None for end in self.interval]  # JSON has no infinity
        return {name: getattr(self, name) for name in _SAVED if name != "id"} | flat

    def to_json(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "setup": self.setup,
            "run": self.id,
            **self.to_record(),
            "target": self.target_column,
            "guessing": self.guessing,
            "shared_val_score": self.shared_val_score,
            "shared_val_macro_f1": self.shared_val_macro_f1,
            "difference": self.difference and self.difference.to_json(),
        }


_SAVED = [each.name for each in fields(Run) if each.name not in (*_SET_BY_RANK, "store", "file")]


@public
def load_run(store: Location, run_id: str) -> Run:
    """Load a saved run.

    Args:
        store: A store, or its path.
        run_id: The id that an evaluator printed.

    Returns:
        The run.

    Example:
        ```python
        run_id = featurestore.list_runs(store)[0].id
        featurestore.load_run(store, run_id).scores
        ```
    """
    store = open_store(store)
    return from_record(store, store.runs.load(run_id))


@public
def list_runs(store: Location, dataset: str | None = None) -> Records[Run]:
    """Load all saved runs.

    Args:
        store: A store, or its path.
        dataset: Only the runs of this dataset.

    Returns:
        The runs, oldest first.

    Example:
        ```python
        [(run.setup, run.macro_f1) for run in featurestore.list_runs(store)]
        ```
    """
    store = open_store(store)
    return Records(from_record(store, record) for record in store.runs.list(dataset))


def resolve_run(store: Location, run: str | Run) -> Run:
    """A run, given itself or its id."""
    if not isinstance(run, str | Run):
        raise InputError(f"Give one run or its id, such as results[0], and not a {type(run).__name__}.")
    return run if isinstance(run, Run) else load_run(store, run)


def from_record(store: Store, record: Mapping[str, Any], file: Callable[[str], bytes] | None = None) -> Run:
    """The run of a record. Its files are read from the store, or else through `file`."""
    try:
        facts = {name: value for name, value in _upgraded(record).items() if name in _SAVED}
        if None in facts["interval"]:
            ends = zip(facts["interval"], SCORES[facts["score"]].limits, strict=True)
            facts["interval"] = [limit if end is None else end for end, limit in ends]
        return Run(**facts, store=store, file=file or partial(store.runs.file, record["id"]))
    except (TypeError, KeyError) as error:
        raise DamagedError(f"The run {record['id']} lacks its scores. Remove it with `fstore rm`.") from error


def _upgraded(record: Mapping[str, Any]) -> dict[str, Any]:
    """A record with the fields that older ones only imply: its kind, its scores by name, and the support."""
    upgraded = dict(record)
    for prefix in ("", "val_", "answered_"):
        flat = {name: record[prefix + name] for name in SCORES if record.get(prefix + name) is not None}
        upgraded.setdefault(f"{prefix}scores", flat)
    confusion = record.get("confusion", {})
    upgraded.setdefault("support", {label: sum(counts.values()) for label, counts in confusion.items()})
    upgraded.setdefault("kind", _implied_kind(record))
    return upgraded


def _implied_kind(record: Mapping[str, Any]) -> Kind:
    options = record.get("options", {})
    if "custom" in options:
        return "module" if "epochs" in options else "estimator"
    if record.get("features"):
        return record["classifier"]
    if "question" in record.get("details", {}):
        return "finetune" if record.get("train_split") else "zero-shot"
    return "predictions"
