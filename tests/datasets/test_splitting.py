import random
from collections import Counter

import pytest

from tests.datasets.files import picture, read, rows_of, split_of, write


def plain_rows(count, start=0):
    return [{"id": f"r{n}", "text": f"text {n}", "label": "aaabbc"[n % 6]} for n in range(start, start + count)]


def splits_per(dataset, key):
    seen = {(row[key], row["split"]) for row in rows_of(dataset)}
    return set(Counter(value for value, _ in seen).values())


def test_the_split_is_stratified_and_ignores_row_order():
    rows = plain_rows(600)
    dataset = read(rows)
    assert dataset.label_counts("train") == {"a": 210, "b": 140, "c": 70}
    assert dataset.label_counts("val") == dataset.label_counts("test") == {"a": 45, "b": 30, "c": 15}
    random.Random(0).shuffle(rows)
    assert split_of(read(rows)) == split_of(dataset)


def test_groups_texts_and_pictures_stay_together():
    for n in range(100):
        write(f"{n}.png", picture(n % 99))
    rows = [
        row | {"group": f"g{n // 2}", "text": f"text {n % 100}", "image": f"{n % 100}.png" if n < 100 else ""}
        for n, row in enumerate(plain_rows(200))
    ]
    splits = split_of(dataset := read(rows))
    assert dataset.splits == ("train", "val", "test")
    assert splits_per(dataset, "text") == {1}
    assert all(splits[f"r{n}"] == splits[f"r{n + 1}"] for n in range(0, 200, 2))
    assert splits["r0"] == splits["r99"]  # two files with the same bytes


@pytest.mark.parametrize("outlets", [1, 2, 3])
def test_a_column_of_few_values_does_not_decide_the_split(outlets, caplog):
    rows = [
        row | {"text": f"text {n // 2}", "outlet": f"outlet {n // 200 % outlets}"}
        for n, row in enumerate(plain_rows(600))
    ]
    dataset = read(rows)
    assert [dataset.size(split) for split in dataset.splits] == pytest.approx([420, 90, 90], abs=6)
    assert splits_per(dataset, "text") == {1}
    assert "'outlet'" in caplog.text


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize("id", ["id", ""])
def test_old_rows_stay_in_place_and_their_repeats_join_them(append, id):
    old = plain_rows(60)
    new = plain_rows(240, start=60) + [row | {"id": f"again-{row['id']}"} for row in old]
    first = read(old, id=id)
    second = read(new if append else new + old, previous=first, append=append)
    assert split_of(first).items() <= split_of(second).items()
    assert splits_per(second, "text") == {1}
    assert second.size("test") / len(rows_of(second)) == pytest.approx(0.15, abs=0.02)


def test_an_edited_row_stays_in_place():
    first = read(plain_rows(60))
    assert split_of(
        read([row | {"text": row["text"] + "!", "label": "z"} for row in plain_rows(60)], previous=first)
    ) == split_of(first)


def test_a_sample_is_stratified_and_part_of_larger_samples_and_of_the_whole():
    rows = [*plain_rows(600), {"id": "rare", "text": "rare", "label": "rare"}]
    small, large, whole = (read(rows, sample=size) for size in (61, 300, 10_000))
    assert (len(rows_of(small)), len(rows_of(whole))) == (61, 601)
    counts = Counter(row["label"] for row in rows_of(small))
    assert counts == pytest.approx({"a": 30, "b": 20, "c": 10, "rare": 1}, abs=1) and counts["rare"] == 1
    assert split_of(small).items() <= split_of(large).items() <= split_of(whole).items()


def test_a_sample_of_appended_rows_spares_the_old_ones():
    first = read(plain_rows(30))
    second = read(plain_rows(300, start=30), previous=first, append=True, sample=20)
    assert rows_of(second)[:30] == rows_of(first) and len(rows_of(second)) == 50


@pytest.mark.parametrize("claims", [3, 4, 6])
def test_a_few_claims_with_much_evidence_stay_whole_and_fill_every_split(claims):
    dataset = read([{"claim": f"claim {n % claims}", "evidence": f"piece {n}", "label": n % 2} for n in range(120)])
    assert dataset.splits == ("train", "val", "test")
    assert splits_per(dataset, "claim") == {1}


def test_a_claim_can_be_the_group_and_still_be_shown():
    rows = [{"claim": f"{n % 10} " + "long " * 50, "evidence": f"piece {n}"} for n in range(50)]
    dataset = read(rows, group="claim")
    assert dataset.text_columns == ("claim", "evidence")
    assert len(set(dataset.rows("train").groups)) == dataset.size("train") / 5
