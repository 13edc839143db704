"""A stand-in for flash attention that follows its documented meaning, so that a CPU can run the path around it."""

import torch

from featurestore.engine.torch.kernels import attention

KERNEL = torch.ops.aten._flash_attention_forward


def written_out(query, key, value, causal, window, scale=0.25, align_to_end=True):
    """Softmax attention on (tokens, heads, size), with the queries standing at the end of the keys."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1).double() for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * scale
    places = torch.arange(len(key), device=query.device)
    behind = (places[-len(query) :] if align_to_end else places[: len(query)])[:, None] - places
    if causal:
        scores.masked_fill_((behind < 0) | (behind >= (window or 10**6)), -torch.inf)
    elif window:
        scores.masked_fill_(behind.abs() >= window, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


def stand_in(fault=None):
    def kernel(*arguments, **options):
        KERNEL(*(x.to("meta") if torch.is_tensor(x) else x for x in arguments), **options)  # checks the signature
        query, key, value, query_offsets, key_offsets, longest_query, longest_key, _, causal, _ = arguments
        assert query.shape[-1] % 8 == 0 and query.shape[-1] <= 256
        assert query_offsets.dtype == key_offsets.dtype == torch.int32
        assert query_offsets.diff().max() <= longest_query and key_offsets.diff().max() <= longest_key
        if fault == "raises":
            raise RuntimeError("no kernel image is available\nmore lines")
        left = options["window_size_left"]
        assert options["window_size_right"] == (0 if causal and left is not None else left)
        window = None if left is None or fault == "lost window" else left + 1
        rows = []
        for own, start, end in zip(
            query.split(query_offsets.diff().tolist()), key_offsets, key_offsets[1:], strict=False
        ):
            keys = slice(0 if fault == "leak" else start, end)
            aligned = fault != "misaligned mask"
            rows.append(written_out(own, key[keys], value[keys], causal, window, options["scale"], aligned))
        return [torch.cat(rows).to(query.dtype)]

    return kernel


def use_flash(monkeypatch, fault=None):
    monkeypatch.setattr(attention, "has_flash", lambda device, dtype: True)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", stand_in(fault))
