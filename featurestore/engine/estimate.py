"""What a run would cost, without loading any weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from featurestore.datasets import Dataset
from featurestore.engine.backends import Machine
from featurestore.engine.plan import Work
from featurestore.engine.targets import Target
from featurestore.models.settings import ModelSettings

SAMPLE = 256


@dataclass(frozen=True)
class Estimate:
    """What a dry run expects of the real one.

    Attributes:
        tokens: To compute, before prefixes are shared. It comes from a sample of the rows.
        disk_bytes: Of the new versions' vectors.
    """

    tokens: int
    disk_bytes: int


def estimate(
    settings: ModelSettings, machine: Machine, dataset: Dataset, targets: Sequence[Target], works: Sequence[Work]
) -> Estimate:
    widths = {name: tower.width for name, tower in settings.traits.towers.items()}
    floats = sum(len(target.contents.ids) * len(target.views) * widths[target.tower] for target in targets)
    return Estimate(_tokens(settings, machine, dataset, works) if works else 0, 4 * floats)


def _tokens(settings: ModelSettings, machine: Machine, dataset: Dataset, works: Sequence[Work]) -> int:
    from featurestore.engine.prepare import Preparer, threads

    total = 0.0
    with threads(4) as decoding:
        prepare = Preparer(settings.open(machine.trust_remote_code), decoding)
        for work in works:
            sample = work.sample(SAMPLE)
            total += sum(prompt.tokens for prompt in prepare(sample.window(dataset)).prompts) * len(work) / len(sample)
    return round(total)
