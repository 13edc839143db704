"""The default exporter: transformers' own, in this process."""

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import onnx_ir as ir
import torch

from featurestore.models.base import Tensors, states_of
from featurestore.models.networks.loading import quiet
from featurestore.util.runtimes import torch_compat

OPSET = 20
PROJECTED = "projected"


def states_name(layer: int | None) -> str:
    return "last_hidden_state" if layer is None else f"hidden_states.{layer}"


class _Encoder(torch.nn.Module):
    """One tower of a network, with outputs under the names that the rest of the pipeline reads."""

    def __init__(self, network: Any, tower: str, layers: Sequence[int]) -> None:
        super().__init__()
        self.network = network
        self.config = network.config
        self.layers = layers
        self.projector = f"get_{tower}_features" if hasattr(network, "get_text_features") else None

    def forward(self, **inputs: torch.Tensor) -> Tensors:
        if "attention_mask" in inputs:
            torch_compat.assume(inputs["attention_mask"].shape[0] == inputs["input_ids"].shape[0])
            torch_compat.assume(inputs["attention_mask"].shape[1] == inputs["input_ids"].shape[1])
        run = getattr(self.network, self.projector) if self.projector else self.network
        output = run(**inputs, output_hidden_states=bool(self.layers))
        states = {states_name(layer): value for layer, value in states_of(output, self.layers).items()}
        projected = output.pooler_output if self.projector else output.get("image_embeds")
        return states if projected is None else states | {PROJECTED: projected}


def trace(model: Any, tower: str, layers: Sequence[int], shape: Sequence[int | None]) -> ir.Model:
    """A tower of an unloaded model as a graph. `shape` is that of one row, with None for a length that varies."""
    from transformers.exporters.exporter_onnx import OnnxConfig, OnnxExporter

    model.load(torch.device("cpu"))
    model.network.config.use_cache = False
    # Tracing fixes any size of 0 or 1, and takes equal sizes for one and the same.
    sizes = (2, *(size or 7 for size in shape))
    if tower == "image":
        example = {"pixel_values": torch.zeros(sizes, dtype=model.dtype)}
    else:
        names = ["input_ids"] if shape[0] else ["input_ids", "attention_mask"]
        example = {name: torch.ones(sizes, dtype=torch.int64) for name in names}
    axes = {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate([None, *shape]) if size is None}
    config = OnnxConfig(dynamic=True, dynamic_shapes=dict.fromkeys(example, axes), opset_version=OPSET)
    with hushed():
        return OnnxExporter().export_program(_Encoder(model.network, tower, layers).eval(), example, config)[0]


@contextmanager
def hushed() -> Iterator[None]:
    """Silence an exporter, which prints its progress, warns of what the gate checks, and dumps a graph that fails."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)  # torch's loggers have levels and handlers of their own
    unread = io.StringIO()
    try:
        with quiet(), warnings.catch_warnings(action="ignore"), redirect_stdout(unread), redirect_stderr(unread):
            yield
    finally:
        logging.disable(disabled)
