"""Loading a model into torch, and fitting its batches and kernels to the device."""

import logging
from contextlib import AbstractContextManager, nullcontext

import torch

from featurestore.devices import free_memory
from featurestore.engine.cpu_kernels import tune_for_cpu
from featurestore.engine.runners import PackedRunner, PaddedRunner, Runner
from featurestore.models import families
from featurestore.models.base import Model, PackedModel

log = logging.getLogger(__name__)

CPU_TOKENS = 1024  # larger batches fall out of the cache
CPU_LANES = 2  # two batches on half the cores each keep cores busier than one batch on all
GPU_ELEMENTS = 16384 * 4096  # tokens × width; past this, matrix products get no faster
ACTIVATION_WIDTHS = 48  # a layer's peak working memory for one token, in multiples of the width
WORTH_COMPILING = 2e16  # operations: about two minutes of an A100, of which compiling saves a fifth


def torch_runner(model: Model, device: torch.device, width: int) -> Runner:
    with families.explained(model.checkpoint):
        model.load(device)
    for module in model.network.modules():
        if isinstance(module, torch.nn.MultiheadAttention):
            module.requires_grad_()  # with frozen weights, torch's matmul copies them once for every position
    budget = token_budget(device, width, model.dtype)
    runner = PackedRunner(model, budget) if isinstance(model, PackedModel) else PaddedRunner(model, budget)
    if device.type == "cpu":
        tune_for_cpu(model)
        # bitsandbytes rearranges its weights during the first batch.
        if model.thread_safe and model.recipe.precision != "nf4":
            runner.lanes = min(CPU_LANES, torch.get_num_threads())
    return runner


def token_budget(device: torch.device, width: int, dtype: torch.dtype) -> int:
    if device.type != "cuda":
        return CPU_TOKENS if device.type == "cpu" else 4 * CPU_TOKENS
    width = max(width, 1024)
    fitting = int(0.8 * free_memory(device)) // (ACTIVATION_WIDTHS * width * dtype.itemsize)
    return max(256, min(GPU_ELEMENTS // width, fitting))


def compile_if_worthwhile(model: Model, tokens: float) -> None:
    """Compile the repeated layers when a job of this many tokens is long enough to repay it."""
    blocks = [block for block in model.blocks() if block._compiled_call_impl is None]
    linears = (module for block in blocks for module in block.modules() if hasattr(module, "in_features"))
    operations = 2 * tokens * sum(linear.in_features * linear.out_features for linear in linears)
    # Eight-bit layers are slower than bf16 until their scaling is fused, so they repay it much sooner.
    threshold = WORTH_COMPILING / (10 if model.recipe.precision in ("int8", "fp8") else 1)
    if model.device.type == "cuda" and model.dtype != torch.float32 and operations > threshold:
        log.info("Compiling the model's layers, which takes some seconds once.")
        for block in blocks:
            block.compile(dynamic=True)


def compiler_settings(device: torch.device) -> AbstractContextManager[None]:
    """All layer classes enter through one function, so they share its limit on variants. Past it, or on a machine
    with no C compiler, layers run uncompiled."""
    if device.type != "cuda":
        return nullcontext()
    return torch._dynamo.config.patch(recompile_limit=32, suppress_errors=True)
