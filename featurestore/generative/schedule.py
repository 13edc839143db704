"""The settings of fine-tuning."""

import math
from dataclasses import asdict, dataclass

from featurestore.errors import InputError

WARMUP = 0.02
LEAST_TRAIN_ROWS = 1000  # so many are checked in a moment
LEAST_VAL_ROWS = 256
BACKWARD_COST = 3  # training on a row takes as long as validating so many


@dataclass(frozen=True)
class Schedule:
    """The keywords of `finetune` that decide the adapter, checked."""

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

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if name not in ("dropout", "seed") and value is not None and not 0 < value < math.inf:
                raise InputError(f"--{name.replace('_', '-')} must be above 0, not {value}.")
        if not (0 <= self.dropout < 1 and 0 <= self.seed < 2**32):
            raise InputError("--dropout must be at least 0 and below 1, and --seed from 0 to 4,294,967,295.")

    def most_train_rows(self) -> int | None:
        """How many rows are worth preparing, if training stops after a fixed number of updates."""
        return self.max_steps and max(LEAST_TRAIN_ROWS, self.max_steps * self.batch_size * self.accumulation)

    def most_val_rows(self, train_rows: int) -> int:
        """How many rows a validation may take, so that it costs no more than the training since the last."""
        between = math.ceil(self.steps(train_rows) / self.validations) * self.batch_size * self.accumulation
        return max(LEAST_VAL_ROWS, BACKWARD_COST * between)

    def steps(self, rows: int) -> int:
        """How many updates training on this many rows takes."""
        return self.max_steps or math.ceil(self.epochs * math.ceil(rows / (self.batch_size * self.accumulation)))
