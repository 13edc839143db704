"""The arrays that a run saves beside its record. They hold no pickle, so loading them runs no code."""

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from featurestore.util.arrays.strings import as_objects, for_caller

PREDICTIONS = "predictions.npz"
DRAWS = "draws.npz"  # the answers of a few-shot run's draws after the first
VAL = "val.npz"
WEIGHTS = "weights.npz"
AS_JSON = ".json"  # ends the name of an array of strings, which is held as the bytes of a JSON list


@dataclass(frozen=True, eq=False)
class Predictions:
    """The test rows of a run.

    Attributes:
        ids: The rows' ids.
        labels: Their true labels.
        predicted: The run's labels, with "" where a row got no answer.
        groups: Equal numbers for the rows of one group, or None if each row stands alone.
        probabilities: A column for each of the run's `classes`, if it has probabilities.
    """

    ids: np.ndarray
    labels: np.ndarray
    predicted: np.ndarray
    groups: np.ndarray | None = None
    probabilities: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class ValAnswers:
    """The rows that chose a run's settings."""

    ids: np.ndarray
    labels: np.ndarray
    predicted: np.ndarray
    losses: np.ndarray  # infinite with no probabilities
    probabilities: np.ndarray | None = None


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


def unpack(data: bytes) -> dict[str, np.ndarray]:
    arrays = {}
    for name, array in np.load(io.BytesIO(data), allow_pickle=False).items():
        if name.endswith(AS_JSON) and array.dtype == np.uint8:
            arrays[name.removesuffix(AS_JSON)] = for_caller(as_objects(json.loads(array.tobytes())))
        else:
            arrays[name] = for_caller(array) if array.dtype.kind == "U" else array
    return arrays
