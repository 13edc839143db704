import featurestore
from tests.expected import may_warn
from tests.probes.stores import Lab, make_rows, make_vectors


def edited(changes, count=150):
    return [row | changes.get(n, {}) for n, row in enumerate(make_rows(count))]


def places(found):
    return [(each.what, each.other, each.split, each.values, each.rows, each.examples[0]) for each in found]


def test_a_clean_dataset_has_no_findings(lab, cli):
    lab.store.rm("good:claim")
    assert cli("audit", "--json")["findings"] == []
    assert "Nothing to report" in cli("audit")


def test_equal_cells_are_found_across_splits_and_columns(tmp_path):
    rows = edited({4: {"evidence": "evidence 0"}, 9: {"evidence": "evidence 0"}, 3: {"claim": "evidence 1"}})
    found = featurestore.audit(Lab(tmp_path, rows).store)
    assert places(found.exact_duplicates) == [
        ("claim", "train", "val", 1, 1, ("r3", "r1")),
        ("evidence", "train", "test", 1, 2, ("r4", "r0")),
    ]


def test_near_duplicates_by_text_and_by_vector(tmp_path):
    lab = Lab(tmp_path, edited({4: {"claim": "CLAIM,  0!"}, 14: {"claim": "claim 2"}}))
    vectors = make_vectors(lab.rows) + 50  # every raw cosine is near 1
    vectors[9], vectors[14] = vectors[1] + 0.01, vectors[2]
    lab.put("good:claim", vectors)
    assert places(featurestore.audit(lab.store).near_duplicates) == [
        ("claim", "train", "test", 1, 1, ("r4", "r0")),
        ("good:claim", "train", "test", 1, 1, ("r9", "r1")),
    ]


def test_groups_in_two_splits(tmp_path):
    rows = [row | {"group": f"g{n // 4}" if n < 4 else ""} for n, row in enumerate(make_rows())]
    (found,) = featurestore.audit(Lab(tmp_path, rows).store).split_groups
    assert (found.other, found.split, found.rows) == ("train", "val", 1)


def test_equal_content_with_different_labels(tmp_path, cli):
    twin = {"claim": "claim 0", "evidence": "evidence 0"}
    Lab(tmp_path, edited({5: twin, 6: {"claim": "claim 1"}, 17: {"claim": "claim 2", "evidence": "evidence 2"}}))
    assert cli("audit", "--json")["conflicts"] == [
        {"splits": ["train"] * 2, "ids": ["r0", "r5"], "labels": ["maybe", "no"]}
    ]
    assert "r0 (maybe), r5 (no)" in cli("audit")


@may_warn("has no vector for")
def test_rows_lost_per_label(tmp_path):
    lab = Lab(tmp_path, edited({n: {"evidence": ""} for n in (0, 5, 10)}))
    lab.put("gaps:claim", lab.vectors["good:claim"], keep=lambda row: row["label"] != "no" or int(row["id"][1:]) > 60)
    lost = {each.what: (each.lost, each.uneven) for each in featurestore.audit(lab.store).lost}
    assert lost["evidence"] == ({"maybe": 1, "no": 1, "yes": 1}, False)
    assert lost["gaps:claim"] == ({"no": 20}, True)


def test_a_modality_that_predicts_alone_is_named_and_no_run_is_saved(lab):
    found = featurestore.audit(lab.store)
    assert {each.feature: each.predicts for each in found.alone} == {"good:claim": True, "weak:evidence": False}
    assert found.balance["val"] == {"maybe": 10, "no": 10, "yes": 10}
    assert not lab.store.runs.list()
