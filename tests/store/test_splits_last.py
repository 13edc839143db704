"""A row keeps its automatic split through absence, gc and damage."""

import shutil
from pathlib import Path

import pytest

import featurestore
from featurestore.errors import DamagedError, FstoreWarning
from tests.datasets.files import as_csv, split_of, write
from tests.expected import may_warn


@pytest.fixture
def store(tmp_path):
    return featurestore.open(tmp_path / "store")


@pytest.fixture
def add(store, tmp_path):
    def add(rows, **options):
        rows = plain(rows) if isinstance(rows, int) else rows
        return store.add_dataset("t", write(tmp_path / "t.csv", as_csv(rows)), **options).dataset

    return add


def plain(count):
    return [{"id": f"r{n}", "text": f"text {n}", "stars": n % 3} for n in range(count)]


def damage(store, version, *names):
    for name in names:
        (Path(store.location) / f"_fstore/tables/t/v{version}" / name).write_bytes(b"0123456789")


@pytest.mark.parametrize("name", ["table.parquet", "splits.parquet", "manifest.json", "spare.json"])
@may_warn("so a new version takes its place", "so the splits of rows that have left")
def test_mending_keeps_roles_inputs_and_splits(store, add, name):
    add(60, label="stars")
    before = store.save_dataset(add(100).with_inputs({"twice": ["text", "text"]}))
    splits = split_of(before)
    store.gc()
    damage(store, 3, name)
    assert store.verify().damaged
    mended = add(100)
    assert (mended.version, mended.roles, mended.inputs) == (4, before.roles, before.inputs)
    assert split_of(mended) == splits


@may_warn("so all rows count as added", "so scores from before and after don", "so the splits of rows that have left")
def test_a_split_that_is_lost_is_refused(store, add):
    add(60)
    add(100)
    damage(store, 2, "table.parquet", "splits.parquet")
    with pytest.raises(DamagedError, match=r"(?s)40 rows.*new name"):
        add(100)
    assert add([row | {"split": "train"} for row in plain(100)]).version == 3


@pytest.mark.parametrize("id", ["id", ""])
def test_rows_that_come_back_get_their_splits_back(store, add, id, recwarn):
    add(60, label="stars", id=id)
    splits = split_of(add(100))
    add(5)
    add(7)
    store.gc()
    assert split_of(add(100)) == splits
    assert not any("changed split" in str(each.message) for each in recwarn)


def test_new_rows_join_relatives_that_are_away(add):
    splits = split_of(add([row | {"group": row["id"]} for row in plain(60)]))
    later = [{"id": f"s{n}", "text": f"other {n}", "stars": 0, "group": f"r{n}"} for n in range(60)]
    assert split_of(add(later)) == {f"s{n}": splits[f"r{n}"] for n in range(60)}


def test_moves_and_a_missing_train_split_are_named(add):
    splits = split_of(add(40))
    with pytest.warns(FstoreWarning) as caught:
        add([row | {"split": "test"} for row in plain(40)])
    said = " ".join(str(each.message) for each in caught)
    assert f"{sum(split != 'test' for split in splits.values())} rows changed split" in said
    assert "no train split" in said


def test_the_log_knows_when_a_predecessor_is_gone(store, add, tmp_path):
    add(60)
    store.tag("first")
    add(100)
    add(5)
    store.gc()
    assert [event.why for event in store.log()] == ["60 rows added", "55 rows removed; against v1, as v2 was removed"]
    shutil.rmtree(tmp_path / "store/_fstore/tags")
    store.gc()
    assert [event.why for event in store.log()] == ["follows v2, which was removed"]
