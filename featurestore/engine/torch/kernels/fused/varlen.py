"""Attention over sequences that lie end to end: the CPU's counterpart of variable-length flash attention.

Sixteen queries are taken at a time, one in each lane. Their scores never leave the core's cache, and the softmax needs
no sum across lanes. A head is counted in words of 32 bits: a word is one float32, or a pair of bf16.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from featurestore.engine.torch.kernels.fused.launching import FusedKernel, inlined
from featurestore.engine.torch.kernels.fused.tiles import HAS_PAIR_PRODUCTS, holds_pairs, multiply, new_stack, transpose
from featurestore.engine.torch.kernels.fused.vectors import LANES, exp2, full, if_less, load, paired, store
from featurestore.util.runtimes.torch_compat import cpu_has

NO_WINDOW = 1 << 30


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    keys: Tensor | None = None,
    *,
    causal: bool,
    scale: float,
    window: int | None,
) -> Tensor:
    """Attention on (tokens, heads, size). Keys and values may have fewer heads.

    `keys` lists each sequence's tokens in turn, where sequences share some. Queries stand at the end of their keys.
    """
    size = query.shape[-1]
    in_pairs = query.dtype == torch.bfloat16 and HAS_PAIR_PRODUCTS and cpu_has("avx512_bf16")
    dtype, word = (torch.bfloat16, torch.uint32) if in_pairs else (torch.float32, torch.float32)
    padding = -size % (LANES * word.itemsize // dtype.itemsize)
    queries, keyed, values = (_padded(tensor.to(dtype), padding) for tensor in (query, key, value))
    output = torch.empty_like(queries)
    keys = torch.arange(len(key)) if keys is None else keys
    behind = window or NO_WINDOW
    arrays = (output.view(word), queries.view(word), keyed.view(word), values, keys, query_offsets, key_offsets)
    work = query.numel() * len(keys) // (len(key_offsets) - 1) // LANES
    _attend(*arrays, behind - 1, 0 if causal else behind - 1, scale * math.log2(math.e), work=work)
    return output[..., :size].to(query.dtype)


def _padded(tensor: Tensor, padding: int) -> Tensor:
    return (F.pad(tensor, (0, padding)) if padding else tensor).contiguous()


@FusedKernel
def _attend(
    output: Any,
    query: Any,
    key: Any,
    value: Any,
    keys: Any,
    query_offsets: Any,
    key_offsets: Any,
    behind: int,
    ahead: int,
    scale: float,
    share: int,
    shares: int,
) -> None:
    """A query sees the keys up to `behind` places before it and `ahead` places after it."""
    sequences = len(key_offsets) - 1
    _, groups, words = key.shape
    heads = query.shape[1] // groups  # those that share a group's keys
    size = value.shape[2]
    per_word = 2 if holds_pairs(query) else 1
    room = 0
    for sequence in range(sequences):
        room = max(room, _whole_tiles(key_offsets[sequence + 1] - key_offsets[sequence]))
    key_tiles = new_stack(room // LANES * words, query.dtype)
    value_tiles = new_stack(room // LANES * words, query.dtype)
    query_tiles = new_stack(words, query.dtype)
    scores = new_stack(room, np.float32)
    weights = new_stack(room // per_word, query.dtype)
    sums = new_stack(size, np.float32)
    places = new_stack(1, np.float32)
    rows = np.empty((2, LANES), np.int64)  # each lane's token and head
    # With fewer groups than threads, several threads take turns at one group's queries.
    parts = -(-shares // (sequences * groups))
    for task in range(share, sequences * groups * parts, shares):
        sequence, group = divmod(task // parts, groups)
        own = keys[key_offsets[sequence] : key_offsets[sequence + 1]]
        first_token = query_offsets[sequence]
        new = query_offsets[sequence + 1] - first_token
        depth = _whole_tiles(len(own)) // per_word
        _lay_out_keys(key_tiles, key, own, group, rows)
        _lay_out_values(value_tiles, value, own, group, depth)
        for first in range(task % parts * LANES, new * heads, parts * LANES):
            count = min(LANES, new * heads - first)
            step, head = divmod(first, heads)
            for lane in range(LANES):
                rows[0, lane] = first_token + step
                rows[1, lane] = group * heads + head
                places[0, lane] = len(own) - new + step
                if lane + 1 < count:  # spare lanes repeat the last query
                    head += 1
                    if head == heads:
                        head = 0
                        step += 1
            _gather(query_tiles, 0, query, rows)
            start = max(0, int(places[0, 0]) - behind) // LANES * LANES
            end = _whole_tiles(min(len(own), int(places[0, -1]) + ahead + 1))
            for at in range(start, end, LANES):
                multiply(scores, at, key_tiles, at // LANES * words, query_tiles, 0, words)
            _mask(scores, start, end, places, len(own), behind, ahead)
            shrink = 1 / _exponentiate(weights, scores, start, end, scale)
            for at in range(0, size, LANES):
                values_at = at // LANES * depth + start // per_word
                multiply(sums, at, value_tiles, values_at, weights, start // per_word, (end - start) // per_word)
            _scatter(output, sums, shrink, rows, count)


@inlined
def _whole_tiles(count: int) -> int:
    return -(-count // LANES) * LANES


@inlined
def _gather(stack: Any, at: int, source: Any, rows: Any) -> None:
    """Write 16 heads into a stack, one in each lane."""
    for word in range(0, source.shape[2], LANES):
        for lane in range(LANES):
            store(stack, (at + word + lane, 0), load(source, (rows[0, lane], rows[1, lane], word)))
        transpose(stack, at + word)


@inlined
def _lay_out_keys(stack: Any, key: Any, own: Any, group: int, rows: Any) -> None:
    """For each 16 keys, a row for each word. The last key is repeated to fill a tile."""
    for first in range(0, len(own), LANES):
        for lane in range(LANES):
            rows[0, lane] = own[min(first + lane, len(own) - 1)]
            rows[1, lane] = group
        _gather(stack, first // LANES * key.shape[2], key, rows)


@inlined
def _lay_out_values(stack: Any, value: Any, own: Any, group: int, depth: int) -> None:
    """For each 16 columns, a row for each key, or for each pair of keys."""
    last = len(own) - 1
    for row in range(depth):
        for column in range(0, value.shape[2], LANES):
            if holds_pairs(stack):
                even = load(value, (own[min(2 * row, last)], group, column))
                lanes = paired(even, load(value, (own[min(2 * row + 1, last)], group, column)))
            else:
                lanes = load(value, (own[min(row, last)], group, column))
            store(stack, (column // LANES * depth + row, 0), lanes)


@inlined
def _mask(scores: Any, start: int, end: int, places: Any, length: int, behind: int, ahead: int) -> None:
    """Hide the keys that a lane's query doesn't see. Only those at either end can be such."""
    standing = load(places, (0, 0))
    for at in range(start, int(places[0, -1]) - behind):
        store(scores, (at, 0), if_less(at + behind, standing, -np.inf, load(scores, (at, 0))))
    for at in range(int(places[0, 0]) + ahead + 1, end):
        store(scores, (at, 0), if_less(standing, at - ahead, -np.inf, load(scores, (at, 0))))
    for at in range(length, end):
        store(scores, (at, 0), full(-np.inf))


@inlined
def _exponentiate(weights: Any, scores: Any, start: int, end: int, scale: float) -> Any:
    """Write the softmax's numerators, and give its denominators."""
    peaks = full(-np.inf)
    for at in range(start, end, 2):
        even = load(scores, (at, 0))
        odd = load(scores, (at + 1, 0))
        higher = if_less(even, odd, odd, even)
        peaks = if_less(peaks, higher, higher, peaks)
    totals = full(0)
    for at in range(start, end, 2):
        even = exp2((load(scores, (at, 0)) - peaks) * scale)
        odd = exp2((load(scores, (at + 1, 0)) - peaks) * scale)
        totals = totals + (even + odd)
        if holds_pairs(weights):
            store(weights, (at // 2, 0), paired(even, odd))
        else:
            store(weights, (at, 0), even)
            store(weights, (at + 1, 0), odd)
    return totals


@inlined
def _scatter(output: Any, sums: Any, shrink: Any, rows: Any, count: int) -> None:
    """Write each lane's weighted mean to its own token and head."""
    words = output.shape[2]
    for word in range(words):
        if holds_pairs(output):
            lanes = paired(load(sums, (2 * word, 0)) * shrink, load(sums, (2 * word + 1, 0)) * shrink)
        else:
            lanes = load(sums, (word, 0)) * shrink
        store(sums, (word, 0), lanes)
    for word in range(0, words, LANES):
        transpose(sums, word)
        for lane in range(count):
            store(output, (rows[0, lane], rows[1, lane], word), load(sums, (word + lane, 0)))
