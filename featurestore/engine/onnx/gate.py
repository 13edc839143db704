"""The parity gate: how close an export's vectors must be to those of torch in float32."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

Vectors = Mapping[str, np.ndarray]  # by view

RELATIVE_ERROR = 1e-4
CENTRED_COSINE = {"fp16": 0.999, "int8": 0.98}
# A mean could hide a graph that breaks at one length, so no case may miss 1 by more than this many times the bar's gap.
CASE_SLACK = 5


@dataclass(frozen=True)
class Verdict:
    measure: str
    figure: float  # the largest error of any row, or the mean cosine of the worst view
    bar: float
    cases: dict[str, float]
    worst_case: str
    passed: bool

    def __str__(self) -> str:
        spec, side = (".1e", "most") if self.bar == RELATIVE_ERROR else (".5g", "least")
        return (
            f"{self.measure} {self.figure:{spec}}, where at {side} {self.bar:g} passes; "
            f"the worst case is {self.worst_case}, at {self.cases[self.worst_case]:{spec}}"
        )


def judge(precision: str, cases: Mapping[str, tuple[Vectors, Vectors]], typical: Vectors) -> Verdict:
    """Compare each case's vectors from the export with torch's. `typical`, of ordinary rows, gives the centre."""
    if precision == "fp32":
        errors = {
            name: max(float(_relative_errors(got[view], want[view]).max()) for view in want)
            for name, (got, want) in cases.items()
        }
        worst = max(errors, key=errors.__getitem__)
        return Verdict("relative error", errors[worst], RELATIVE_ERROR, errors, worst, errors[worst] <= RELATIVE_ERROR)

    bar = CENTRED_COSINE[precision]
    centres = {view: _centre(vectors) for view, vectors in typical.items()}
    cosines = {
        name: np.stack([_cosines(got[view] - centre, want[view] - centre) for view, centre in centres.items()])
        for name, (got, want) in cases.items()
    }
    means = {name: float(by_view.mean(1).min()) for name, by_view in cosines.items()}
    figure = float(np.hstack(list(cosines.values())).mean(1).min())
    worst = min(means, key=means.__getitem__)
    passed = figure >= bar and 1 - means[worst] <= CASE_SLACK * (1 - bar)
    return Verdict("mean centred cosine", figure, bar, means, worst, passed)


def _centre(vectors: np.ndarray) -> np.ndarray:
    """None for a view that is the same in every row, such as the start token's embedding."""
    mean = vectors.mean(0, dtype=np.float64)
    return mean * (np.linalg.norm(vectors - mean) > 1e-5 * np.linalg.norm(vectors))


@np.errstate(all="ignore")
def _relative_errors(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1).clip(min=1e-30)
    return np.where(np.isfinite(errors), errors, np.inf)


@np.errstate(all="ignore")
def _cosines(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    cosines = (got * want).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(want, axis=1)
    return np.where(np.isfinite(cosines), cosines, 0)
