"""Masked pooling as the end of a graph, so that only vectors leave the device."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from featurestore.engine.onnx.graph.tracing import OPSET, PROJECTED, hushed, states_name
from featurestore.engine.onnx.runtime.arrays import LENGTHS
from featurestore.errors import ModelError
from featurestore.models.families.any_vision import as_positions
from featurestore.models.views import View


class _Pooler(torch.nn.Module):
    """One float32 vector for each view. Every view is given the encoder's output that it reads."""

    def __init__(self, views: Sequence[View], sentence_head: Any, leading_tokens: int) -> None:
        super().__init__()
        self.views = views
        self.head = sentence_head
        self.leading_tokens = leading_tokens

    def forward(self, sources: list[torch.Tensor], lengths: torch.Tensor | None) -> list[torch.Tensor]:
        return [self._pool(view, source.float(), lengths) for view, source in zip(self.views, sources, strict=True)]

    def _pool(self, view: View, source: torch.Tensor, lengths: torch.Tensor | None) -> torch.Tensor:
        if view.pooling == PROJECTED:
            return source.clone()
        states = as_positions(source)
        if view.pooling == "cls":
            return states[:, 0]
        if view.pooling == "patches":
            return states[:, 0 if source.ndim == 4 else self.leading_tokens :].mean(1)
        if lengths is None:
            return states[:, -1] if view.pooling == "last" else states.mean(1)
        positions = torch.arange(states.shape[1])
        ends = lengths[:, None]
        if view.pooling == "sentence":
            return self._sentence(states, positions, ends)
        chosen = (positions == ends - 1 if view.pooling == "last" else positions < ends).float()
        return (chosen[:, None] @ states)[:, 0] / chosen.sum(1, keepdim=True)

    def _sentence(self, states: torch.Tensor, positions: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        # The pipeline's own way to leave out a prompt branches on values, so it can't be traced.
        start = 0 if self.head.steps[0].include_prompt else self.head.prompt_length
        features = {"token_embeddings": states, "attention_mask": ((positions >= start) & (positions < ends)).long()}
        return self.head.steps(features)["sentence_embedding"][:, : self.head.width]


def append_pooling(
    model: ir.Model, views: Sequence[View], width: int, sentence_head: Any, is_text: bool, leading_tokens: int = 0
) -> None:
    """Replace an encoder's outputs with one for each view."""
    graph = model.graph
    outputs = {value.name: value for value in model.graph.outputs}
    names = [PROJECTED if view.pooling == PROJECTED else states_name(view.layer) for view in views]
    for view, name in zip(views, names, strict=True):
        if name not in outputs:
            raise ModelError(f"The graph has no output for the {view} view. Use the default exporter for that view.")
    sources = [outputs[name] for name in names]
    pooler = _traced(_Pooler(views, sentence_head, leading_tokens), sources, width, is_text)

    taken = {LENGTHS, *map(str, views)}  # a tracer names values after their operators, such as "mean"
    for value in (value for node in graph.all_nodes() for value in node.outputs if value.name in taken):
        value.name = f"encoder/{value.name}"
    for placeholder, source in zip(pooler.inputs, sources, strict=False):
        placeholder.replace_all_uses_with(source)
    if is_text:
        lengths = ir.val(LENGTHS, ir.DataType.INT64, ["rows"])
        pooler.inputs[-1].replace_all_uses_with(lengths)
        graph.inputs.append(lengths)
    vectors = list(pooler.outputs)
    _move(pooler, graph)
    graph.outputs[:] = vectors
    for view, vector in zip(views, vectors, strict=True):
        vector.name = str(view)
        vector.shape = ir.Shape([None, None])


def _traced(pooler: _Pooler, sources: Sequence[ir.Value], width: int, is_text: bool) -> ir.Graph:
    """The width is fixed only for a sentence pipeline, whose layers need it."""
    examples = []
    axes = []
    for view, source in zip(pooler.views, sources, strict=True):
        shape = {2: (2, width), 3: (2, 7, width), 4: (2, width, 3, 5)}[len(source.shape or "blw")]
        examples.append(torch.zeros(shape, dtype=torch.float16 if source.dtype == ir.DataType.FLOAT16 else None))
        axes.append(dict.fromkeys(range(len(shape) - (view.pooling == "sentence")), torch.export.Dim.DYNAMIC))
    lengths, lengths_axes = (torch.tensor([7, 3]), {0: torch.export.Dim.DYNAMIC}) if is_text else (None, None)
    with hushed():
        program = torch.onnx.export(
            pooler.eval(), (examples, lengths), dynamic_shapes=(axes, lengths_axes), opset_version=OPSET
        )
    assert program is not None
    return program.model.graph


def _move(source: ir.Graph, target: ir.Graph) -> None:
    """Names get a prefix and shapes are dropped, since both graphs number theirs from the same start."""
    nodes = list(source)
    weights = list(source.initializers.values())
    source.outputs.clear()
    source.initializers.clear()
    source.remove(nodes)
    for node in nodes:
        node.name = f"pooling/{node.name}"
        for value in node.outputs:
            value.name = f"pooling/{value.name}"
            value.shape = None
    for weight in weights:
        weight.name = f"pooling/{weight.name}"
        target.register_initializer(weight)
    target.extend(nodes)
