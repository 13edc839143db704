"""Running the same rows through torch and through an export, to compare their vectors and their speed."""

import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice

import numpy as np
import torch

from featurestore.engine.onnx.rows import Row
from featurestore.engine.onnx.runner import OnnxRunner
from featurestore.engine.rows.prepare import threads
from featurestore.engine.rows.rejection import accepted_prompts, picture_or_reason
from featurestore.engine.rows.windows import Vectors
from featurestore.engine.torch.runners import Runner
from featurestore.models.base import Model, Prompt
from featurestore.models.views import View
from featurestore.util.runtimes.devices import float32_products

ALONE = 8  # of a group's rows, how many also run in batches of one
SHORTEST_TIMING = 0.25  # seconds


def prompts_of(model: Model, rows: Sequence[Row]) -> list[Prompt]:
    """The prompts of those rows that the model's tokenizer or image processor accepts."""
    if isinstance(rows[0][0], str):
        return accepted_prompts(model, rows)  # type: ignore[arg-type]
    pictures = [picture_or_reason(model, image) for [image] in rows]  # type: ignore[arg-type]
    return accepted_prompts(model, [[picture] for picture in pictures if not isinstance(picture, str)])


def vectors_of(runner: Runner, rows: Sequence[Row], views: Sequence[View]) -> Vectors:
    prompts = prompts_of(runner.model, rows)
    places, vectors = _run(runner, prompts, list(runner.batches(prompts)), views)
    return {view: values[np.argsort(places)] for view, values in vectors.items()}


def cases(
    runner: OnnxRunner, groups: Mapping[str, Sequence[Row]], wanted: Mapping[str, Vectors], views: Sequence[View]
) -> Iterator[tuple[str, tuple[Vectors, Vectors]]]:
    """Each group of rows at batch 1 and at the largest batch: the export's vectors, and those that it should give."""
    for group, rows in groups.items():
        prompts = prompts_of(runner.model, rows)
        full = [list(islice(cycle(batch), runner.largest_batch(batch[0]))) for batch in runner.batches(prompts)]
        for size, batches in (("batch 1", [[prompt] for prompt in prompts[:ALONE]]), ("the largest batch", full)):
            places, got = _run(runner, prompts, batches, views)
            # A row that was repeated to fill a batch counts once, by its last copy.
            rows_run, last = np.unique(places[::-1], return_index=True)
            got = {view: values[::-1][last] for view, values in got.items()}
            yield f"{group} at {size}", (got, {view: values[rows_run] for view, values in wanted[group].items()})


def rows_per_second(runner: Runner, rows: Sequence[Row], views: Sequence[View]) -> float:
    """The better of two timings of prepared rows, repeated until every stream is kept busy for a while."""
    prompts = prompts_of(runner.model, rows)
    while len(list(runner.batches(prompts))) < 2 * runner.streams:
        prompts *= 2
    while (seconds := _seconds(runner, prompts, views)) < SHORTEST_TIMING:
        prompts *= 2
    return len(prompts) / min(seconds, _seconds(runner, prompts, views))


def _seconds(runner: Runner, prompts: list[Prompt], views: Sequence[View]) -> float:
    started = time.perf_counter()
    _run(runner, prompts, list(runner.batches(prompts)), views)
    return time.perf_counter() - started


def _run(
    runner: Runner, prompts: list[Prompt], batches: list[list[Prompt]], views: Sequence[View]
) -> tuple[np.ndarray, Vectors]:
    """Run batches on the threads that a job would use. Gives each vector's place among `prompts` too."""

    @torch.inference_mode()
    def embed(batch: list[Prompt]) -> Vectors:
        return runner.embed(runner.collate(batch), views)

    with (
        float32_products(tf32=False),
        threads(runner.streams, max(1, torch.get_num_threads() // runner.streams)) as streams,
    ):
        results = list(streams.map(embed, batches))
    place = {prompt: index for index, prompt in enumerate(prompts)}
    places = np.array([place[prompt] for batch in batches for prompt in batch])
    return places, {view: np.concatenate([result[view] for result in results]) for view in results[0]}
