"""Graphs that Optimum made, brought into the form that our own have."""

from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from featurestore.engine.onnx.graph.tracing import OPSET, PROJECTED, hushed, states_name
from featurestore.engine.onnx.runtime.feeds import IMAGE_INPUTS, TEXT_INPUTS
from featurestore.errors import InputError

# Ours, and what else it may be called, the likeliest first. Only SigLIP's pooler output is already projected.
OUTPUTS = {
    states_name(None): (states_name(None), "token_embeddings"),
    PROJECTED: ("text_embeds", "image_embeds", "pooler_output"),
}


def graph_file(path: str | Path) -> Path:
    """A graph's file, or the folder that Optimum wrote."""
    given = Path(path).expanduser()
    if file := next(filter(Path.is_file, (given, given / "model.onnx", given / "onnx" / "model.onnx")), None):
        return file
    raise InputError(f"There is no graph at {given}. Give --graph an .onnx file, or a folder with model.onnx.")


def tower_of_graph(file: Path) -> str:
    names = [value.name for value in _load(file).graph.inputs if not value.is_initializer()]
    for tower, known in (("text", TEXT_INPUTS), ("image", IMAGE_INPUTS)):
        if known[0] in names and set(names) <= set(known):
            return tower
    raise InputError(
        f"{file} takes {', '.join(map(str, names)) or 'no input'}, so it is not one text or image encoder. "
        "Export each tower by itself, for feature extraction."
    )


def adopt(file: Path, half: bool) -> ir.Model:
    from onnxscript.version_converter import convert_version

    model = ir.external_data.load_to_model(_load(file))  # its own files may move or change later
    graph = model.graph
    outputs = {value.name: value for value in model.graph.outputs}
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    for ours, aliases in OUTPUTS.items():
        if found := next((outputs[name] for name in aliases if name in outputs), None):
            found.name = ours
    if not any(value.name == states_name(None) for value in graph.outputs):
        raise InputError(f"{file} has no output named last_hidden_state. Export it for feature extraction.")
    with hushed():
        convert_version(model, OPSET, fallback=True)
        ShapeInferencePass(strict_mode=False, check_type=False)(model)
        model = _halved(model) if half else model
    model.ir_version = 10
    return model


def _load(file: Path) -> ir.Model:
    from google.protobuf.message import DecodeError

    try:
        return ir.load(file, format="protobuf")
    except DecodeError as error:
        raise InputError(f"{file} is not an ONNX graph, or is truncated. Fetch or export it again.") from error


def _halved(model: ir.Model) -> ir.Model:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = ir.from_proto(convert_float_to_float16(ir.to_proto(model), disable_shape_infer=True))
    model.graph.sort()  # its casts were added at the end
    return model
