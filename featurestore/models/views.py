"""Ways to pool a row's states into one vector, and their names."""

from collections.abc import Sequence
from typing import NamedTuple

from featurestore.errors import InputError

TOKEN_POOLINGS = ("mean", "cls", "last")
POOLINGS = (*TOKEN_POOLINGS, "projected", "sentence")


class View(NamedTuple):
    """One pooling of one layer's states, named as in `mean` or `cls-l3`."""

    pooling: str
    layer: int | None = None  # None is the model's output; 0 is its embeddings

    def __str__(self) -> str:
        return self.pooling if self.layer is None else f"{self.pooling}-l{self.layer}"

    @classmethod
    def parse(cls, name: str) -> "View":
        pooling, _, layer = name.partition("-l")
        return cls(pooling, int(layer) if layer else None)


def views_for(poolings: Sequence[str], layers: Sequence[int], offered: Sequence[str], depth: int) -> list[str]:
    """Each pooling of each layer, for a model with `depth` layers. The last layer is the model's output."""
    if unknown := [pooling for pooling in poolings if pooling not in offered]:
        raise InputError(f"This model has no {unknown[0]!r} view. Give --pooling one of: {', '.join(offered)}.")
    if layers and not depth:
        raise InputError("This model has no numbered layers. Leave out --layer.")
    if beyond := [layer for layer in layers if not -depth - 1 <= layer <= depth]:
        raise InputError(f"There is no layer {beyond[0]}. Give --layer 0 to {depth}, or -1 for the last.")
    numbers = [None if layer in (-1, depth) else layer % (depth + 1) for layer in layers] or [None]
    if layers and not set(poolings) & set(TOKEN_POOLINGS):
        poolings = [*poolings, "mean"]
    views = (View(pooling, layer if pooling in TOKEN_POOLINGS else None) for pooling in poolings for layer in numbers)
    return list(dict.fromkeys(map(str, views)))
