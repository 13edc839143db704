import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
from numpy.testing import assert_array_equal

from featurestore.store import ReusableVectors
from featurestore.store.io.publishing import ATTEMPTS
from tests.store.fakes import claims_of, embed, make_rows, vectors

pytestmark = pytest.mark.slow

WRITERS = 8
ROUNDS = 3


def test_one_of_eight_creates_a_file(store):
    with ThreadPoolExecutor(8) as threads:
        for race in range(20):
            path = f"_fstore/race-{race}"
            won = list(threads.map(store.storage.create, [path] * 8, [b"%d" % racer for racer in range(8)]))
            assert won.count(True) == 1
            assert store.storage.read(path) == b"%d" % won.index(True)


@pytest.mark.parametrize("blind_listings", [1, ATTEMPTS])
def test_a_job_outlasts_listings_that_miss_its_vectors(store, add, monkeypatch, blind_listings):
    add(rows := make_rows(8, ["train"]))
    embed(store, "first")
    listed = ReusableVectors._sources
    publish = ReusableVectors.publish
    blind = iter(range(blind_listings))

    def publish_beside_gc(self, *arguments, **keywords):
        monkeypatch.setattr(ReusableVectors, "_sources", lambda self: listed(self) if next(blind, None) is None else [])
        return publish(self, *arguments, **keywords)

    monkeypatch.setattr(ReusableVectors, "publish", publish_beside_gc)
    assert embed(store, "second") == []
    assert_array_equal(store.read("second:claim").vectors, vectors(claims_of(rows)))


def test_eight_writers_beside_a_reader_and_gc(store, add):
    add(rows := make_rows(40, ["train"]))
    embed(store, "shared")
    expected = vectors(claims_of(rows))
    # Half of the writers share a key and a recipe. The others each have their own key, and change its recipe.
    jobs = [
        (f"own{writer}", f"r{turn}") if writer % 2 else ("shared", "a")
        for turn in range(ROUNDS)
        for writer in range(WRITERS)
    ]
    with (
        ProcessPoolExecutor(WRITERS, multiprocessing.get_context("spawn")) as processes,
        ThreadPoolExecutor(1) as thread,
    ):
        writers = [processes.submit(embed, store, model, recipe, force=model == "shared") for model, recipe in jobs]

        def collect():
            while not all(writer.done() for writer in writers):
                store.gc()

        collector = thread.submit(collect)
        seen = set()
        while not collector.done():
            read = store.read("shared:claim")
            assert_array_equal(read.vectors, expected)
            seen.add(read.version.number)
        for task in (*writers, collector):
            task.result()

    assert len(seen) > 1
    assert not store.verify().damaged
    assert len(store.features()) == 1 + WRITERS // 2
    for feature in store.features():
        read = store.read(feature.name)
        assert_array_equal(read.vectors, vectors(claims_of(rows), read.version.recipe["weights"]))
    published = [entry for entry in store.storage.walk("_fstore/claims") if entry.path.endswith(".published")]
    assert len(published) == 1 + len(jobs)
