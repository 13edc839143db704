"""ONNX Runtime sessions. The CPU and CUDA share one path, on which torch's tensors are bound where they lie."""

from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from featurestore.engine.onnx.runtime.options import open_session
from featurestore.models.base import Tensors

ELEMENT_TYPES = {torch.int64: np.int64, torch.float32: np.float32, torch.float16: np.float16}
OUT_OF_MEMORY = ("Failed to allocate memory", "out of memory", "bad_alloc", "ALLOC_FAILED")


class Session(Protocol):
    inputs: list[str]

    def run(self, tensors: Tensors, outputs: list[str]) -> list[np.ndarray]: ...


class OrtSession:
    def __init__(self, graph: Path, device: torch.device) -> None:
        self.device = device
        # On a CPU, each core runs a batch of its own.
        self.session = open_session(graph, None if device.type == "cpu" else device.index or 0)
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
