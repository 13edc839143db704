import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import featurestore
from featurestore.errors import StaleError, StorageError
from featurestore.store.transfer import dumping, vector_files
from tests.expected import may_warn
from tests.store.fakes import claims_of, embed, make_rows, vectors
from tests.store.files import failing, snapshot

ROWS = make_rows(15, ("train", "test", "train"))
IDS = np.array([row["id"] for row in ROWS])
VECTORS = vectors(claims_of(ROWS))
SHUFFLE = np.random.default_rng(0).permutation(len(ROWS))


@pytest.mark.slow
def test_every_form_is_joined_by_id(store, add, fstore, tmp_path, small_chunks):
    add(ROWS)
    ids = IDS[SHUFFLE]
    shuffled = VECTORS[SHUFFLE]
    np.savez_compressed("a.npz", ids=ids.astype("S"), vectors=np.asfortranarray(shuffled, ">f8"))
    pq.write_table(pa.table({"vectors": shuffled.tolist(), "ids": ids.tolist()}), "a.parquet", row_group_size=4)
    np.save("a.npy", shuffled)
    np.save("ids.npy", ids)
    np.save("ordered.npy", VECTORS.astype(np.int32))
    (tmp_path / "ids.txt").write_text("\r\n".join(ids) + "\r\n\r\n", encoding="utf-8-sig")
    forms = ["a.npz", "a.parquet", "a.npy --ids ids.txt", "a.npy --ids ids.npy", "ordered.npy --table-order"]
    for number, form in enumerate(forms):
        made = fstore("import", f"m{number}:claim", *form.split(), "--json")
        assert [(version["split"], version["rows"]) for version in made] == [("train", 10), ("test", 5)]
        assert_array_equal(store.read(f"m{number}:claim", ids=IDS).vectors, VECTORS)


def test_dump_writes_what_other_tools_and_import_read(store, add, fstore, tmp_path, small_chunks):
    rows = [{**row, "id": str(number // 2), "split": ("train", "test")[number % 2]} for number, row in enumerate(ROWS)]
    add(rows)
    embed(store)
    for name in ("a.npz", "a.parquet"):
        fstore("dump", "fake:claim", "--out", name)
        dumped = dict(np.load(name)) if name == "a.npz" else pq.read_table(name).to_pydict()
        assert_array_equal(dumped["vectors"], VECTORS)
        for column in ("id", "label", "split"):
            assert list(dumped[f"{column}s"]) == [row[column] for row in rows]
        fstore("import", "back:claim", name)
        assert_array_equal(store.read("back:claim").vectors, VECTORS)
    fstore("dump", "fake:claim", "--split", "test", "--out", "b.npy")
    assert_array_equal(np.load("b.npy"), VECTORS[1::2])
    assert (tmp_path / "b.ids.txt").read_text().split() == [str(number) for number in range(7)]
    assert "Several splits" in fstore("import", "b:claim", "b.npy", "--ids", "b.ids.txt", fails=True)
    fstore("import", "b:claim", "b.npy", "--table-order", "--split", "test")
    assert_array_equal(store.read("b:claim", "test").vectors, VECTORS[1::2])


def test_a_failed_dump_leaves_the_old_file(store, rows, fstore, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/a.npz").write_text("old")
    store.storage.delete(["news/fake/claim/test/v1/mean/c.0.0"])
    assert "damaged" in fstore("dump", "fake:claim", "--out", "out/a.npz", fails=True)
    assert [(path.name, path.read_text()) for path in (tmp_path / "out").iterdir()] == [("a.npz", "old")]


def test_bad_files_are_refused_and_change_nothing(store, add, fstore, tmp_path):
    add(ROWS)
    late_nan = VECTORS.copy()
    late_nan[13] = np.nan
    np.savez("nan.npz", ids=IDS, vectors=late_nan)
    np.savez("huge.npz", ids=IDS, vectors=VECTORS.astype(float) * 1e300)
    np.savez("twice.npz", ids=["r0", "r0"], vectors=VECTORS[:2])
    np.savez("unknown.npz", ids=["r0", "zz"], vectors=VECTORS[:2])
    np.savez("foreign.npz", ids=[1, 2], vectors=VECTORS[:2])
    np.savez("short.npz", ids=IDS[:3], vectors=VECTORS)
    np.savez("pickled.npz", ids=IDS.astype(object), vectors=VECTORS)
    np.savez("unnamed.npz", VECTORS)
    np.save("bare.npy", VECTORS)
    np.save("few.npy", VECTORS[:4])
    np.save("cube.npy", VECTORS[None])
    (tmp_path / "half.npy").write_bytes((tmp_path / "bare.npy").read_bytes()[:-40])
    (tmp_path / "page.parquet").write_text("<html>")
    pq.write_table(pa.table({"ids": ["r0", "r1"], "vectors": [[1.0], [1.0, 2.0]]}), "ragged.parquet")
    pq.write_table(pa.table({"ids": ["r0"], "vectors": ["[1.0]"]}), "text.parquet")
    before = snapshot(store)
    for words, cause in {
        "nan.npz": "'r13'",
        "huge.npz": "infinity",
        "twice.npz": "several vectors for 'r0'",
        "unknown.npz": "--skip-unknown",
        "foreign.npz": "look like 'r0'",
        "short.npz": "15 vectors for 3 ids",
        "pickled.npz": "pickled",
        "unnamed.npz": "arr_0",
        "nan.npz --table-order": "its own ids",
        "bare.npy": "--table-order",
        "bare.npy --table-order --split tset": "'test'",
        "few.npy --table-order": "has 4 rows",
        "cube.npy --table-order": "shape",
        "half.npy --table-order": "Can't read",
        "page.parquet": "Can't read",
        "ragged.parquet": "differ in length",
        "text.parquet": "lists of numbers",
        "absent.npz": "no file",
        "a.pt": ".npz",
    }.items():
        message = fstore("import", "m:claim", *words.split(), fails=True)
        assert cause in message
        assert message.count("\n") <= 2
    assert snapshot(store) == before


def test_imported_vectors_follow_their_ids_and_are_never_reused(store, add, fstore):
    add(ROWS)
    np.savez("a.npz", ids=[*IDS[1:], "zz"], vectors=-np.roll(VECTORS, -1, 0))
    assert "no vector for 'r0'" in fstore("import", "m:claim", "a.npz", "--skip-unknown")
    assert len(embed(store)) == len(ROWS)
    assert "another model name" in fstore("import", "fake:claim", "a.npz", fails=True)

    add([{**row, "label": "x"} for row in ROWS[-2::-1]])
    assert_array_equal(store.read("m:claim").vectors, -VECTORS[-2:0:-1])
    assert set(store.read("m:claim").labels) == {"x"}
    for changed in ([*ROWS, {**ROWS[0], "id": "new"}], [*ROWS[:-1], {**ROWS[-1], "claim": "edited"}]):
        add(changed)
        with pytest.raises(StaleError, match="fstore import"):
            store.read("m:claim", "train")


def test_an_import_that_stops_between_splits_is_not_read_as_a_mix(store, add, tmp_path):
    add(ROWS)
    np.save(file := tmp_path / "a.npy", VECTORS)
    store.import_vectors("m:claim", file, table_order=True)
    np.save(file, -VECTORS)
    with failing(store, 12, "crash"), pytest.raises(StorageError):
        store.import_vectors("m:claim", file, table_order=True)
    with pytest.raises(StaleError, match="only some of the splits"):
        store.read("m:claim", "train")
    with pytest.raises(StaleError, match="only some of its splits"):
        store.import_vectors("m:claim", -VECTORS[1:2], ids=["r1"])
    store.import_vectors("m:claim", file, split="test", table_order=True)
    assert_array_equal(store.read("m:claim").vectors, -VECTORS)


@may_warn("has no vector for")
def test_one_long_id_does_not_widen_every_row(tmp_path, monkeypatch):
    for module in (dumping, vector_files):
        monkeypatch.setattr(module, "BLOCK_BYTES", 1 << 18, raising=False)
    ids = ["x" * 482, *map(str, range(1, 10_000))]
    store = featurestore.open(tmp_path / "store")
    store.add_dataset("d", {"train": {"id": ids, "text": ids}}, text="text")
    store.import_vectors("warm:text", np.ones((1, 1)), ids=ids[:1])
    tracemalloc.start()
    try:
        store.import_vectors("m:text", np.ones((len(ids), 1)), ids=ids)
        store.dump("m:text", tmp_path / "a.npz")
        store.import_vectors("m:text", tmp_path / "a.npz")
        assert store.read("m:text", ids=ids[::-1]).ids.tolist() == ids[::-1]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < len(ids) * 482 * 4 / 2  # half of one padded array
    assert np.load(tmp_path / "a.npz")["ids"].tolist() == ids
