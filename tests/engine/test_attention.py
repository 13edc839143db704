"""Both attention paths against softmax written out, one prompt at a time."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from featurestore.engine.torch.kernels import attention, dense_attention
from featurestore.engine.torch.pack import pack
from featurestore.models.base import Prompt
from tests.engine.flash import use_flash, written_out

PROMPTS = st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=14), min_size=1, max_size=8)
KINDS = st.sampled_from([(True, None), (True, 3), (False, None), (False, 3)])


def worst_error(rows, causal, window, layout, device="cpu", dtype=torch.float32, size=16):
    model = SimpleNamespace(causal=causal, positions=lambda prompt: np.arange(len(prompt.ids)))
    packed = pack(model, [Prompt(np.array(row)) for row in sorted(rows)])
    torch.manual_seed(0)
    query, key, value = (torch.randn(len(packed.ids), heads, size).to(device, dtype) for heads in (4, 2, 2))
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
@given(PROMPTS, KINDS, st.sampled_from([16, 26]))
def test_the_flash_call_under_its_documented_meaning(rows, kind, size):
    with pytest.MonkeyPatch.context() as patch:
        use_flash(patch)
        assert worst_error(rows, *kind, attention.varlen, size=size) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("size", [26, 72, 104, 128, 256])
@settings(max_examples=20)
@given(PROMPTS, KINDS, st.sampled_from([1, 23]))
def test_flash_on_the_card(size, rows, kind, stretch):
    """Stretched rows span several of the kernel's tiles."""
    rows = [np.repeat(row, stretch).tolist() for row in rows]
    assert worst_error(rows, *kind, attention.varlen, "cuda", torch.float16, size) < 2e-2
