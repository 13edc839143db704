import numpy as np
import pytest

import featurestore

ROWS = 300
MOVED = list(range(0, ROWS, 20))


def stored(folder, labels, vectors, **more):
    store = featurestore.open(folder / "store")
    splits = [("train", "train", "train", "val", "test")[number // 20 % 5] for number in range(ROWS)]
    columns = {"id": list(map(str, range(ROWS))), "split": splits, "text": [f"row {n}" for n in range(ROWS)]}
    store.add_dataset("rows", columns | {"label": labels} | more, text=["text"])
    store.import_vectors("good:text", vectors.astype(np.float32), table_order=True)
    return store


def spoilt(task):
    """Vectors, labels of which every twentieth is wrong, and the true ones."""
    random = np.random.default_rng(0)
    hidden = random.integers(3, size=ROWS)
    vectors = 4 * np.eye(8)[hidden] + random.normal(size=(ROWS, 8)) / 5
    shown = hidden.copy()
    shown[MOVED] = (hidden[MOVED] + 1) % 3
    values = {"classes": ["a", "b", "c"], "multilabel": [["a"], ["a", "b"], ["c"]], "regression": [0.5, 10.5, 20.5]}
    return vectors, [values[task][each] for each in shown], [values[task][each] for each in hidden]


@pytest.mark.parametrize("task", ["classes", "multilabel", "regression"])
def test_moved_labels_come_first_with_the_true_one_suggested(tmp_path, cli, task):
    vectors, labels, true = spoilt(task)
    store = stored(tmp_path, labels, vectors)
    store.import_vectors("noise:text", np.random.default_rng(1).normal(size=(ROWS, 8)), table_order=True)
    found = cli("audit", "--labels", "--json")
    first = found["suspects"][: len(MOVED)]
    assert (found["task"], len(found["suspects"])) == (task, ROWS)
    assert sorted(int(each["id"]) for each in first) == MOVED
    assert {each["setup"] for each in first} == {"good:text"}
    for each in first:
        number = int(each["id"])
        assert each["label"] == labels[number]
        assert each["suggested"] == (pytest.approx(true[number], abs=5) if task == "regression" else true[number])
    assert "likeliest mistakes" in cli("audit", "--labels")


def test_a_row_and_its_group_never_vouch_for_themselves(tmp_path):
    random = np.random.default_rng(0)
    groups = np.arange(ROWS) // 4
    vectors = random.normal(size=(ROWS // 4, 100))[groups]
    labels = random.choice(["a", "b"], ROWS // 4)[groups].tolist()
    store = stored(tmp_path, labels, vectors, group=list(map(str, groups)))
    frame = featurestore.audit(store, labels=True).to_pandas()
    assert (frame.label == frame.suggested).mean() < 0.7


def test_another_column_is_audited_and_mistakes_are_named(tmp_path):
    vectors, labels, true = spoilt("classes")
    store = stored(tmp_path, true, vectors, second_opinion=labels)
    found = featurestore.audit(store, labels=True, target="second_opinion", setups="good:text")
    assert sorted(int(each.id) for each in found.suspects[: len(MOVED)]) == MOVED
    with pytest.raises(featurestore.InputError, match="labels=True"):
        featurestore.audit(store, setups="good:text")
    store.rm("good:text")
    with pytest.raises(featurestore.NotFoundError, match="materialize"):
        featurestore.audit(store, labels=True)
