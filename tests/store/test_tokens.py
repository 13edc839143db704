"""Token views are read, reused, repaired and freed like pooled ones."""

import json
from contextlib import suppress

import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr
from numpy.testing import assert_array_equal

import featurestore
from featurestore.errors import InputError
from featurestore.store.features import tokens as stored_tokens
from tests.expected import may_warn
from tests.store.fakes import add_rows, assert_tokens, claims_of, embed, make_rows, tokens
from tests.store.files import flip, restore
from tests.store.make_fixture import FIXTURES, SECOND, interrupt
from tests.store.test_portability import files_in

VIEWS = ("mean", "tokens")
FEATURE = "fake:claim:tokens"


def format_of(store):
    return json.loads(store.storage.read("zarr.json"))["attributes"]["fstore_format"]


def test_every_way_to_read_gives_each_rows_tokens(store, add, small_chunks, monkeypatch):
    monkeypatch.setattr(stored_tokens, "SEGMENT_TOKENS", 17)
    rows = make_rows(21)
    rows[5]["claim"] = rows[0]["claim"]
    add(rows)
    embed(store)
    assert format_of(store) == 1
    embed(store, views=VIEWS)
    assert format_of(store) == 2
    assert_tokens(store.read(FEATURE), claims_of(rows))
    order = [20, 3, 3, 0, 17, 5]
    assert_tokens(store.read(FEATURE, ids=[f"r{n}" for n in order]), [rows[n]["claim"] for n in order])
    assert store.read(FEATURE, ids=[]).offsets.tolist() == [0]
    for size in (4, None):
        batches = list(store.batches(FEATURE, rows=size))
        assert [name for batch in batches for name in batch.ids] == [row["id"] for row in rows]
        for batch in batches:
            assert_tokens(batch, [rows[int(name[1:])]["claim"] for name in batch.ids])


def test_other_tools_read_them(tmp_path):
    store = featurestore.open(tmp_path / "store")
    add_rows(store, make_rows(5, ["train"]), tmp_path)
    embed(store, views=VIEWS)
    read = store.read(FEATURE)
    group = zarr.open_group(tmp_path / "store" / read.version.path, mode="r")
    for suffix in ("npz", "npy", "parquet"):
        assert store.dump(FEATURE, tmp_path / f"out.{suffix}").tokens == len(read.vectors)
    for suffix in ("npz", "parquet"):
        with pytest.raises(InputError, match="Pool them first"):
            store.import_vectors("copy:claim", tmp_path / f"out.{suffix}")
    with np.load(tmp_path / "out.npz") as archive:
        for name, array in {"vectors": "tokens", "offsets": "tokens.offsets", "token_ids": "tokens.ids"}.items():
            assert_array_equal(group[array][:], getattr(read, name))
            assert_array_equal(archive[name], getattr(read, name))
    assert_array_equal(np.load(tmp_path / "out.npy"), read.vectors)
    assert_array_equal(np.load(tmp_path / "out.offsets.npy"), read.offsets)
    row = pq.read_table(tmp_path / "out.parquet").to_pylist()[3]
    want = tokens("claim number 3")
    assert (row["vectors"], row["token_ids"]) == (want.vectors.tolist(), want.ids.tolist())
    with pytest.raises(InputError, match="a vector for each token, so name a pooled view such as fake:claim:mean"):
        store.resolve(FEATURE).take([0])


def test_a_killed_job_resumes_and_its_parts_are_freed(store, add):
    add(rows := make_rows(40, ["train"]))
    with suppress(KeyboardInterrupt):
        embed(store, views=VIEWS, on_batch=interrupt)
    assert (format_of(store), store.verify().checked["parts"]) == (2, 1)
    assert len(embed(store, views=VIEWS)) == 40 - 16
    assert_tokens(store.read(FEATURE), claims_of(rows))
    assert not store.storage.walk("_fstore/parts")


@may_warn("is damaged or missing")
@pytest.mark.parametrize(("file", "most"), [("tokens/c.2.0", 4), ("tokens.ids/c.0", 12), ("tokens.offsets/c.0", 12)])
def test_damage_costs_only_the_rows_in_it(store, add, small_chunks, file, most):
    add(rows := make_rows(12, ["train"]))
    embed(store, views=VIEWS)
    flip(store, f"news/fake/claim/train/v1/{file}")
    assert 0 < len(embed(store, "alias", views=VIEWS)) <= most
    assert_tokens(store.read("alias:claim:tokens"), claims_of(rows))


def test_a_store_of_the_second_format_opens_whole(store):
    restore(store, files_in(FIXTURES / "format-2"))
    assert not store.verify().damaged
    assert_tokens(store.read(FEATURE), [claim for claim in claims_of(SECOND) if claim != "broken"])
    assert len(embed(store, "unfinished", recipe="b", views=VIEWS)) == len(SECOND) - 16
