"""What a run would cost, without loading any weights."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from featurestore.datasets import Dataset
from featurestore.engine.backends import Machine
from featurestore.engine.plan import Work
from featurestore.engine.rows.windows import Window
from featurestore.engine.targets import Target
from featurestore.errors import StorageError
from featurestore.models.prompts.prompt import Prompt
from featurestore.models.settings import ModelSettings
from featurestore.store import Store
from featurestore.store.features.tokens import SEGMENT_TOKENS
from featurestore.util.arrays.tokens import is_token_view

log = logging.getLogger(__name__)

SAMPLE = 256
IMAGE_SAMPLE = 32  # images take longer to prepare, and differ less

Prepare = Callable[[Window], list[Prompt]]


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
    tokens = 0.0
    if works:
        with _preparing(settings, machine) as prepare:
            for work in works:
                sample = work.sample(SAMPLE)
                tokens += sum(prompt.tokens for prompt in prepare(sample.window(dataset))) * len(work) / len(sample)
    return Estimate(round(tokens), _disk_bytes(settings, targets, token_counts(settings, machine, targets)))


def check_room(store: Store, settings: ModelSettings, machine: Machine, targets: Sequence[Target]) -> None:
    """Say how large the versions with token views will be, and refuse those that the disk can't hold."""
    counts = token_counts(settings, machine, targets)
    if not any(counts):
        return
    size = _disk_bytes(settings, targets, counts)
    log.info("With about %s tokens, the vectors will take %s.", f"{sum(counts):,}", _in_units(size))
    # Until they are published, vectors also lie in parts, and pass through a scratch file in float32.
    widest = max(settings.traits.towers[target.tower].width for target in targets)
    saved = store.reusable(settings.recipe.fingerprint).part_bytes()
    needed = size + max(0, size - saved) + 4 * widest * min(max(counts), SEGMENT_TOKENS)
    free = store.storage.free_bytes()
    if free is not None and needed > free:
        raise StorageError(
            f"These token views take {_in_units(size)}, and need {_in_units(needed)} while they are written, but "
            f"{store.location} has {_in_units(free)} free. Name fewer inputs or views, or lower --max-tokens."
        )


def token_counts(settings: ModelSettings, machine: Machine, targets: Sequence[Target]) -> list[int]:
    """About how many tokens each target stores for a token view, from a sample of its rows. 0 if it has none."""
    wanted = [any(map(is_token_view, target.views)) and len(target.contents.ids) > 0 for target in targets]
    if not any(wanted):
        return [0] * len(targets)
    with _preparing(settings, machine) as prepare:
        return [_token_count(prepare, target) if counts else 0 for target, counts in zip(targets, wanted, strict=True)]


def _token_count(prepare: Prepare, target: Target) -> int:
    dataset = target.dataset
    positions = target.contents.positions
    size = IMAGE_SAMPLE if "image" in dataset.kinds(target.key.input) else SAMPLE
    sample = np.sort(np.random.default_rng(0).permutation(np.setdiff1d(positions, target.without_file))[:size])
    if not len(sample):
        return 0
    prompts = prepare(Window(np.empty(0), dataset.shown(target.key.input, target.key.split, sample), []))
    spans = [prompt.counted or (0, prompt.extras.get("length", prompt.tokens)) for prompt in prompts]
    return round(sum(stop - first for first, stop in spans) * len(positions) / len(sample))


def _disk_bytes(settings: ModelSettings, targets: Sequence[Target], token_counts: Sequence[int]) -> int:
    token_size = 4 if settings.recipe.precision == "fp32" else 2
    total = 0
    for target, tokens in zip(targets, token_counts, strict=True):
        width = settings.traits.towers[target.tower].width
        for view in target.views:
            total += tokens * (width * token_size + 4) if is_token_view(view) else len(target.contents.ids) * width * 4
    return total


@contextmanager
def _preparing(settings: ModelSettings, machine: Machine) -> Iterator[Prepare]:
    from featurestore.engine.rows.prepare import Preparer, threads

    with threads(4) as decoding:
        preparer = Preparer(settings.open(machine.trust_remote_code), decoding)
        yield lambda window: list(preparer(window).prompts)


def _in_units(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
