from hypothesis import given, settings
from hypothesis import strategies as st

from featurestore.util.batching import padded_batches, within_memory


@settings(derandomize=True, max_examples=100)
@given(st.lists(st.integers(1, 300)), st.integers(1, 2000))
def test_padded_batches_hold_every_row_within_the_budget_and_pad_little(lengths, budget):
    batches = list(padded_batches(lengths, int, budget))
    assert [length for batch in batches for length in batch] == sorted(lengths, reverse=True)
    for batch in batches:
        assert len(batch) == 1 or len(batch) * max(batch) <= budget
        assert len(batch) * max(batch) - sum(batch) <= budget / 16


def test_rows_of_one_length_fill_the_budget():
    assert list(map(len, padded_batches([10] * 25, int, 100))) == [10, 10, 5]


@given(st.integers(1, 40), st.integers(1, 40))
def test_halving_keeps_the_order_and_reports_what_did_not_fit(count, room):
    def compute(batch):
        if len(batch) > room:
            raise RuntimeError("CUDA out of memory")
        return batch

    failed = []
    pieces = within_memory(compute, list(range(count)), failed.append)
    assert [item for piece in pieces for item in piece] == list(range(count))
    assert len(failed) == len(pieces) - 1
    assert all(len(piece) > room for piece in failed)
