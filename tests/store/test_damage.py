import errno
import itertools
import os
from contextlib import suppress

import pytest
from numpy.testing import assert_array_equal

import featurestore
from featurestore.errors import DamagedError, StorageError
from tests.expected import may_warn
from tests.store.fakes import add_rows, assert_tokens, claims_of, embed, make_rows, vectors
from tests.store.files import InjectedError, failing, flip, restore, snapshot

VERSION = "news/fake/claim/train/v2"
VIEWS = ("mean", "tokens")


def outcome(location):
    read = featurestore.open(location).read("fake:claim")
    tokens = featurestore.open(location).read("fake:claim:tokens")
    facts = (
        tokens.vectors,
        tokens.offsets,
        tokens.token_ids,
        read.ids,
        read.labels,
        read.vectors,
        read.digests,
        read.version.cut(),
    )
    return [fact.tolist() for fact in facts], read.version.skipped(), read.version.path


@pytest.mark.slow
def test_no_damage_to_any_file_changes_a_read(store, add, small_chunks):
    rows = make_rows(6, ["train"])
    rows[1]["claim"] = "broken"
    rows[2]["claim"] = "long"
    add([{**row, "label": "old"} for row in rows])
    embed(store, views=VIEWS)
    add(rows)
    embed(store, recipe="b", views=VIEWS)
    expected = outcome(store.location)
    files = snapshot(store)
    storage = store.storage
    mine = [path for path in files if "/v2" in path]
    assert len(mine) > 15

    for path, neighbour in zip(mine, [*mine[1:], mine[0]], strict=True):
        data = files[path]
        middle = len(files[path]) // 2
        flipped = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
        for changed in (None, b"", data[:-1], flipped, files[path.replace("/v2", "/v1")], files[neighbour]):
            storage.delete([path]) if changed is None else storage.write(path, changed)
            with suppress(DamagedError):
                assert outcome(store.location) == expected, path
        if "/v2/" in path and changed != data:
            [damage] = store.verify().damaged
            assert [f"{damage.path}/{name}" for name in damage.files] == [path]
        storage.write(path, data)
    assert not store.verify().damaged
    assert outcome(store.location) == expected


def test_verify_names_the_damage_and_just_that_is_recomputed(store, add, fstore, small_chunks):
    add(rows := make_rows(16, ["train"]))
    embed(store)
    assert "all intact" in fstore("verify")
    flip(store, "news/fake/claim/train/v1/mean/c.1.0")
    store.storage.delete(["news/fake/claim/train/v1/mean/c.3.0"])
    with pytest.raises(DamagedError, match="fstore verify"):
        store.read("fake:claim")
    report = fstore("verify", fails=True)
    assert all(word in report for word in ("v1/mean/c.1.0", "v1/mean/c.3.0", "fstore materialize --model fake"))
    assert "damaged" in fstore("ls")
    assert sorted(embed(store)) == sorted(claims_of(rows[4:8] + rows[12:]))
    assert_array_equal(store.read("fake:claim").vectors, vectors(claims_of(rows)))
    assert fstore("verify", "--json")["ok"]
    store.gc()
    assert "all intact" in fstore("verify")


@may_warn("is damaged or missing")
def test_reuse_finds_damage_by_itself(store, add, small_chunks):
    add(rows := make_rows(12, ["train"]))
    embed(store)
    for chunk in ("c.0.0", "c.2.0"):
        flip(store, f"news/fake/claim/train/v1/mean/{chunk}")
    assert len(embed(store, "alias")) == 8
    assert_array_equal(store.read("alias:claim").vectors, vectors(claims_of(rows)))


def test_a_missing_manifest_never_gives_way_to_an_older_version(store, rows):
    embed(store, force=True, splits=["train"])
    store.storage.delete([f"{VERSION}/manifest.json"])
    store.gc()
    with pytest.raises(DamagedError, match=r"v2/manifest\.json"):
        store.read("fake:claim", "train")
    assert embed(store) == []
    assert store.read("fake:claim", "train").version.number == 3


@pytest.mark.parametrize("name", ["table.parquet", "manifest.json"])
@may_warn("so a new version takes its place")
def test_a_damaged_table_is_repaired_by_adding_it_again(store, rows, add, name):
    flip(store, f"_fstore/tables/news/v1/{name}")
    with pytest.raises(DamagedError, match="fstore dataset add"):
        featurestore.open(store.location).read("fake:claim")
    assert add(rows).new_version
    assert embed(store) == []
    assert store.read("fake:claim").labels.tolist() == [row["label"] for row in rows]


def test_verify_checks_tags_and_runs(store, rows):
    store.tag("t")
    run = store.runs.save({}, {"weights": b"abc"}, dataset=store.dataset(), versions=[])
    for path in ("_fstore/tags/news/t.json", f"_fstore/runs/{run}/files/weights"):
        flip(store, path)
    assert [damage.path for damage in store.verify().damaged] == ["_fstore/tags/news/t.json", f"_fstore/runs/{run}"]
    with pytest.raises(DamagedError):
        store.runs.file(run, "weights")


@pytest.mark.parametrize(
    ("kind", "views", "writes"), [("exception", ["mean"], 21), ("full", ["mean"], 21), ("crash", VIEWS, 29)]
)
@pytest.mark.slow
def test_a_fault_at_every_write_loses_nothing(store, tmp_path, kind, views, writes):
    rows = make_rows(3, ["train"])
    add_rows(store, rows, tmp_path)
    embed(store, views=views)  # later jobs keep them
    earlier = snapshot(store, ["news", "_fstore/tables/news/v1"])

    for at in itertools.count():
        rows[0]["claim"] = f"edit {at}"
        with failing(store, at, kind) as faults, suppress(InjectedError, StorageError):
            add_rows(store, rows, tmp_path)
            embed(store)
        if not faults:
            break
        add_rows(store, rows, tmp_path)
        assert embed(store) in ([], [rows[0]["claim"]])
        assert_array_equal(store.read("fake:claim").vectors, vectors(claims_of(rows)))
        if "tokens" in views:
            assert_tokens(store.read("fake:claim:tokens"), claims_of(rows))
    assert at == writes  # the writes of a table, a part and a version
    assert snapshot(store, ["news", "_fstore/tables/news/v1"]).items() >= earlier.items()
    assert not store.verify().damaged


def test_a_full_disk_is_explained_and_leaves_no_temporary_file(tmp_path, monkeypatch):
    store = featurestore.open(tmp_path / "store")
    add_rows(store, make_rows(), tmp_path)
    before = snapshot(store)

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StorageError, match="No space left"):
        embed(store)
    assert snapshot(store) == before


def test_a_copy_that_lost_its_reservations_is_not_overwritten(store, rows, new_store):
    copy = restore(new_store(), {path: data for path, data in snapshot(store).items() if "/claims/" not in path})
    embed(copy, recipe="b")
    assert snapshot(copy, ["news"]).items() >= snapshot(store, ["news"]).items()
