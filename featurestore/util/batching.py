"""Splitting work into batches of similar length, and halving those that don't fit in memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_PADDING = 1 / 16  # of the budget: about what one more batch costs
# Only CUDA raises a class of its own.
OUT_OF_MEMORY_SIGNS = ("out of memory", "can't allocate memory", "Failed to allocate memory")


def sorted_batches(
    items: Iterable[Item], length: Callable[[Item], int], size: Callable[[Item, np.ndarray], int]
) -> Iterator[list[Item]]:
    """Batch items from the longest down, so that little is padded and the first batch needs the most memory.

    `size` says how many items a batch takes, given its longest and the lengths of all that are left.
    """
    ordered = sorted(items, key=length, reverse=True)
    lengths = np.array([length(item) for item in ordered])
    start = 0
    while start < len(ordered):
        end = start + size(ordered[start], lengths[start:])
        yield ordered[start:end]
        start = end


def padded_batches(items: Iterable[Item], tokens: Callable[[Item], int], budget: int) -> Iterator[list[Item]]:
    """Batches that hold at most `budget` tokens once padded, of which few are padding. A longer item is alone."""

    def size(_: Item, lengths: np.ndarray) -> int:
        fitting = lengths[: max(1, budget // lengths[0])]
        padding = np.cumsum(lengths[0] - fitting)
        return int(np.count_nonzero(padding <= MOST_PADDING * budget))

    return sorted_batches(items, tokens, size)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether torch or ONNX Runtime ran out of memory, on a device or on the host."""
    import torch

    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in OUT_OF_MEMORY_SIGNS)


def within_memory(
    compute: Callable[[list[Item]], Result], batch: list[Item], shrink: Callable[[list[Item]], object]
) -> list[Result]:
    """Compute a batch; where memory runs out, its halves instead, and so on. Gives each piece's result, in order.

    `shrink` is told of each piece that didn't fit, so that it can lower a budget. For a piece of one item it should
    raise an error that names the fix; otherwise a MemoryError is raised.
    """
    try:
        return [compute(batch)]
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    # Outside the handler, whose traceback would keep the failed batch's tensors alive.
    shrink(batch)
    if len(batch) == 1:
        raise MemoryError("One item doesn't fit in memory.")
    middle = len(batch) // 2
    return within_memory(compute, batch[:middle], shrink) + within_memory(compute, batch[middle:], shrink)
