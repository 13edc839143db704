"""A saved evaluation. It is JSON and plain arrays, so loading one runs no code."""

import io
import json
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from os import PathLike
from typing import Any

import numpy as np

from featurestore.errors import DamagedError
from featurestore.scores.metrics import strings
from featurestore.store import Store
from featurestore.store import open as open_store
from featurestore.util.strings import for_caller

PREDICTIONS = "predictions.npz"
VAL = "val.npz"
WEIGHTS = "weights.npz"
AS_JSON = ".json"  # ends the name of an array of strings, which is held as the bytes of a JSON list

Location = Store | str | PathLike[str]


@dataclass(frozen=True, eq=False)
class Predictions:
    """The scored rows. `predicted` is "" where a row got no answer."""

    ids: np.ndarray
    labels: np.ndarray
    predicted: np.ndarray
    groups: np.ndarray | None = None  # numbers; equal for rows of one group, by `groups_of`
    probabilities: np.ndarray | None = None  # a column for each of the run's `classes`


@dataclass(frozen=True, eq=False)
class ValAnswers:
    """The rows that chose a run's settings."""

    ids: np.ndarray
    labels: np.ndarray
    predicted: np.ndarray
    losses: np.ndarray  # log-losses; infinite with no probabilities


@dataclass(frozen=True)
class Difference:
    """A run's macro-F1 minus the leader's, on the test rows that both have."""

    against: str
    against_run: str | None
    n_paired: int
    macro_f1: float
    interval: tuple[float, float]
    p_value: float  # after Holm's correction over the table
    uncorrected_p_value: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Run:
    id: str | None  # None if the store could not be written to
    created: str = ""
    setup: str
    classifier: str
    dataset: str
    dataset_version: int
    versions: list[str]  # the paths of the feature versions that were read
    features: list[dict[str, Any]] = field(default_factory=list)
    precision: str | None = None
    key: str | None = None  # equal for runs of the same versions, labels and options

    protocol: str = "splits"
    train_split: str | None = None
    val_split: str | None = None  # where the rows of its saved val answers stand
    test_split: str
    n_train: int | None = None
    n_val: int | None = None
    n_test: int
    n_answered: int
    n_groups: int | None = None  # among the test rows; None in a run saved before groups were counted
    n_cut: int = 0  # test rows whose text was cut to a model's length limit
    n_copies: int = 0  # test rows that show just what a train row shows
    left_out: dict[str, dict[str, int]] = field(default_factory=dict)  # split -> label -> rows
    overlap: dict[str, int] = field(default_factory=dict)  # column -> test rows whose cell stands in train

    options: dict[str, Any] = field(default_factory=dict)  # what was asked for
    settings: dict[str, Any] = field(default_factory=dict)  # what val chose
    candidates: list[dict[str, Any]] = field(default_factory=list)
    curves: dict[str, list[float | None]] = field(default_factory=dict)
    classes: list[str]

    val_macro_f1: float | None = None
    macro_f1: float
    interval: list[float]
    accuracy: float
    f1: dict[str, float]
    confusion: dict[str, dict[str, int]]
    answered_macro_f1: float | None = None  # over the answered rows alone, if some had no answer
    without_copies: dict[str, Any] | None = None  # `macro_f1` and `interval` on the other test rows
    baseline: dict[str, Any]  # always answering train's commonest label
    seeds: dict[str, Any] | None = None
    control: dict[str, Any] | None = None
    details: dict[str, Any] = field(default_factory=dict)  # whatever else a kind of run records
    notes: list[str] = field(default_factory=list)

    # These two are set by `rank`, and not saved.
    difference: Difference | None = None
    shared_val_macro_f1: float | None = None  # on the val rows that the table's runs share, if theirs differ

    store: Store
    file: Callable[[str], bytes]

    def __repr__(self) -> str:
        return f"<Run {self.id}: {self.classifier} on {self.setup}, macro-F1 {self.macro_f1:.3f}>"

    @property
    def guessing(self) -> dict[str, Any]:
        """What guessing by the test's label shares scores. In a large test, no blind guess can expect more."""
        shares = {label: sum(counts.values()) / self.n_test for label, counts in self.confusion.items()}
        return {"macro_f1": 1 / len(shares), "f1": shares}

    @cached_property
    def predictions(self) -> Predictions:
        return Predictions(**self.arrays(PREDICTIONS))

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        try:
            return _unpack(self.file(name))
        except (ValueError, zipfile.BadZipFile) as error:
            raise DamagedError(f"{name} of the run {self.id} holds no plain arrays. Evaluate again.") from error

    def to_json(self) -> dict[str, Any]:
        names = [each.name for each in fields(self) if each.name not in ("id", "store", "file")]
        record = {name: getattr(self, name) for name in (*names, "guessing")}
        difference = self.difference and vars(self.difference)
        return {"setup": self.setup, "run": self.id, **record, "difference": difference}


def load_run(store: Location, run_id: str) -> Run:
    store = open_store(store)
    return from_record(store, store.runs.load(run_id))


def list_runs(store: Location, dataset: str | None = None) -> list[Run]:
    """Oldest first."""
    store = open_store(store)
    return [from_record(store, record) for record in store.runs.list(dataset)]


def from_record(store: Store, record: Mapping[str, Any]) -> Run:
    known = {each.name for each in fields(Run)} - {"difference", "shared_val_macro_f1", "store", "file"}
    try:
        facts = {name: record[name] for name in known & record.keys()}
        return Run(**facts, store=store, file=partial(store.runs.file, record["id"]))
    except TypeError as error:
        raise DamagedError(f"The run {record['id']} lacks its scores. Remove it with `fstore rm`.") from error


def pack(arrays: Mapping[str, np.ndarray | None]) -> bytes:
    """An .npz file. Strings are held as JSON, since NumPy's own would each take the room of the longest."""
    plain = {}
    for name, array in arrays.items():
        if array is not None and array.dtype.kind in "OUT":
            plain[name + AS_JSON] = np.frombuffer(json.dumps(array.tolist()).encode(), np.uint8)
        elif array is not None:
            plain[name] = array
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **plain)
    return file.getvalue()


def _unpack(data: bytes) -> dict[str, np.ndarray]:
    arrays = {}
    for name, array in np.load(io.BytesIO(data), allow_pickle=False).items():
        if name.endswith(AS_JSON) and array.dtype == np.uint8:
            arrays[name.removesuffix(AS_JSON)] = for_caller(strings(json.loads(array.tobytes())))
        else:
            arrays[name] = for_caller(array) if array.dtype.kind == "U" else array
    return arrays
