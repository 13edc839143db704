import numpy as np
import pytest

from featurestore.util.arrays.joins import linked, positions_of


@pytest.mark.parametrize("dtype", ["int64", "S16", "U8", "object"])
@pytest.mark.parametrize(("wanted", "among"), [(0, 0), (5, 0), (0, 5), (3, 40), (40, 30)])
def test_positions_are_those_of_a_list(dtype, wanted, among):
    random = np.random.default_rng(0)
    known = random.permutation(50)[:among].astype("U8").astype(dtype)
    asked = random.integers(50, size=wanted).astype("U8").astype(dtype)
    listed = known.tolist()
    assert positions_of(asked, known).tolist() == [listed.index(key) if key in listed else -1 for key in asked.tolist()]


def test_a_repeated_digest_is_found_at_its_first_position():
    keys = np.array([b"b", b"a", b"b"], "S16")
    assert positions_of(keys, keys).tolist() == [0, 1, 0]


@pytest.mark.parametrize("seed", range(10))
def test_linked_rows_are_the_transitive_closure(seed):
    random = np.random.default_rng(seed)
    numbers = random.integers(60, size=20)
    cells = random.integers(90, size=(2, 20)).astype("S16")
    cells[random.random(cells.shape) < 0.3] = b""
    keys = [{number, *pair} - {b""} for number, pair in zip(numbers.tolist(), cells.T.tolist(), strict=True)]
    touching = np.array([[bool(one & other) for other in keys] for one in keys])
    groups = linked(numbers, cells)
    assert np.array_equal(groups[:, None] == groups, np.linalg.matrix_power(touching, 20))
