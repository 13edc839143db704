"""Each attention path against softmax written out, one prompt at a time."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from featurestore.engine.torch.kernels import attention
from featurestore.engine.torch.pack import pack
from featurestore.models.base import Prompt
from tests.engine.flash import use_flash, written_out
from tests.engine.processors import needs_x86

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


@needs_x86
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2), (torch.float16, 3e-3)])
@settings(max_examples=40)
@given(PROMPTS, KINDS, st.sampled_from([1, 7]), st.sampled_from([8, 32, 72]))
def test_fused(dtype, tolerance, rows, kind, stretch, size):
    """Stretched rows and windows span several tiles."""
    rows = [np.repeat(row, stretch).tolist() for row in rows]
    causal, window = kind
    fused = partial(attention.varlen, kernel="fused")
    assert worst_error(rows, causal, window and window * stretch, fused, "cpu", dtype, size) < tolerance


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
