"""Opening a graph in ONNX Runtime. Jobs and packages share these options, and a package loads no torch."""

from pathlib import Path
from typing import Any

import numpy as np

from featurestore.errors import ModelError
from featurestore.util.runtimes.ort import onnxruntime as ort

GRAPH = "model.onnx"
# On a CPU these two fused kernels take several times as long as the operators that they replace.
SLOW_ON_CPU = ["SkipLayerNormFusion", "BiasGeluFusion"]


def open_session(graph: Path, gpu: int | None = None, threads: int = 1, copy: bool = False) -> ort.InferenceSession:
    """A session on the GPU of this number, or else on the CPU, where each batch is spread over `threads`.

    With `copy` the weights are read and not mapped, so that the session outlives a write to their file.
    """
    options = ort.SessionOptions()
    options.log_severity_level = 4  # errors are raised as well
    options.intra_op_num_threads = threads
    options.enable_mem_pattern = False  # it would plan, and keep, a layout for every shape of batch
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between batches the cores are others'
    # An int8 graph that was made on a processor with VNNI would overflow on one without.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if copy and (file := graph.with_name(f"{graph.name}.data")).stat().st_size:
        weights = np.memmap(file, np.uint8, "c")
        options.add_external_initializers_from_files_in_memory([file.name], [weights], [len(weights)])
    provider, settings = _provider(gpu)
    session = ort.InferenceSession(
        graph,
        options,
        providers=[(provider, settings)],
        disabled_optimizers=SLOW_ON_CPU if gpu is None else None,
        enable_fallback=False,
    )
    if provider not in session.get_providers():
        raise ModelError(f"ONNX Runtime couldn't start its {provider}. See why with `fstore doctor`.")
    return session


def _provider(gpu: int | None) -> tuple[str, dict[str, Any]]:
    if gpu is None:
        return "CPUExecutionProvider", {}
    # TF32 would miss float32's tolerance, and an exhaustive search would run again for every batch size.
    return "CUDAExecutionProvider", {"device_id": gpu, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
