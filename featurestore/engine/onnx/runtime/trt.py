"""TensorRT engines, through its own interface: ONNX Runtime's provider links an older TensorRT than pip installs."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from featurestore.engine.onnx.plans import Plan
from featurestore.engine.onnx.runtime.arrays import LENGTHS
from featurestore.engine.onnx.runtime.providers import tensorrt
from featurestore.errors import ModelError
from featurestore.models.base import Tensors

ENGINE = "model.engine"
FIRST_LENGTH = 64
Profile = tuple[tuple[int, ...], ...]  # the least, the typical and the largest shape of a batch


def profiles(plan: Plan, shape: Sequence[int | None], most_tokens: int) -> Iterator[Profile]:
    """Lengths double from one profile to the next, so that none needs room for the largest batch of the longest rows.

    `most_tokens` is the length limit, or the patches of one image.
    """
    if shape[0] is not None:
        rows = plan.largest_batch(most_tokens)
        yield tuple((count, *map(int, shape)) for count in (1, min(plan.batch.typical, rows), rows))  # type: ignore[arg-type]
        return
    shortest = 1
    while shortest <= most_tokens:
        longest = min(max(FIRST_LENGTH, 2 * (shortest - 1)), most_tokens)
        typical = min(max(plan.length.typical, shortest), longest)
        typical_rows = min(plan.batch.typical, plan.largest_batch(typical))
        yield (1, 1), (typical_rows, typical), (plan.largest_batch(shortest), longest)
        shortest = longest + 1


def build_engine(graph: Path, plan: Plan, shapes: Sequence[Profile], architecture: str | None = None) -> Path:
    """For the current GPU; or, with TensorRT for RTX and no GPU at all, for an architecture such as "SM80"."""
    trt = tensorrt()
    builder = trt.Builder(_logger())
    # Strong typing takes each layer's precision from the graph. From TensorRT 11 on there is no other kind.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, _logger())
    if not parser.parse_from_file(str(graph)):
        reason = parser.get_error(0).desc().strip() if parser.num_errors else "no reason given"
        raise ModelError(f"TensorRT can't parse the graph: {reason}.\nIt takes only graphs without fused operators.")

    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, int(plan.workspace_gib * 2**30))
    config.clear_flag(trt.BuilderFlag.TF32)
    if trt.__name__ == "tensorrt_rtx":  # which otherwise builds for RTX cards only
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, architecture or "CURRENT"), 0)
    for sizes in shapes:
        profile = builder.create_optimization_profile()
        for name in (network.get_input(index).name for index in range(network.num_inputs)):
            profile.set_shape(name, *(size[:1] if name == LENGTHS else size for size in sizes))
        config.add_optimization_profile(profile)
    if (engine := builder.build_serialized_network(network, config)) is None:
        raise ModelError(
            "TensorRT couldn't build an engine. Lower the plan's batch_tokens, or raise its workspace_gib."
        )
    graph.with_name(ENGINE).write_bytes(engine)
    return graph.with_name(ENGINE)


class TrtSession:
    def __init__(self, engine: Path, device: torch.device) -> None:
        trt = tensorrt()
        self.device = device
        self.stream = torch.cuda.Stream(device)
        with torch.cuda.device(device):
            self.runtime = trt.Runtime(_logger())  # must outlive its engine
            self.engine = self.runtime.deserialize_cuda_engine(engine.read_bytes())
            self.context = self.engine and self.engine.create_execution_context()
        if not self.context:
            raise ModelError("TensorRT couldn't load the engine. Free the GPU's memory, or lower batch_tokens.")
        names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        self.inputs = [name for name in names if self.engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.outputs = [name for name in names if name not in self.inputs]

    def run(self, tensors: Tensors, outputs: list[str]) -> list[np.ndarray]:
        context = self.context
        held = {name: tensor.contiguous() for name, tensor in tensors.items()}
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            if (profile := self._profile(held)) != context.active_optimization_profile:
                context.set_optimization_profile_async(profile, self.stream.cuda_stream)
            fits = all(context.set_input_shape(name, tuple(tensor.shape)) for name, tensor in held.items())
            for name in self.outputs if fits else ():
                held[name] = torch.empty(tuple(context.get_tensor_shape(name)), dtype=torch.float32, device=self.device)
            bound = fits and all(context.set_tensor_address(name, tensor.data_ptr()) for name, tensor in held.items())
            if not (bound and context.execute_async_v3(self.stream.cuda_stream)):
                raise ModelError("TensorRT couldn't run a batch. Export the model again, or use --backend onnx.")
            return [held[name].cpu().numpy() for name in outputs]

    def _profile(self, tensors: Tensors) -> int:
        """The first whose largest shape holds the batch."""
        name = next(name for name in self.inputs if name != LENGTHS)
        count = self.engine.num_optimization_profiles
        largest = (self.engine.get_tensor_profile_shape(name, index)[2] for index in range(count))
        holds = [all(np.less_equal(tensors[name].shape, tuple(shape))) for shape in largest]
        return int(np.argmax(holds))


@cache
def _logger() -> Any:
    """TensorRT keeps the first logger that it is given, for the life of the process."""
    return tensorrt().Logger(tensorrt().Logger.ERROR)
