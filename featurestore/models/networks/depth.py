"""Networks that stop early: their later layers are dropped before any weight is read.

The config stays as it is, since some architectures scale their layers by the number that it gives.
"""

import re
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from featurestore.models.traits import VISION_SIDE


class Stack(NamedTuple):
    """A tower's repeated layers."""

    path: str
    layers: torch.nn.ModuleList
    owner: PreTrainedModel  # which collects their hidden states


def stopping_at(depth: int, network_class: Any, both_towers: bool) -> Any:
    """A network class whose hidden states up to `depth` are this one's, and whose output means nothing.

    A vision-language model keeps its whole image tower. With `both_towers`, that stops early too.
    """

    def __init__(self: Any, config: Any, *arguments: Any, **options: Any) -> None:
        network_class.__init__(self, config, *arguments, **options)
        towers = [config.text_config, config.vision_config] if both_towers else [config.get_text_config()]
        stacks = filter(None, (_stack(self, tower) for tower in towers))
        self.dropped_layers = [pattern for stack in stacks for pattern in _shorten(stack, depth)]

    # transformers finds a class's conversions of tensor names by its name and module.
    return type(
        network_class.__name__, (network_class,), {"__init__": __init__, "__module__": network_class.__module__}
    )


def is_dropped(network: Any, tensor: str) -> bool:
    """Whether the tensor of this name belongs to a layer that the network was built without."""
    return any(re.search(pattern, tensor) for pattern in getattr(network, "dropped_layers", ()))


def _stack(network: Any, tower: Any) -> Stack | None:
    """The layers of the tower that has this config. None where they are shared, or lie in several lists."""
    found = []
    for path, module in network.named_modules():
        is_outer_list = isinstance(module, torch.nn.ModuleList) and not re.search(r"\.\d+(\.|$)", path)
        if is_outer_list and len(module) == getattr(tower, "num_hidden_layers", None):
            found.append(Stack(path, module, _owner(network, path)))
    unread = {"decoder"} if getattr(tower, "is_encoder_decoder", False) else set()
    found = [stack for stack in found if type(stack.owner.config) is type(tower) and _avoids(stack, unread)]
    found = [stack for stack in found if _avoids(stack, set(VISION_SIDE))] or found
    return found[0] if len(found) == 1 else None


def _avoids(stack: Stack, modules: set[str]) -> bool:
    return modules.isdisjoint(stack.path.split("."))


def _owner(network: Any, path: str) -> PreTrainedModel:
    while not isinstance(network.get_submodule(path), PreTrainedModel):
        path = path.rpartition(".")[0]
    return network.get_submodule(path)


def _shorten(stack: Stack, depth: int) -> list[str]:
    """Drop the layers that `depth` doesn't need. Gives patterns for the names of their tensors."""
    # A network that lists its states by itself puts its final norm on the last, so it gets one layer more.
    kept = max(1, depth) if _records_layer_outputs(stack) else depth + 1
    dropped = range(kept, len(stack.layers))
    if dropped:
        del stack.layers[kept:]
        stack.owner.config.tie_last_hidden_states = False
    name = stack.path.rpartition(".")[2]
    return [rf"(^|\.){name}\.{number}\." for number in dropped]


def _records_layer_outputs(stack: Stack) -> bool:
    """Whether transformers' hooks collect the states: the first layer's input, and then each layer's output."""
    recorder = stack.owner.can_record_outputs.get("hidden_states")
    layer_class = getattr(recorder, "target_class", recorder)
    if not (isinstance(layer_class, type) and getattr(recorder, "capture_initial_hidden_state", True)):
        return False
    return all(isinstance(layer, layer_class) for layer in stack.layers)
