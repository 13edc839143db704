import numpy as np

import featurestore
from featurestore.store.catalog import history


def test_the_log_lists_each_line_of_versions_once(tmp_path, monkeypatch):
    store = featurestore.open(tmp_path)
    for number in range(4):
        store.add_dataset("rows", {"id": ["a", "b"], "split": ["train"] * 2, "text": ["one", f"two {number}"]})
        store.import_vectors("m:text", np.full((2, 3), float(number)), table_order=True)
    listed = []
    listing = history.list_reservations
    monkeypatch.setattr(history, "list_reservations", lambda *a, **k: listed.append(a[1]) or listing(*a, **k))
    assert len(store.log()) == 8
    assert len(listed) == len(set(listed)) == 2
