"""Dynamic int8 for the CPU, with a scale for each token and each output channel.

ONNX Runtime's own quantizer gives a whole batch one scale, so that a row's vector depends on its batch mates.
"""

import itertools
import platform
from typing import Any

import numpy as np
import onnx_ir as ir

from featurestore.engine.onnx.graph.tracing import states_name
from featurestore.errors import ModelError
from featurestore.util.runtimes import torch_compat

MIDDLE = 128  # the zero point of unsigned bytes


def quantize(model: ir.Model) -> None:
    """Replace the encoder's products with weights. Heads that project or pool stay as they are."""
    graph = model.graph
    if any(node.domain or "Quantize" in node.op_type for node in graph):
        raise ModelError("int8 needs a graph that is neither fused nor quantized yet. Adopt the plain float32 one.")
    states = next(value for value in graph.outputs if value.name == states_name(None))
    inside = _ancestors(states)
    writer = _Writer(graph)
    for node in list(graph):
        weight = node.inputs[1].const_value if node in inside and node.op_type == "MatMul" else None  # type: ignore[union-attr]
        if weight is not None and len(weight.shape) == 2:
            writer.replace(node, weight.numpy())
    graph.opset_imports["com.microsoft"] = 1


class _Writer:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.numbers = itertools.count()
        self.quantized: dict[Any, tuple[ir.Value, ir.Value]] = {}  # queries, keys and values share their input
        # Without VNNI, x86 adds products of signed and unsigned bytes in 16 bits, which overflow.
        self.signed = torch_compat.cpu_has("avx512_vnni") or platform.machine() not in ("x86_64", "AMD64")

    def replace(self, product: ir.Node, weight: np.ndarray) -> None:
        self.before = product
        activations = product.inputs[0]
        if activations not in self.quantized:
            self.quantized[activations] = self._by_token(activations)
        levels, token_scales = self.quantized[activations]
        scales = np.maximum(np.abs(weight).max(0), np.float32(1e-20)) / 127
        rounded = np.rint(weight / scales)
        weights = rounded.astype(np.int8) if self.signed else (rounded + MIDDLE).astype(np.uint8)
        zeros = np.uint8(MIDDLE), weights.dtype.type(0 if self.signed else MIDDLE)
        result = self._op("MatMulIntegerToFloat", levels, weights, token_scales, scales, *zeros, domain="com.microsoft")
        result.type = product.outputs[0].type
        result.shape = product.outputs[0].shape
        product.outputs[0].replace_all_uses_with(result)
        self.graph.remove(product, safe=True)

    def _by_token(self, values: Any) -> tuple[ir.Value, ir.Value]:
        """Bytes, and each token's scale. Only a matrix can be quantized along its rows, hence the reshaping."""
        op = self._op
        last = np.array([-1])
        peaks = op("Max", op("ReduceMax", values, last), op("Neg", op("ReduceMin", values, last)), np.float32(1e-20))
        scales = op("Div", peaks, np.float32(127))
        listed = op("Reshape", scales, last)
        zeros = op("Expand", np.uint8(MIDDLE), op("Shape", listed))
        levels = op("QuantizeLinear", op("Flatten", values, axis=-1), listed, zeros, axis=0)
        return op("Reshape", levels, op("Shape", values)), scales

    def _op(self, kind: str, *inputs: Any, domain: str = "", **attributes: Any) -> ir.Value:
        values = [value if isinstance(value, ir.Value) else self._constant(value) for value in inputs]
        node = ir.node(kind, values, attributes, domain=domain, name=f"int8/{next(self.numbers)}")
        node.outputs[0].name = f"{node.name}/output"
        self.graph.insert_before(self.before, node)
        return node.outputs[0]

    def _constant(self, array: Any) -> ir.Value:
        value = ir.val(f"int8/{next(self.numbers)}", const_value=ir.tensor(np.asarray(array)))
        self.graph.register_initializer(value)
        return value


def _ancestors(value: ir.Value) -> set[ir.Node]:
    found = set()
    stack = [value.producer()]
    while stack:
        if (node := stack.pop()) is not None and node not in found:
            found.add(node)
            stack.extend(node.predecessors())
    return found
