"""A resident encoder on ONNX graphs. It imports neither torch nor transformers."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np

from featurestore.datasets.cells import ImageRef, UnreadableImage
from featurestore.engine.onnx.runtime.arrays import text_arrays
from featurestore.engine.onnx.runtime.options import GRAPH, open_session
from featurestore.engine.onnx.standalone.pixels import ImageSteps
from featurestore.engine.onnx.standalone.texts import TextPreparer, TextSteps
from featurestore.engine.resident import Content, Outcome, ResidentEncoder
from featurestore.errors import InputError
from featurestore.models.prompts.prompt import Prompt
from featurestore.util.batching import padded_batches

# What one thread computes at a time. Larger batches fall out of a core's cache.
BATCH_TOKENS = 512
BATCH_IMAGES = 2
GPU_BATCHES = 32  # a card takes this many times as much
NOT_FINITE = "the model gave NaN or infinity"

Batch = tuple[list[int], dict[str, np.ndarray]]  # some contents' places, and the graph's inputs for them


class Graph(msgspec.Struct, frozen=True):
    """One tower's graph, and how its rows are prepared."""

    precision: str
    gate: str  # how close it came to torch, in words
    may_pad: bool = True
    text: TextSteps | None = None
    image: ImageSteps | None = None


class GraphEncoder(ResidentEncoder):
    """Runs each tower's graph, which lies in the tower's folder."""

    def __init__(
        self,
        folders: Mapping[str, Path],
        graphs: Mapping[str, Graph],
        views: Mapping[str, Sequence[str]],
        device: str | None,
        threads: int,
    ) -> None:
        super().__init__(views)
        self.graphs = graphs
        gpu = _gpu(device, graphs)
        self._scale = threads if gpu is None else GPU_BATCHES
        self._sessions = {tower: open_session(folders[tower] / GRAPH, gpu, threads, copy=True) for tower in graphs}
        self._inputs = {tower: [each.name for each in self._sessions[tower].get_inputs()] for tower in graphs}
        if "text" in graphs and graphs["text"].text:
            self._prompts = TextPreparer(graphs["text"].text, folders["text"])

    def compute(self, tower: str, contents: Sequence[Content]) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        views = self.views[tower]
        batches = self._text_batches if tower == "text" else self._image_batches
        for places, arrays in batches(contents, outcomes):
            matrices = self._sessions[tower].run(views, {name: arrays[name] for name in self._inputs[tower]})
            finite = np.isfinite(np.hstack(matrices)).all(axis=1).tolist()
            for index, place in enumerate(places):
                vectors = {view: matrix[index] for view, matrix in zip(views, matrices, strict=True)}
                outcomes[place] = vectors if finite[index] else NOT_FINITE
        return [outcomes[place] for place in range(len(contents))]

    def count_tokens(self, contents: Sequence[Content]) -> list[int]:
        return [prompt.extras.get("length", prompt.tokens) for prompt in self._prompts(contents)]

    def truncated(self, tower: str, contents: Sequence[Content]) -> list[bool]:
        """Whether each content was cut to the model's limit."""
        if tower != "text" or not contents:
            return [False] * len(contents)
        return [prompt.truncated for prompt in self._prompts(contents)]

    def _text_batches(self, contents: Sequence[Content], outcomes: dict[int, Outcome]) -> Iterator[Batch]:
        """Texts of like length together. A model that padding would disturb gets one length at a time."""
        places = {prompt: place for place, prompt in enumerate(self._prompts(contents))}
        groups: dict[int, list[Prompt]] = {}
        for prompt, place in places.items():
            if prompt.tokens:
                groups.setdefault(0 if self.graphs["text"].may_pad else prompt.tokens, []).append(prompt)
            else:
                outcomes[place] = "the model's tokenizer finds no tokens in the text"
        for group in groups.values():
            for batch in padded_batches(group, lambda prompt: prompt.tokens, BATCH_TOKENS * self._scale):
                yield [places[prompt] for prompt in batch], text_arrays(batch, self._prompts.steps.pad_id)

    def _image_batches(self, contents: Sequence[Content], outcomes: dict[int, Outcome]) -> Iterator[Batch]:
        """The images that can be read. Why each other one can't is put among the outcomes."""
        from featurestore.datasets import open_image

        steps = self.graphs["image"].image
        pixels = {}
        for place, (image,) in enumerate(contents):
            assert steps is not None and isinstance(image, ImageRef)
            try:
                pixels[place] = steps(open_image(image))
            except UnreadableImage as problem:
                outcomes[place] = str(problem)
        readable = list(pixels)
        size = BATCH_IMAGES * self._scale
        for start in range(0, len(readable), size):
            places = readable[start : start + size]
            yield places, {"pixel_values": np.stack([pixels[place] for place in places])}


def _gpu(device: str | None, graphs: Mapping[str, Graph]) -> int | None:
    """The number of the card that was asked for. Finding it takes torch, which also brings the CUDA libraries."""
    if device in (None, "cpu"):
        return None
    if any(graph.precision == "int8" for graph in graphs.values()):
        raise InputError("An int8 graph runs only on a CPU. Leave out --device, or package the run in fp32.")
    from featurestore.engine.onnx.runtime import providers

    return providers.require("cuda", device).index or 0
