"""How an import stands to the earlier ones, and to a table that changes."""

import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import featurestore
from featurestore.errors import DamagedError, FstoreWarning, InputError, StaleError, StorageError
from featurestore.store.io import publishing
from featurestore.store.transfer import importing
from tests.store.fakes import add_rows, claims_of, make_rows, vectors
from tests.store.files import flip, snapshot
from tests.store.test_life_cycle import once_before

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.errors.FstoreWarning")

ROWS = make_rows(24)


@pytest.fixture
def store(tmp_path):
    return featurestore.open(tmp_path / "store")


def put(store, rows, model="a", feature="m:claim", width=8, **options):
    made = vectors(claims_of(rows), model, width=width)
    return store.import_vectors(feature, made, ids=[row["id"] for row in rows], **options)


def assert_holds(store, rows, model="a", feature="m:claim"):
    read = store.read(feature)
    assert read.ids.tolist() == [row["id"] for row in rows]
    assert_array_equal(read.vectors, vectors(claims_of(rows), model))


def test_an_import_keeps_the_rows_that_it_does_not_name(new_store, tmp_path, small_chunks):
    store = new_store()
    add_rows(store, ROWS[:16], tmp_path)
    put(store, ROWS[:16])
    add_rows(store, ROWS[16:], tmp_path, append=True)
    put(store, ROWS[:15:-1])
    store.gc()
    assert_holds(store, ROWS)


def test_replace_drops_the_other_rows_of_every_split(store, add, fstore):
    add(ROWS)
    put(store, ROWS)
    np.savez("b.npz", ids=["r0"], vectors=vectors(claims_of(ROWS[:1]), "b"))
    assert "no vector for 'r1'" in fstore("import", "m:claim", "b.npz", "--replace")
    assert_holds(store, ROWS[:1], "b")


def test_a_correction_keeps_the_others_and_says_so(store, add):
    add(ROWS)
    put(store, ROWS)
    with pytest.warns(FstoreWarning, match="replaces 1 vectors, and 11 earlier ones stay"):
        put(store, ROWS[:1], "b")
    expected = np.concatenate([vectors(claims_of(ROWS[:1]), "b"), vectors(claims_of(ROWS[1:]))])
    assert_array_equal(store.read("m:claim").vectors, expected)


def test_another_width_is_refused_unless_it_replaces_all(store, add):
    add(ROWS)
    put(store, ROWS)
    before = snapshot(store)
    with pytest.raises(InputError, match="replace=True"):
        put(store, ROWS[:-1], width=3)
    assert snapshot(store) == before
    put(store, ROWS, width=3)
    assert store.read("m:claim").vectors.shape == (24, 3)


def test_rows_outside_a_sample_keep_their_vectors(store, add):
    add(ROWS[:20])
    put(store, ROWS[:20])
    add(ROWS[12:])
    put(store, ROWS[20:])
    assert_holds(store, ROWS[12:])
    store.gc()
    add(ROWS)
    assert_holds(store, ROWS)


@pytest.mark.parametrize("named", [ROWS, ROWS[:3]], ids=["every row", "the sample"])
def test_replaced_vectors_do_not_come_back_with_their_rows(store, add, named):
    add(ROWS)
    put(store, ROWS)
    add(ROWS[:3])  # which has no val
    put(store, named, "b", skip_unknown=True)
    add(ROWS)
    for split in ("train", "val", "test"):
        with pytest.raises(StaleError):
            store.read("m:claim", split)
    put(store, ROWS[3:], "b")
    assert_holds(store, ROWS, "b")


def test_rows_that_change_split_take_their_vectors_along(store, add):
    add(ROWS[:20])
    put(store, ROWS[:20])
    moved = [row | {"split": other["split"]} for row, other in itertools.pairwise(ROWS)]
    add(moved[:21])
    put(store, ROWS[20:21])
    store.gc()
    assert_holds(store, ROWS[:21])
    assert sum(version.rows for version in store.show("m:claim")) == 21


def test_splits_that_share_ids_do_not_lend_each_other_vectors(store, add):
    rows = [row | {"id": str(number // 2), "split": ("train", "test")[number % 2]} for number, row in enumerate(ROWS)]
    add(rows)
    put(store, rows[::2], split="train")
    add(rows[1:])
    put(store, rows[3::2], split="test")
    assert store.read("m:claim", "test").version.skipped().keys() == {"0"}


def test_an_edited_row_stays_stale_until_it_is_imported(store, add):
    add(ROWS)
    put(store, ROWS)
    edited = [row | {"claim": f"new {row['id']}"} if row["id"] in ("r0", "r2") else row for row in ROWS]
    add(edited)
    put(store, edited[:1])
    with pytest.raises(StaleError):
        store.read("m:claim")
    put(store, edited[2:3])
    assert_holds(store, edited)


@pytest.mark.parametrize("feature", ["m:claim", "m:embedding"])
@pytest.mark.parametrize("cells", [("old", "new"), ("old", ""), ("", "new")])
def test_any_edit_makes_an_import_stale_under_any_name(store, add, feature, cells):
    before, after = ([ROWS[0] | {"claim": cell}, *ROWS[1:]] for cell in cells)
    add(before)
    put(store, before, feature=feature)
    add([row | {"label": "x"} for row in before[::-1]])
    assert_holds(store, before[::-1], feature=feature)
    add(after)
    with pytest.raises(StaleError):
        store.read(feature)


def test_an_unknown_input_outlasts_a_new_column(store):
    columns = {name: [row[name] for row in ROWS] for name in ROWS[0]}
    store.add_dataset("news", columns)
    put(store, ROWS, feature="m:embedding")
    store.add_dataset("news", columns | {"note": ["more words"] * 24}, text=["claim", "note"])
    assert_holds(store, ROWS, feature="m:embedding")


def test_an_unknown_input_that_was_stored_without_digests_goes_stale_too(store, add, monkeypatch):
    def without_digests(storage, key, rows, provenance, write=importing.write_version, **facts):
        rows.digests[:] = b""
        return write(storage, key, rows, provenance={"file": "a.npz"}, **facts)

    add(ROWS[:20])
    with monkeypatch.context() as patch:
        patch.setattr(importing, "write_version", without_digests)
        put(store, ROWS[:20], feature="m:embedding")
    add([ROWS[0] | {"claim": "new"}, *ROWS[1:20]])
    store.gc()
    with pytest.raises(StaleError):
        store.read("m:embedding")
    add(ROWS[4:])
    put(store, ROWS[20:], feature="m:embedding")
    add(ROWS)
    assert_holds(store, ROWS, feature="m:embedding")
    assert not any(event.changed for event in store.log("m:embedding"))


@pytest.mark.parametrize("name", ["vectors/c.0.0", "ids/c.0", "digests/c.0.0", "manifest.json"])
def test_a_damaged_import_is_mended_only_by_every_row(store, add, name):
    add(ROWS)
    put(store, ROWS)
    flip(store, f"news/m/claim/train/v1/{name}")
    with pytest.raises(DamagedError, match="Import every row"):
        put(store, ROWS[:1])
    put(store, ROWS)
    assert_holds(store, ROWS)


@pytest.mark.parametrize(
    "moment", [(importing, "write_version"), (publishing, "seal")], ids=["before", "after its claim"]
)
def test_of_two_imports_at_once_one_is_told(store, add, monkeypatch, moment):
    add(rows := make_rows(6, ["train"]))
    once_before(monkeypatch, *moment, lambda: put(store, rows[:3]))
    with pytest.raises(StorageError, match="again"):
        put(store, rows[3:])
    put(store, rows[3:])
    assert_holds(store, rows)


@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.sets(st.integers(0, 7), min_size=1), st.integers(0, 3)), min_size=2, max_size=4))
@pytest.mark.slow
def test_importing_only_what_is_new_loses_nothing_whatever_the_table_does(tmp_path_factory, steps):
    folder = tmp_path_factory.mktemp("steps")
    store = featurestore.open(folder / "store")
    seen = set()
    for numbers, shift in steps:
        table = [ROWS[number] | {"split": ROWS[number + shift]["split"]} for number in sorted(numbers)]
        add_rows(store, table, folder)
        put(store, [ROWS[number] for number in numbers - seen] or table[:1])
        seen |= numbers
        store.gc()
        assert_holds(store, table)


def test_ls_counts_the_tables_rows_and_explains_retained_vectors(cli, store, add):
    add(ROWS)
    put(store, ROWS)
    add(ROWS[1:])
    size = store.dataset().size(ROWS[0]["split"])
    np.savez("b.npz", ids=[row["id"] for row in ROWS[1:]], vectors=vectors(claims_of(ROWS[1:]), "a", width=8))
    for printed in (cli("ls"), cli("import", "m:claim", "b.npz"), cli("ls")):
        assert "keeps the vectors of 1 row" in printed
        assert f" {size} " in printed
        assert f" {size + 1} " not in printed


def test_a_version_removed_on_one_split_is_not_blamed_on_an_import(store, add):
    add(ROWS)
    put(store, ROWS)
    put(store, ROWS, "b")
    store.rm("m:claim@v2", split="train")
    with pytest.raises(StaleError, match="v2 of m:claim was removed on train alone"):
        store.read("m:claim")


def test_a_hub_id_stands_for_the_name_that_it_is_stored_under(store, add):
    add(ROWS)
    put(store, ROWS, feature="Org/Model-v1.5:claim")
    assert store.features().to_pandas()["name"].tolist() == ["org-model-v1.5:claim"]
    assert_holds(store, ROWS, feature="Org/Model-v1.5:claim")
    assert store.rm("Org/Model-v1.5").to_pandas()["kind"].unique().tolist() == ["version"]
