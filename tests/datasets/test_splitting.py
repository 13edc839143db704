import logging
import random
from collections import Counter

import numpy as np
import pytest

import featurestore
from featurestore.datasets import Dataset, read_dataset
from featurestore.errors import FstoreWarning, InputError
from tests.datasets.files import as_csv, picture, read, rows_of, split_of, write
from tests.expected import may_warn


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
def test_a_column_of_few_values_does_not_decide_the_split(outlets, recwarn):
    rows = [
        row | {"text": f"text {n // 2}", "outlet": f"outlet {n // 200 % outlets}"}
        for n, row in enumerate(plain_rows(600))
    ]
    dataset = read(rows)
    assert [dataset.size(split) for split in dataset.splits] == pytest.approx([420, 90, 90], abs=6)
    assert splits_per(dataset, "text") == {1}
    assert "'outlet'" in str(recwarn.pop(FstoreWarning).message)


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize("id", ["id", ""])
@may_warn("rows are in the dataset already")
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


def shares(dataset):
    return [dataset.size(split) / len(rows_of(dataset)) for split in ("train", "val", "test")]


def as_released(dataset):
    """The dataset as a version that doesn't record how its splits came about."""
    description = dataset.describe()
    description.pop("origin", None)
    return Dataset(description, dataset.table, name=dataset.name)


def patients(count=300):
    return [row | {"patient": n // 5} for n, row in enumerate(plain_rows(count))]


@may_warn("so scores from before and after don")
def test_a_group_named_later_divides_the_rows_as_if_named_at_once():
    with pytest.warns(FstoreWarning, match="groups of 'patient' were in several splits"):
        later = read(patients(), previous=read(patients()), group="patient")
    assert split_of(later) == split_of(read(patients(), group="patient"))
    assert read(patients(), previous=later).digest == later.digest


@may_warn("so scores from before and after don")
def test_groups_that_are_filled_in_later_are_made_whole():
    first = read([row | {"patient": ""} for row in patients()], group="patient")
    second = read(patients(), previous=first)
    assert len({(int(name[1:]) // 5, split) for name, split in split_of(second).items()}) == 60
    assert shares(second) == pytest.approx([0.7, 0.15, 0.15], abs=0.03)


@may_warn("so scores from before and after don", "so the rows are divided again")
def test_rows_that_come_back_follow_their_new_group():
    store = featurestore.open("store")
    store.add_dataset("d", write("a.csv", as_csv(patients())))
    store.add_dataset("d", "a.csv", group="patient", sample=50)
    whole = store.add_dataset("d", "a.csv").dataset
    assert len({(int(name[1:]) // 5, split) for name, split in split_of(whole).items()}) == 60


def test_a_group_cannot_start_with_appended_rows():
    with pytest.raises(InputError, match="whole table with group='patient'"):
        read(patients(60)[30:], previous=read(patients(30)), append=True, group="patient")


@may_warn("groups are in several splits", "rows changed split")
def test_an_unchanged_table_keeps_divided_groups_until_a_resplit():
    splits = split_of(read(patients()))
    given = read([row | {"split": splits[row["id"]]} for row in patients()], group="patient")
    with pytest.warns(FstoreWarning, match="resplit=True"):
        assert split_of(read(patients(), previous=given, split="")) == splits
    anew = read(patients(), previous=given, split="", resplit=True)
    assert split_of(anew) == split_of(read(patients(), group="patient"))


@pytest.mark.parametrize("append", [False, True])
def test_a_row_that_links_two_splits_brings_its_relatives_together(append):
    old = [row | {"group": row["id"]} for row in plain_rows(60)]
    first = read(old)
    train, test = (first.head(split, 1)[0] for split in ("train", "test"))
    link = [{"id": "link", "text": test["text"], "label": "a", "group": train["id"]}]
    with pytest.warns(FstoreWarning, match="changed split"):
        splits = split_of(read(link if append else old + link, previous=first, append=append))
    assert splits["link"] == splits[train["id"]] == splits[test["id"]]
    assert sum(splits[name] != split for name, split in split_of(first).items()) <= 2


def test_a_row_edited_into_a_copy_joins_the_original():
    first = read(plain_rows(60))
    train, test = (first.head(split, 1)[0] for split in ("train", "test"))
    edited = [row | {"text": train["text"]} if row["id"] == test["id"] else row for row in plain_rows(60)]
    assert split_of(read(edited, previous=first)) == split_of(first) | {test["id"]: "train"}


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize(
    ("names", "stored"),
    [(["train", "test"], as_released), (["train", "test"], None), (["train", "val", "test"], None), (["train"], None)],
)
def test_new_rows_go_to_train_where_the_user_gave_the_splits(append, names, stored):
    parts = {name: plain_rows(30, start=30 * n) for n, name in enumerate(names)}
    dataset = read_dataset("data", {name: write(f"{name}.csv", as_csv(rows)) for name, rows in parts.items()})
    dataset = stored(dataset) if stored else dataset.with_inputs({"twice": ["text", "text"]})
    for total in (30 * len(names), 30 * len(names) + 200):
        before = split_of(dataset)
        rows = plain_rows(200, start=total) if append else plain_rows(total + 200)
        dataset = read(rows, previous=dataset, append=append)
        assert split_of(dataset) == before | {f"r{n}": "train" for n in range(total, total + 200)}


def test_a_tiny_table_that_grows_and_another_table_are_divided():
    grown = read(plain_rows(300), previous=read(plain_rows(1)))
    other = read(
        plain_rows(300, start=30), previous=read_dataset("data", {"train": write("a.csv", as_csv(plain_rows(30)))})
    )
    assert shares(grown) + shares(other) == pytest.approx([0.7, 0.15, 0.15] * 2, abs=0.01)


@pytest.mark.parametrize(("families", "repeats"), [(2, 1), (3, 1), (4, 1), (5, 1), (9, 1), (2, 4), (3, 5)])
def test_small_classes_fill_val_and_test_and_stay_in_train(families, repeats):
    rows = [
        {"id": n, "text": f"text {n // repeats}", "label": f"c{n // (families * repeats)}"}
        for n in range(100 * families * repeats)
    ]
    dataset = read(rows)
    assert shares(dataset) == pytest.approx([0.7, 0.15, 0.15], abs=0.01)
    assert len(dataset.label_counts("train")) == 100
    assert split_of(read(rows[::-1])) == split_of(dataset)


def test_small_classes_keep_their_shares_as_they_grow_and_in_a_sample():
    rows = [row | {"label": f"c{n % 100}"} for n, row in enumerate(plain_rows(400))]
    dataset = None
    for count in (200, 300, 400):
        dataset = read(rows[:count], previous=dataset)
        assert shares(dataset) == pytest.approx([0.7, 0.15, 0.15], abs=0.01)
    assert shares(read(rows, sample=60)) == pytest.approx([0.7, 0.15, 0.15], abs=0.02)


def test_a_sample_changes_only_with_its_table():
    draw = random.Random(0)
    rows = [row | {"group": draw.randrange(100)} for row in plain_rows(600)]
    first = read(rows[:300], sample=50)
    for previous in (first, as_released(first)):
        assert read(rows[:300], sample=50, previous=previous).digest == first.digest
    assert max(int(name[1:]) for name in split_of(read(rows, sample=50, previous=first))) >= 300


def test_the_real_shares_are_reported(caplog):
    caplog.set_level(logging.INFO)
    read([row | {"group": n % 4} for n, row in enumerate(plain_rows(40))])
    assert "train 20 (50%), val 10 (25%), test 10 (25%)" in caplog.text


@pytest.mark.parametrize(("name", "placeholders"), [("body", 100), ("evidence", 360)])
@may_warn("Rows that share a common value of")
def test_a_placeholder_does_not_free_a_columns_other_repeats(name, placeholders):
    rows = [
        row | {name: "[deleted]" if n < placeholders else f"post {n // 4}"} for n, row in enumerate(plain_rows(400))
    ]
    dataset = read(rows)
    posts = {(row[name], row["split"]) for row in rows_of(dataset) if row[name] != "[deleted]"}
    assert len(posts) == (400 - placeholders) / 4
    assert shares(dataset) == pytest.approx([0.7, 0.15, 0.15], abs=0.02)


def nested(groups_of_classes, seed=0):
    """Rows whose groups each hold one class, in groups of uneven size."""
    random = np.random.default_rng(seed)
    return [
        {"text": f"{label} {group} {row}", "label": f"class {label}", "group": f"{label}-{group}"}
        for label, groups in enumerate(groups_of_classes)
        for group in range(groups)
        for row in range(random.integers(7, 30))
    ]


@pytest.mark.parametrize("groups_of_classes", [[2, 2], [2, 2, 2], [1, 1, 2], [1, 2, 1, 2, 1, 1], [2] * 8])
@may_warn("lie in one group")
def test_where_classes_are_nested_in_groups_train_has_every_class_that_test_has(groups_of_classes):
    for seed in range(3):
        dataset = read(nested(groups_of_classes, seed))
        assert tuple(dataset.label_counts("train")) == dataset.classes
        assert "test" in dataset.splits


def test_classes_that_are_groups_are_named_as_the_cause():
    with pytest.warns(FstoreWarning, match=r"4 of 4 classes.*lie in one group of 'group' each.*can't be scored"):
        assert read(nested([1, 1, 1, 1])).splits == ("train",)
