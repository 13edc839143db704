"""ONNX Runtime sessions. The CPU and CUDA share one path, on which torch's tensors are bound where they lie."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnxruntime as ort
import torch

from featurestore.errors import ModelError
from featurestore.models.base import Tensors

GRAPH = "model.onnx"
# On a CPU these two fused kernels take several times as long as the operators that they replace.
SLOW_ON_CPU = ["SkipLayerNormFusion", "BiasGeluFusion"]
ELEMENT_TYPES = {torch.int64: np.int64, torch.float32: np.float32, torch.float16: np.float16}
OUT_OF_MEMORY = ("Failed to allocate memory", "out of memory", "bad_alloc", "ALLOC_FAILED")


class Session(Protocol):
    inputs: list[str]

    def run(self, tensors: Tensors, outputs: list[str]) -> list[np.ndarray]: ...


class OrtSession:
    def __init__(self, graph: Path, device: torch.device) -> None:
        options = ort.SessionOptions()
        options.log_severity_level = 4  # errors are raised as well
        options.intra_op_num_threads = 1  # on a CPU, each core runs a batch of its own
        options.enable_mem_pattern = False  # it would plan, and keep, a layout for every shape of batch
        provider, settings = _provider(device)
        self.device = device
        self.session = ort.InferenceSession(
            graph,
            options,
            providers=[(provider, settings)],
            disabled_optimizers=SLOW_ON_CPU if device.type == "cpu" else None,
            enable_fallback=False,
        )
        if provider not in self.session.get_providers():
            raise ModelError(f"ONNX Runtime couldn't start its {provider}. See why with `fstore doctor`.")
        self.inputs = [value.name for value in self.session.get_inputs()]

    def run(self, tensors: Tensors, outputs: list[str]) -> list[np.ndarray]:
        binding = self.session.io_binding()
        held = {name: tensor.contiguous() for name, tensor in tensors.items()}
        for name, tensor in held.items():
            place = tensor.device.type, tensor.device.index or 0
            binding.bind_input(name, *place, ELEMENT_TYPES[tensor.dtype], tuple(tensor.shape), tensor.data_ptr())
        for name in outputs:
            binding.bind_output(name, "cpu")
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()  # ONNX Runtime reads them on a stream of its own
        try:
            self.session.run_with_iobinding(binding)
        except Exception as error:
            if any(sign in str(error) for sign in OUT_OF_MEMORY):
                raise torch.OutOfMemoryError(str(error)) from error
            raise
        return binding.copy_outputs_to_cpu()


def _provider(device: torch.device) -> tuple[str, dict[str, Any]]:
    if device.type == "cpu":
        return "CPUExecutionProvider", {}
    # TF32 would miss float32's tolerance, and an exhaustive search would run again for every batch size.
    return "CUDAExecutionProvider", {
        "device_id": device.index or 0,
        "use_tf32": 0,
        "cudnn_conv_algo_search": "HEURISTIC",
    }
