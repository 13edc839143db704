import errno
import os
import time
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

import featurestore
from featurestore.errors import DamagedError, InputError, NotFoundError, StaleError, StorageError
from featurestore.store import tables
from featurestore.store.io import heartbeat, publishing
from featurestore.store.upkeep import deleting
from tests.store.fakes import add_rows, claims_of, embed, make_rows, vectors
from tests.store.files import failing, flip, snapshot


def save_run(store):
    read = store.read("fake:claim")
    return store.runs.save({"macro_f1": 0.5}, {"a": b"a"}, dataset=read.dataset, versions=read.versions)


def numbers(store):
    return [event.version for event in store.log("fake:claim", "train")]


def once_before(monkeypatch, owner, name, action):
    """Let something else happen just before a function's next call."""
    original = getattr(owner, name)

    def interrupted(*arguments, **options):
        monkeypatch.setattr(owner, name, original)
        action()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, interrupted)


def test_a_tag_reads_the_same_for_ever(store, rows, add, fstore):
    fstore("tag", "paper")
    add([{**row, "claim": f"new {row['id']}", "label": "x"} for row in rows[2:]])
    embed(store, recipe="b")
    fstore("gc", "--keep-last", 1, "--parts", "--yes")
    assert "never move" in fstore("tag", "paper", fails=True)
    for target in ("fake:claim", "fake:claim@v1 --split train", "fake", "news"):
        assert "@paper" in fstore("rm", *target.split(), "--yes", "--runs", fails=True)
    pinned = store.read("fake:claim@paper")
    assert pinned.labels.tolist() == [row["label"] for row in rows]
    assert_array_equal(pinned.vectors, vectors(claims_of(rows)))
    assert store.dataset("news", "paper").version == 1
    assert [tag["name"] for tag in fstore("tag", "--json")] == ["paper"]


def test_a_tag_skips_stale_features_and_says_so(store, rows, add, fstore):
    add(rows[1:])
    assert "fake:claim is skipped" in fstore("tag", "t")
    with pytest.raises(NotFoundError):
        store.read("fake:claim@t", "test")


def test_deleting_shows_and_asks_first(store, rows, fstore):
    embed(store, recipe="b")
    before = snapshot(store)
    for command in (["gc"], ["rm", "fake:claim"]):
        assert "news/fake/claim/train/v1" in fstore(*command, input="n\n", fails=True)
        assert "--yes" in fstore(*command, input="", fails=True)
        assert "Would free" in fstore(*command, "--dry-run")
    assert snapshot(store) == before
    freed = fstore("gc", "--json", input="y\n")
    assert freed["bytes"] == sum(
        len(data) for path, data in before.items() if path.startswith("news") and "/v1/" in path
    )
    assert numbers(store) == [2]


def test_gc_keeps_what_runs_name_until_told_otherwise(store, rows):
    run = save_run(store)
    for recipe in "bcd":
        embed(store, recipe=recipe)
    assert [item.path for item in store.gc(keep_last=3, dry_run=True).items if "train" in item.path] == [
        "news/fake/claim/train/v1"
    ]
    store.gc()
    assert numbers(store) == [1, 4]
    with pytest.raises(InputError, match=run):
        store.rm("fake:claim@v1", split="train")
    store.gc(keep_last=1)
    assert numbers(store) == [4]
    assert (store.runs.load(run)["macro_f1"], store.runs.file(run, "a")) == (0.5, b"a")


def test_gc_keeps_an_older_version_that_matches_todays_table(store, rows, add):
    add(rows[3:])
    embed(store)
    add(rows[6:])
    add(rows)
    assert [item.path for item in store.gc().items] == ["_fstore/tables/news/v3"]
    assert_array_equal(store.read("fake:claim").vectors, vectors(claims_of(rows)))


def test_numbers_are_never_reused(store, rows, add):
    store.tag("t")
    save_run(store)
    store.save_model_settings("news", "fake", {})
    store.rm("@t", "news", runs=True)
    assert store.datasets() == store.runs.list() == []
    assert all(".claim" in path or ".published" in path or ".removed" in path for path in snapshot(store))
    assert add(rows).dataset.version == 2
    assert len(embed(store)) == len(rows)
    assert numbers(store) == [2]


def test_gc_keeps_unpublished_parts_unless_told(store, add):
    add(make_rows(20, ["train"]))

    def collect_and_stop(texts):
        assert not store.gc(parts=True).items
        raise KeyboardInterrupt

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            embed(store, on_batch=collect_and_stop)
    assert "--parts" in store.gc().kept[0]
    assert [item.kind for item in store.gc(parts=True).items] == ["unpublished parts"]
    assert len(embed(store)) == 20


def test_gc_clears_up_after_a_crash_once_the_heartbeat_expires(store, rows, request):
    with failing(store, 8, "crash"), pytest.raises(StorageError):
        embed(store, recipe="b")
    assert not store.gc().items
    request.getfixturevalue("long_ago")
    assert {item.kind for item in store.gc().items} == {"unfinished version", "stray file"}
    assert snapshot(store, ["news/fake/claim/train/v2"]) == {"news/fake/claim/train/v2/manifest.json": b""}
    assert not store.gc().items


def test_a_paused_writer_cannot_publish_after_gc(store, rows, long_ago, monkeypatch):
    once_before(monkeypatch, publishing, "seal", store.gc)
    with pytest.raises(StorageError, match="abandoned"):
        embed(store, recipe="b")
    assert_array_equal(store.read("fake:claim").vectors, vectors(claims_of(rows)))
    assert embed(store, recipe="b") == []
    assert numbers(store) == [1, 3]


def test_a_slow_writer_keeps_its_heartbeat(store, monkeypatch):
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.01)

    def wait_for_a_beat(reservation):
        first = publishing.list_reservations(store.storage)[0].marks["claim"]
        assert any(
            time.sleep(0.01) or publishing.list_reservations(store.storage)[0].marks["claim"] > first
            for _ in range(3000)
        )
        return {}

    publishing.publish(store.storage, "a/b/c/d", wait_for_a_beat)


def test_a_tag_made_during_a_removal_is_honoured(store, rows, monkeypatch):
    once_before(monkeypatch, deleting, "_withdraw", lambda: store.tag("late"))
    assert not store.rm("fake:claim").items
    assert_array_equal(store.read("fake:claim@late").vectors, vectors(claims_of(rows)))


def test_a_read_goes_on_when_gc_frees_its_version(store, rows, monkeypatch):
    once_before(monkeypatch, type(store.storage), "read_into", lambda: (embed(store, recipe="b"), store.gc()))
    assert_array_equal(store.read("fake:claim", "test").vectors, vectors(claims_of(rows, "test"), "b"))


def test_nothing_is_freed_while_a_tag_is_unreadable(store, rows):
    store.tag("t")
    embed(store, recipe="b")
    flip(store, "_fstore/tags/news/t.json")
    with pytest.raises(DamagedError, match="fstore rm @t"):
        store.gc()
    store.rm("@t")
    assert len(store.gc().items) == 2


@pytest.mark.parametrize(
    "moment", [(tables.versions, "publish"), (publishing, "seal")], ids=["before its reservation", "after it"]
)
def test_two_appends_at_once_lose_no_rows(store, add, tmp_path, monkeypatch, moment):
    rows = make_rows(9, ["train"])
    first = add(rows[:3]).dataset
    (tmp_path / "rival").mkdir()
    once_before(monkeypatch, *moment, lambda: add_rows(store, rows[3:6], tmp_path / "rival", append=True))
    add(rows[6:], append=True)
    assert store.dataset().rows("train").ids.tolist() == [row["id"] for row in rows]
    with pytest.raises(StaleError):
        store.save_dataset(first, after=first.version)


def test_rm_refuses_a_name_that_means_several_things(store, rows, add):
    embed(store, recipe="b")
    add(rows, name="fake")
    before = snapshot(store)
    with pytest.raises(InputError, match="`split`"):
        store.rm("fake:claim@v2", dataset="news")
    with pytest.raises(InputError, match="a dataset and a model"):
        store.rm("fake")
    with pytest.raises(NotFoundError):
        store.rm("news", dataset="fake")
    assert snapshot(store) == before
    assert [item.path for item in store.rm("fake:claim@v2", dataset="news", split="test").items] == [
        "news/fake/claim/test/v2"
    ]
    store.rm("fake", dataset="fake")
    assert store.datasets() == ["news"]


@pytest.fixture(params=["no bytes", "no files"])
def fill_disk(request, monkeypatch):
    """Makes the disk refuse to sync anything, or also to make files, until a file with contents is deleted."""
    full = []

    def refusing(original):
        def call(*arguments, **options):
            if full:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return original(*arguments, **options)

        return call

    def unlink(path, missing_ok=False, original=Path.unlink):
        if path.is_file() and path.stat().st_size and "/v1/" in str(path):
            full.clear()
        original(path, missing_ok)

    monkeypatch.setattr(os, "fsync", refusing(os.fsync))
    monkeypatch.setattr(Path, "unlink", unlink)
    if request.param == "no files":
        monkeypatch.setattr(Path, "touch", refusing(Path.touch))
    return lambda: full.append(True)


@pytest.mark.parametrize("command", ["gc", "rm"])
def test_a_full_disk_can_be_freed(tmp_path, fill_disk, long_ago, command):
    store = featurestore.open(tmp_path / "store")
    add_rows(store, rows := make_rows(4, ["train"]), tmp_path)
    embed(store)
    embed(store, recipe="b")
    store.storage.write("_fstore/claims/news/fake/claim/train/v3.claim", b"a writer that ran out of space")
    fill_disk()
    store.gc() if command == "gc" else store.rm("fake:claim@v1")
    assert numbers(store) == [2]
    assert not store.storage.walk("news/fake/claim/train/v1")
    assert_array_equal(store.read("fake:claim").vectors, vectors(claims_of(rows), "b"))


def test_a_late_tag_is_honoured_on_a_full_disk(tmp_path, fill_disk, monkeypatch):
    store = featurestore.open(tmp_path / "store")
    add_rows(store, make_rows(4, ["train"]), tmp_path)
    embed(store)
    once_before(monkeypatch, deleting, "_withdraw", lambda: (store.tag("late"), fill_disk()))
    assert not store.rm("fake:claim").items
    assert publishing.list_reservations(store.storage)[0].marks.keys() == {"claim", "published"}
