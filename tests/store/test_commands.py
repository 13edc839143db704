import pytest

from tests.store.fakes import embed, make_rows
from tests.store.files import snapshot


def test_ls_show_and_log(store, rows, add, fstore):
    edited = [
        {**rows[0], "claim": "long"},
        {**rows[2], "claim": "broken"},
        *rows[3:],
        {**rows[0], "id": "new"},
        rows[1],
    ]
    store.tag("first")
    add(edited)
    assert "8 v1 stale" in fstore("ls")
    embed(store, recipe="b", views=("mean", "cls"))

    [feature] = fstore("ls", "--json")
    assert (feature["name"], feature["views"], feature["stale"]) == ("fake:claim", {"mean": 8, "cls": 8}, None)
    assert [(split["rows"], split["version"]) for split in feature["splits"].values()] == [(8, 2), (4, 2)]
    [train] = fstore("show", "fake:claim", "--split", "train", "--json")
    assert (train["skipped"], train["cut"], train["recipe"]["weights"]) == ({"r2": "it is broken"}, ["r0"], "b")
    assert "it is broken: r2" in fstore("show", "fake:claim")
    assert "weights: a" in fstore("show", "fake:claim@first")

    events = {(event["name"], event["split"], event["version"]): event for event in fstore("log", "--json")}
    assert events["news", None, 2]["why"] == "1 row added; 2 rows edited"
    assert events["fake:claim", "train", 1]["tags"] == ["first"]
    why = "1 row added; 1 row edited; 1 row removed; weights: 'a' -> 'b'; view cls added"
    assert events["fake:claim", "train", 2]["why"] == why
    assert "rows reordered" in fstore("log", "fake:claim", "--split", "test")


def test_runs_are_listed_and_shown(store, rows, fstore):
    version = store.read("fake:claim", "train").version
    run = store.runs.save(
        {"setup": "fake:\x1b[2Jclaim"}, {"a.bin": b"abc"}, dataset=store.dataset(), versions=[version]
    )
    assert [record["id"] for record in fstore("ls", "--runs", "--json")] == [run]
    assert fstore("show", run, "--json")["versions"] == [version.path]
    assert "\x1b" not in fstore("show", run) + fstore("ls", "--runs")
    assert store.runs.file(run, "a.bin") == b"abc"
    assert store.runs.list("other") == []


def test_drafts(store):
    draft = store.runs.draft("any ../ text")
    draft.put("step-1", b"a\nb")
    draft.put("step-2", b"")
    assert (draft.names(), draft.get("step-1"), draft.get("step-2")) == (["step-1", "step-2"], b"a\nb", b"")
    path = min(entry.path for entry in store.storage.walk("_fstore/drafts"))
    store.storage.write(path, store.storage.read(path)[:-1])
    assert draft.get("step-1") is None
    draft.discard()
    assert draft.names() == []


def test_an_empty_store_names_the_fix_and_stays_empty(store, fstore):
    assert "fstore dataset add" in fstore("ls")
    for command in ("show m:i", "log", "verify", "tag t", "rm m:i", "dump m:i --out a.npz", "import m:i a.npz"):
        assert "fstore dataset add" in fstore(*command.split(), fails=True)
    assert "Nothing to free" in fstore("gc")
    assert not snapshot(store)
    assert store.storage.read("zarr.json") is None


def test_mistakes_get_short_messages_and_change_nothing(store, rows, add, fstore):
    before = snapshot(store)
    for command, fix in {
        "show fake:clam": "Did you mean 'fake:claim'",
        "log other:claim": "fstore materialize --model other",
        "show fake": "MODEL:INPUT",
        "show fake:claim@v9": "fstore log",
        "show fake:claim@nope": "no tag",
        "ls --dataset new": "Did you mean 'news'",
        "ls --dataset ../x": "news",
        "dump fake:claim:cls --out a.npz": "no view 'cls'",
        "dump fake:claim@v1 --out a.npz": "--split",
        "dump fake:claim --split val --out a.npz": "no split 'val'",
        "dump fake:claim --split ../x --out a.npz": "name",
        "dump fake:claim --out a.csv": ".parquet",
        "import ../m:claim a.npz": "name",
        "tag v2": "names a version",
        "tag ../t": "name",
        "rm fak": "Did you mean 'fake'",
        "rm fake:claim:mean": "deleted whole",
        "rm ..": "no model",
    }.items():
        message = fstore(*command.split(), fails=True)
        assert fix in message
        assert message.count("\n") <= 2
    assert snapshot(store) == before
    add(make_rows(), name="other")
    assert "--dataset: news, other" in fstore("show", "fake:claim", fails=True)


@pytest.mark.parametrize(
    "location", ["gs://bucket/x", "s3://", "s3:/bucket", "s3://b//x", "s3://key:hunter2@bucket/x", ""]
)
def test_a_location_that_is_no_store(cli, location):
    message = cli("ls", "--store", location, fails=True)
    assert "s3://bucket/" in message
    assert "hunter2" not in message
