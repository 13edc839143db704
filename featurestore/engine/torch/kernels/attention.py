"""Attention over packed prompts: flash attention on CUDA, its fused like on x86, or else batches of similar length."""

from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from featurestore.engine.torch.pack import Pack
from featurestore.models.precision import has_bf16
from featurestore.util.runtimes import torch_compat
from featurestore.util.runtimes.devices import to_device

VarlenKernel = Literal["flash", "fused"]

PACKED = "fstore_packed"
DENSE = "fstore_dense"
# transformers hands a tower's windows over in one call only to an implementation with "flash" in its name.
WINDOWS: dict[VarlenKernel | None, str] = {
    "flash": "fstore_flash_windows",
    "fused": "fstore_flashlike_windows",
    None: "fstore_flashless_windows",
}
LARGEST_FLASH_HEAD = 256
FLASH_HEAD_STEP = 8  # flash attention takes head sizes that are multiples of this
KEY_STEP = 16  # keys are padded to whole vectors, since a CPU takes a softmax's remainder one by one
BUCKET_CALL = 4096  # the query-key pairs that cost as much as one more call


class Varlen(NamedTuple):
    """A pack as sequences that lie end to end, and the kernel that takes them."""

    keys: torch.Tensor | None  # None when no prefix is shared
    query_offsets: torch.Tensor
    key_offsets: torch.Tensor
    longest: int
    causal: bool
    kernel: VarlenKernel


class Bucket(NamedTuple):
    """Prompts of similar length, as rows of token indices, padded by repeating the last."""

    queries: torch.Tensor
    keys: torch.Tensor
    distance: torch.Tensor  # how far each key lies behind each query; negative where it is masked


class Buckets(NamedTuple):
    buckets: list[Bucket]
    order: torch.Tensor  # where each token stands in the buckets' joined output
    masks: dict[int | None, list[torch.Tensor | None]]  # by sliding window, made once for all layers
    causal: bool


def packed_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    pack: Varlen | Buckets,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Attention over a pack, from (1, heads, tokens, size) to (1, tokens, heads, size). It is given no mask."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    if isinstance(pack, Varlen):
        return _end_to_end(query, key, value, pack, scaling, sliding_window)[None], None
    return _bucketed(query, key, value, pack, scaling, sliding_window)[None], None


def window_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    cu_seq_lens_q: torch.Tensor,
    max_length_q: int,
    scaling: float,
    kernel: VarlenKernel | None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Two-way attention within each of an image tower's windows: in one kernel call, or in one call for each size."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    if kernel:
        offsets = cu_seq_lens_q.to(torch.int32)
        pack = Varlen(None, offsets, offsets, max_length_q, False, kernel)
        return _end_to_end(query, key, value, pack, scaling, None)[None], None
    sizes = cu_seq_lens_q.diff()
    output = torch.empty_like(query)
    for size in sizes.unique().tolist():
        tokens = cu_seq_lens_q[:-1][sizes == size, None].long() + torch.arange(size, device=query.device)
        windows = _sdpa(_rows(query, tokens), _rows(key, tokens), _rows(value, tokens), None, scaling)
        output[tokens] = windows.transpose(1, 2)
    return output[None], None


def dense_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """transformers' SDPA attention, but fused for the unmasked layers of towers that take rectangular batches."""
    causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
    rows, heads, length, size = query.shape
    if mask is not None or causal or key.shape[2] != length:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    offsets = torch.arange(0, rows * length + 1, length, dtype=torch.int32)
    pack = Varlen(None, offsets, offsets, length, False, "fused")
    query, key, value = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    output = _end_to_end(query, key, value, pack, options.get("scaling") or size**-0.5, None)
    return output.reshape(rows, length, heads, size), None


AttentionInterface.register(PACKED, packed_attention)
AttentionInterface.register(DENSE, dense_attention)
AttentionMaskInterface.register(DENSE, sdpa_mask)
for _kernel, _name in WINDOWS.items():
    AttentionInterface.register(_name, partial(window_attention, kernel=_kernel))


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether flash attention runs here: in half precision, on cards from the A100 on."""
    return torch_compat.HAS_FLASH_ATTENTION and device.type == "cuda" and dtype != torch.float32 and has_bf16(device)


def varlen(pack: Pack, causal: bool, device: torch.device, kernel: VarlenKernel = "flash") -> Varlen:
    """Describe a pack for a kernel that takes sequences end to end."""
    query_offsets = to_device(np.r_[0, pack.new.cumsum()].astype(np.int32), device)
    key_offsets = to_device(np.r_[0, pack.lengths.cumsum()].astype(np.int32), device)
    keys = to_device(pack.tokens, device) if causal else None
    # An upper bound is enough, and few distinct ones keep compiled layers from compiling again.
    longest = next(4**power * 128 for power in range(8) if 4**power * 128 >= pack.lengths.max())
    return Varlen(keys, query_offsets, key_offsets, longest, causal, kernel)


def buckets(pack: Pack, causal: bool, device: torch.device) -> Buckets:
    """Describe a pack for SDPA, as padded batches of similar length."""
    key_starts = pack.lengths.cumsum() - pack.lengths
    query_starts = pack.new.cumsum() - pack.new
    found = []
    order = np.empty(len(pack.ids), np.int64)
    offset = 0
    for members in _similar(pack):
        new = pack.new[members, None]
        lengths = pack.lengths[members, None]
        query_steps = np.arange(new.max())
        key_steps = np.arange(lengths.max() + -lengths.max() % KEY_STEP)
        queries = query_starts[members, None] + np.minimum(query_steps, new - 1)
        keys = pack.tokens[key_starts[members, None] + np.minimum(key_steps, lengths - 1)]
        # Two-way attention is as if every query stood at its prompt's end.
        standing = lengths - new + np.minimum(query_steps, new - 1) if causal else lengths - 1
        distance = standing.astype(np.int32)[:, None, :, None] - key_steps.astype(np.int32)
        real = query_steps < new
        order[queries[real]] = offset + np.flatnonzero(real)
        offset += real.size
        found.append(Bucket(*(to_device(array, device) for array in (queries, keys, distance))))
    return Buckets(found, to_device(order, device), {}, causal)


def _similar(pack: Pack) -> list[list[int]]:
    """Group prompts for as long as padding one costs less than a call of its own."""
    groups: list[list[int]] = []
    most_new = 0
    longest = 0
    for index in np.lexsort((-pack.lengths, -pack.new)).tolist():
        new = int(pack.new[index])
        length = int(pack.lengths[index])
        grown = max(longest, length)
        if groups and most_new * (grown + len(groups[-1]) * (grown - longest)) - new * length <= BUCKET_CALL:
            groups[-1].append(index)
            longest = grown
        else:
            groups.append([index])
            most_new = new
            longest = length
    return groups


def _end_to_end(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pack: Varlen, scale: float, window: int | None
) -> torch.Tensor:
    if pack.kernel == "flash":
        return _flash(query, key, value, pack, scale, window)
    from featurestore.engine.torch.kernels.fused.varlen import attend  # a job on a card has no use for Numba

    offsets = (pack.query_offsets, pack.key_offsets)
    return attend(query, key, value, *offsets, pack.keys, causal=pack.causal, scale=scale, window=window)


def _flash(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pack: Varlen, scale: float, window: int | None
) -> torch.Tensor:
    if pack.keys is not None:
        key = key[pack.keys]
        value = value[pack.keys]
    size = query.shape[-1]
    if padding := -size % FLASH_HEAD_STEP:  # zeros change no score, and their share of the output is dropped
        query, key, value = (F.pad(tensor, (0, padding)) for tensor in (query, key, value))
    # Flash aligns the causal mask to the last key, which is what a prompt behind its prefix needs.
    offsets = (pack.query_offsets, pack.key_offsets)
    output = torch_compat.flash_attention(
        query, key, value, *offsets, pack.longest, causal=pack.causal, scale=scale, window=window
    )
    return output[..., :size]


def _bucketed(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pack: Buckets, scale: float, window: int | None
) -> torch.Tensor:
    if window not in pack.masks:
        pack.masks[window] = [_mask(bucket, pack.causal, window, query.dtype) for bucket in pack.buckets]
    outputs = []
    for bucket, mask in zip(pack.buckets, pack.masks[window], strict=True):
        rows = (_rows(query, bucket.queries), _rows(key, bucket.keys), _rows(value, bucket.keys))
        outputs.append(_sdpa(*rows, mask, scale).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, pack.order)


def _sdpa(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, scale: float
) -> torch.Tensor:
    grouped = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=grouped)


def _rows(states: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return states.index_select(0, indices.flatten()).unflatten(0, indices.shape).transpose(1, 2)


def _mask(bucket: Bucket, causal: bool, window: int | None, dtype: torch.dtype) -> torch.Tensor | None:
    hidden = bucket.distance < 0
    if window and causal:
        hidden = hidden | (bucket.distance >= window)
    elif window:  # a two-way prompt shares no prefix, so its tokens' indices lie as far apart as its tokens
        apart = bucket.queries.int()[:, None, :, None] - bucket.keys.int()[:, None, None, :]
        hidden = hidden | (apart.abs() >= window)
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf) if hidden.any() else None
