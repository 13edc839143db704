"""The settings of fine-tuning. The defaults are the paper's."""

import math
from dataclasses import asdict, dataclass

from featurestore.errors import InputError
from featurestore.generative.task import Asking

WARMUP = 0.02


class Tuning(Asking, total=False):
    """With the fields of Schedule as further keywords."""

    rank: int
    alpha: float
    dropout: float
    lr: float
    epochs: float
    max_steps: int | None
    batch_size: int
    accumulation: int
    validations: int
    max_words: int
    seed: int


@dataclass(frozen=True)
class Schedule:
    rank: int = 16
    alpha: float = 16.0
    dropout: float = 0.05
    lr: float = 2e-5
    epochs: float = 3.0
    max_steps: int | None = None
    batch_size: int = 2
    accumulation: int = 4
    validations: int = 10
    max_words: int = 768
    seed: int = 0

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if name not in ("dropout", "seed") and value is not None and not 0 < value < math.inf:
                raise InputError(f"--{name.replace('_', '-')} must be above 0, not {value}.")
        if not (0 <= self.dropout < 1 and 0 <= self.seed < 2**32):
            raise InputError("--dropout must be at least 0 and below 1, and --seed from 0 to 4,294,967,295.")

    def steps(self, rows: int) -> int:
        return self.max_steps or math.ceil(self.epochs * math.ceil(rows / (self.batch_size * self.accumulation)))
