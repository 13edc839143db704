"""Both attention paths against softmax written out, one prompt at a time."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from featurestore.engine import attention, dense_attention
from featurestore.engine.pack import pack
from featurestore.models.base import Prompt

PROMPTS = st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=14), min_size=1, max_size=8)
KINDS = st.sampled_from([(True, None), (True, 3), (False, None)])


def written_out(query, key, value, causal, window):
    """On (tokens, heads, size), with the queries standing at the end of the keys."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1).double() for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * 0.25
    behind = (torch.arange(len(key))[-len(query) :, None] - torch.arange(len(key))).to(query.device)
    if causal:
        scores.masked_fill_((behind < 0) | (behind >= (window or 10**6)), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


def worst_error(rows, causal, window, layout, device="cpu", dtype=torch.float32):
    model = SimpleNamespace(causal=causal, positions=lambda prompt: np.arange(len(prompt.ids)))
    packed = pack(model, [Prompt(np.array(row)) for row in sorted(rows)])
    torch.manual_seed(0)
    query, key, value = (torch.randn(len(packed.ids), heads, 16).to(device, dtype) for heads in (4, 2, 2))
    [got], _ = attention.packed_attention(
        None,
        *(x.transpose(0, 1)[None] for x in (query, key, value)),
        None,
        pack=layout(packed, causal, torch.device(device)),
        scaling=0.25,
        sliding_window=window,
    )
    errors = []
    for row, own in zip(sorted(rows), np.split(packed.tokens, packed.lengths.cumsum()[:-1]), strict=True):
        assert (packed.ids[own].tolist(), packed.positions[own].tolist()) == (row, list(range(len(row))))
        errors.append((got[own] - written_out(query[own], key[own], value[own], causal, window)).abs().max())
    return max(errors)


@settings(max_examples=50)
@given(PROMPTS, KINDS)
def test_buckets(rows, kind):
    assert worst_error(rows, *kind, attention.buckets) < 1e-5


@settings(max_examples=25)
@given(PROMPTS, KINDS, st.sampled_from([64, 1 << 19]))
def test_buckets_by_matrix_products(rows, kind, at_once):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dense_attention, "_by_products", lambda query: True)
        patch.setattr(dense_attention, "SCORES_AT_ONCE", at_once)
        assert worst_error(rows, *kind, attention.buckets) < 1e-5


@settings(max_examples=25)
@given(PROMPTS, KINDS)
def test_the_flash_call_under_its_documented_meaning(rows, kind):
    kernel = torch.ops.aten._flash_attention_forward

    def stand_in(*arguments, **options):
        kernel(*(x.to("meta") if torch.is_tensor(x) else x for x in arguments), **options)  # checks the signature
        query, key, value, query_offsets, key_offsets, longest_query, longest_key, _, causal, _ = arguments
        assert query_offsets.dtype == key_offsets.dtype == torch.int32
        assert query_offsets.diff().max() <= longest_query and key_offsets.diff().max() <= longest_key
        window = None if options["window_size_left"] is None else options["window_size_left"] + 1
        splits = (
            query.split(query_offsets.diff().tolist()),
            *(x.split(key_offsets.diff().tolist()) for x in (key, value)),
        )
        return [torch.cat([written_out(*row, causal, window) for row in zip(*splits, strict=True)])]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.ops.aten, "_flash_attention_forward", stand_in)
        assert worst_error(rows, *kind, attention.varlen) < 1e-5


@pytest.mark.gpu
@settings(max_examples=50)
@given(PROMPTS, KINDS)
def test_flash_on_the_card(rows, kind):
    assert worst_error(rows, *kind, attention.varlen, "cuda", torch.float16) < 1e-2
