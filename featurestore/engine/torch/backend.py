"""A model loaded into torch, and the paths through it, from the fastest to the plainest."""

import os
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from types import MethodType

import torch

from featurestore.engine.torch.kernels import attention
from featurestore.engine.torch.kernels.cpu_setup import fuses_attention, has_onednn, suit_cpu
from featurestore.engine.torch.last_layer import LastLayer
from featurestore.engine.torch.residual import widen_residual
from featurestore.engine.torch.runners import OneRowRunner, PackedRunner, PaddedRunner, Runner
from featurestore.errors import FstoreError, InputError
from featurestore.models import families
from featurestore.models.base import Model, PackedModel, PaddedModel
from featurestore.models.quantization.nf4 import rearranges_weights
from featurestore.models.traits import Traits
from featurestore.util.runtimes import torch_compat
from featurestore.util.runtimes.devices import free_memory
from featurestore.util.switches import swap

CPU_TOKENS = 1024  # larger batches fall out of the cache
CPU_STREAMS = 2  # two batches on half the cores each keep cores busier than one batch on all
GPU_ELEMENTS = 16384 * 4096  # tokens × width; past this, matrix products get no faster
ACTIVATION_WIDTHS = 48  # a layer's peak working memory for one token, in multiples of the width
COMPILE_VARIANTS = 32  # of one layer class; past this, its new shapes run uncompiled
DISABLE = "FSTORE_DISABLE"
SPEEDUPS = ("compiled", "flash", "onednn", "packed", "padded")


@dataclass(frozen=True)
class ComputePath:
    """One way to compute a model's vectors. All ways give the same ones, but for rounding."""

    batching: str = "one-row"  # or packed, or padded
    kernels: str | None = None  # flash or onednn
    compiled: bool = False

    def __str__(self) -> str:
        return "+".join(filter(None, (self.batching, self.kernels, "compiled" if self.compiled else None)))


ONE_ROW = ComputePath()


class TorchBackend:
    """Loads a model's weights, and sets the network up for one path at a time."""

    def __init__(self, model: Model, device: torch.device, traits: Traits) -> None:
        self.model = model
        self._disabled = _disabled()
        with families.explained(model.checkpoint):
            _load(model, device)
        if device.type == "cpu":
            suit_cpu(model)
        for module in model.network.modules():
            if isinstance(module, torch.nn.MultiheadAttention):
                module.requires_grad_()  # with frozen weights, torch's matmul copies them once for every position
        if isinstance(model, PackedModel):
            model.residual_dtype = widen_residual(model.text_model, model.dtype)
        self.budget = token_budget(device, max(tower.width for tower in traits.towers.values()), model.dtype)
        concurrent = device.type == "cpu" and model.thread_safe and not rearranges_weights(model.network)
        self.streams = min(CPU_STREAMS, torch.get_num_threads()) if concurrent else 1
        self._undo = ExitStack()

    def paths(self) -> list[ComputePath]:
        """The uncompiled paths that may run here, the fastest first. The last is always the one-row path."""
        batching = "packed" if isinstance(self.model, PackedModel) else "padded"
        paths = [ComputePath(batching), ONE_ROW]
        if has_onednn(self.model.device):
            paths.insert(0, ComputePath(batching, "onednn"))
        if self._takes_flash():
            paths.insert(0, ComputePath(batching, "flash"))
        return [path for path in paths if self._disabled.isdisjoint((path.batching, path.kernels))]

    def compiled(self, path: ComputePath) -> ComputePath | None:
        """The same path with compiled layers, where compiling can help."""
        if path == ONE_ROW or path.compiled or "compiled" in self._disabled or not can_compile(self.model):
            return None
        return replace(path, compiled=True)

    def fastest(self) -> Runner:
        """The fastest path, unchecked."""
        return self.use(self.paths()[0])

    def use(self, path: ComputePath) -> Runner:
        """Set the network up for a path. Runners that were given out before no longer work."""
        self._undo.close()
        model = self.model
        runner: Runner
        if path.batching == "one-row":
            runner = OneRowRunner(model, self.budget)
        elif isinstance(model, PackedModel):
            kernel = self._attention_kernel(path)
            runner = PackedRunner(model, self.budget, kernel)
            if path.kernels == "onednn":
                runner.last_layer = LastLayer(model, self._undo)
            # On the text model alone: an image tower has no pack to attend by.
            swap(self._undo, model.text_model.config, "_attn_implementation", attention.PACKED)
            if (tower := model.windowed_tower()) is not None:
                swap(self._undo, tower.config, "_attn_implementation", attention.WINDOWS[kernel])
        else:
            assert isinstance(model, PaddedModel)
            runner = PaddedRunner(model, self.budget)
        if path.kernels == "onednn":
            from featurestore.engine.torch.kernels.cpu_layers import use_onednn  # it imports Numba

            use_onednn(model, self._undo)
        if path.compiled:
            for block in model.blocks():
                _compile(block, self._undo)
        runner.streams = self.streams
        return runner

    def _attention_kernel(self, path: ComputePath) -> attention.VarlenKernel | None:
        if path.kernels == "onednn" and fuses_attention(self.model.dtype):
            return "fused"
        return "flash" if path.kernels == "flash" else None

    def _takes_flash(self) -> bool:
        model = self.model
        if not (isinstance(model, PackedModel) and attention.has_flash(model.device, model.dtype)):
            return False
        config = model.text_model.config
        head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return head <= attention.LARGEST_FLASH_HEAD


def _load(model: Model, device: torch.device) -> None:
    """Load a model to its depth, or else whole: a few architectures count their layers by the config."""
    try:
        return model.load(device)
    except (IndexError, ValueError) as error:
        if model.depth is None or isinstance(error, FstoreError):
            raise
    model.depth = None
    model.network = None
    return model.load(device)


def _compile(block: torch.nn.Module, undo: ExitStack) -> None:
    for module in block.modules():
        # The `kernels` package wraps attention in a way that raises at any graph break. We use none of its kernels.
        if hasattr(module, "_kernel_funcs") and (unwrapped := getattr(module.forward, "__wrapped__", None)):
            swap(undo, module, "forward", MethodType(unwrapped, module))
    swap(undo, block, "forward", torch.compile(block.forward, dynamic=True))


def can_compile(model: Model) -> bool:
    return model.device.type == "cuda" and model.dtype != torch.float32 and bool(model.blocks())


def compiler_settings(path: ComputePath) -> AbstractContextManager[None]:
    """What the thread that runs a path's batches must have set."""
    if not path.compiled:
        return nullcontext()
    return torch_compat.strict_compiler(COMPILE_VARIANTS)


def token_budget(device: torch.device, width: int, dtype: torch.dtype) -> int:
    """How many tokens a batch may hold."""
    if device.type != "cuda":
        return CPU_TOKENS if device.type == "cpu" else 4 * CPU_TOKENS
    width = max(width, 1024)
    fitting = int(0.8 * free_memory(device)) // (ACTIVATION_WIDTHS * width * dtype.itemsize)
    return max(256, min(GPU_ELEMENTS // width, fitting))


def _disabled() -> set[str]:
    names = set(os.environ.get(DISABLE, "").replace(",", " ").split())
    if unknown := names.difference(SPEEDUPS):
        raise InputError(f"{DISABLE} holds {min(unknown)!r}. It takes a list of: {', '.join(SPEEDUPS)}.")
    return names
