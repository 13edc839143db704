"""Ways to pool a row's states into one vector, and their names."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from featurestore.errors import InputError, suggest

TOKENS = "tokens"  # no pooling: a vector for each token
TOKEN_POOLINGS = ("mean", "cls", "last")
LAYER_POOLINGS = (*TOKEN_POOLINGS, "patches")  # those that any layer has
POOLINGS = (*LAYER_POOLINGS, "projected", "sentence")

Layer = int | Literal["all"]


class View(NamedTuple):
    """One pooling of one layer's states, named as in `mean` or `cls-l3`."""

    pooling: str
    layer: int | None = None  # None is the model's output; 0 is its embeddings

    def __str__(self) -> str:
        return self.pooling if self.layer is None else f"{self.pooling}-l{self.layer}"

    @classmethod
    def parse(cls, name: str) -> "View":
        pooling, _, layer = name.partition("-l")
        try:
            return cls(pooling, int(layer) if layer else None)
        except ValueError:
            raise InputError(f"{name!r} is not a view. Write one such as cls, projected or mean-l12.") from None


def views_for(poolings: Sequence[str], layers: Sequence[Layer], offered: Sequence[str], depth: int) -> list[str]:
    """Each pooling of each layer and of the output, for a model with `depth` layers. Layers alone give their means."""
    if unknown := [pooling for pooling in poolings if pooling not in offered]:
        raise InputError(f"This model has no {unknown[0]!r} view. Give --pooling one of: {', '.join(offered)}.")
    if layers and not depth:
        raise InputError("This model has no numbered layers. Leave out --layer.")
    numbers = [_numbered(int(layer), depth) for layer in (range(depth + 1) if "all" in layers else layers)]
    layered = [pooling for pooling in poolings if pooling in LAYER_POOLINGS] or ["mean"]
    views = [View(pooling, number) for pooling in layered for number in numbers]
    return list(dict.fromkeys(map(str, [*views, *map(View, poolings)])))


def named_views(names: Sequence[str], offered: Sequence[str], depth: int) -> list[str]:
    """The views that a user named, under the names that they are stored by: `mean-l12` of 12 layers is `mean`."""
    offered = [*offered, TOKENS] if "mean" in offered else offered
    views = []
    for pooling, layer in map(View.parse, names):
        if pooling not in offered:
            raise InputError(f"This model has no {pooling!r} view. {suggest(pooling, offered)}")
        if layer is not None and not (depth and pooling in (*LAYER_POOLINGS, TOKENS)):
            raise InputError(f"This model has no {pooling!r} view of a numbered layer. Write {pooling!r} alone.")
        views.append(View(pooling, None if layer is None else _numbered(layer, depth)))
    return list(dict.fromkeys(map(str, views)))


def depth_for(views: Iterable[str]) -> int | None:
    """The layer after which a model can stop and still give these views, or None if they need its output."""
    layers = [View.parse(view).layer for view in views]
    numbers = [layer for layer in layers if layer is not None]
    return max(numbers) if numbers and numbers == layers else None


def _numbered(layer: int, depth: int) -> int | None:
    """A layer's number from the start, or None for the last, whose states are the model's output."""
    if not -depth - 1 <= layer <= depth:
        raise InputError(f"There is no layer {layer}. This model has 0 to {depth}, and -1 is the last.")
    return None if layer in (-1, depth) else layer % (depth + 1)
