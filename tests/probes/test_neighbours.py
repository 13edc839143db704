import csv
import logging
import shutil

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.neighbors import KNeighborsClassifier

import featurestore
from featurestore.errors import DamagedError, FstoreWarning
from featurestore.probes.neighbours import building, index_cache, nearest, products, pruning
from featurestore.probes.neighbours.index_cache import Matrix, index_of

ROWS = 4000
FEATURE = "made:claim"


def clustered(count, seed, width=22):
    world = np.random.default_rng(0)
    centres = world.standard_normal((40, width))
    generator = np.random.default_rng(seed)
    vectors = centres[generator.integers(40, size=count)] + 0.7 * generator.standard_normal((count, width))
    return (3 + vectors / np.sqrt(np.arange(1, width + 1))).astype(np.float32)


def recall(found, far, k=10):
    """The share of the positions found that are as near as the true k-th."""
    return (np.take_along_axis(far, found, 1) <= np.sort(far)[:, k - 1 : k]).mean()


AWKWARD = {
    "plain": lambda vectors: vectors,
    "an offset": lambda vectors: vectors + 3000,
    "outlying columns": lambda vectors: vectors * np.where(np.arange(22) % 11, 1, 200).astype("f"),
    "uneven lengths": lambda vectors: (vectors - 3) * np.linspace(0.3, 3, len(vectors), dtype="f")[:, None],
    "sorted": lambda vectors: vectors[np.argsort(vectors[:, 0])],
    "copies": lambda vectors: vectors[np.arange(len(vectors)) % 900],
    "whole numbers": lambda vectors: np.rint(4 * vectors),
}


@pytest.fixture
def always_pruning(monkeypatch):
    monkeypatch.setattr(pruning, "WORTH_PRUNING", 0)
    monkeypatch.setattr(pruning, "LEAST_QUERIES", 0)
    monkeypatch.setattr(pruning, "TILE_QUERIES", 32)


@pytest.mark.parametrize("change", AWKWARD.values(), ids=AWKWARD)
@pytest.mark.parametrize("k", [1, 20])
@pytest.mark.parametrize("worth_tightening", [pruning.WORTH_TIGHTENING, 0], ids=["as narrow rows", "as wide rows"])
def test_pruning_keeps_the_neighbours_of_float64(always_pruning, change, k, worth_tightening, monkeypatch):
    monkeypatch.setattr(pruning, "WORTH_TIGHTENING", worth_tightening)
    rows = change(clustered(4133, 1))
    queries = np.vstack([change(clustered(40, 2)), rows[-40:]])
    assert pruning.shortlist(rows, rows.mean(axis=0), queries, k, k) is not None
    expected = cdist(queries, rows).argsort(kind="stable")[:, :k]
    assert nearest(rows, queries, k).positions[:, :k].tolist() == expected.tolist()


@pytest.mark.parametrize("scale", [1, 1e-17])
def test_where_bounds_drop_too_little_float32_finds_the_neighbours(always_pruning, scale):
    sides = 1000 * (-1) ** np.arange(4100, dtype="f")[:, None] if scale == 1 else 0
    rows = ((clustered(4100, 1) - 3) * 100 + 10 * sides) * np.float32(scale / 100)
    assert pruning.shortlist(rows, rows.mean(axis=0), rows[:20], 3, 3) is None
    assert nearest(rows, rows[:20], 3).positions[:, :3].tolist() == cdist(rows[:20], rows).argsort()[:, :3].tolist()


def test_the_bound_holds_where_every_rounding_error_points_one_way():
    rows = np.full((128, 64), 40.49, np.float32)
    rows[:, 0] = 63
    queries = np.full((2, 64), 126.49, np.float32)
    queries[:, 0] = 127
    coder = products.Coder(np.ones((2, 64), np.float32), np.zeros(64, np.float32))
    coded = (coder.queries(queries), coder.rows(rows))
    error = np.abs(products.closeness(*coded) - (queries @ rows.T - (rows**2).sum(axis=1) / 2)).max(axis=1)
    bound = products.error_bound(*coded)
    assert (0.9 * bound < error).all() and (error <= bound).all()


def test_the_shipped_graph_is_its_text():
    import onnx.parser

    text = products.GRAPH.with_suffix(".onnxtxt").read_text()
    assert onnx.load(products.GRAPH) == onnx.parser.parse_model(text)


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(index_cache, "LEAST_ROWS", 3000)
    monkeypatch.setattr(building, "MEASURED_QUERIES", 300)
    yield
    index_cache._holder.cache_clear()


def import_vectors(store, vectors, folder):
    np.save(folder / "vectors.npy", vectors)
    store.import_vectors(FEATURE, folder / "vectors.npy", table_order=True)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A store, its vectors in table order, and the table's rows."""
    folder = tmp_path_factory.mktemp("indexed")
    vectors = clustered(ROWS, 1)
    rows = [
        {
            "id": f"r{number}",
            "split": ["val", "test", *["train"] * 8][number % 10],
            "label": "high" if vectors[number, 1] > 3 else "low",
            "claim": f"claim {number}",
            "side": "rare" if number % 1000 == 7 else "far" if vectors[number, 0] > 4.5 else "near",
        }
        for number in range(ROWS)
    ]
    with (folder / "rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    store = featurestore.open(folder / "store")
    store.add_dataset("made", folder / "rows.csv", text=["claim"])
    import_vectors(store, vectors, folder)
    return store, vectors, rows


@pytest.fixture
def copied(stored, tmp_path):
    return featurestore.open(shutil.copytree(stored[0].location, tmp_path / "copy"))


def positions(hits_by_query):
    return np.array([[int(hit.id[1:]) for hit in hits] for hits in hits_by_query])


@pytest.mark.parametrize(("metric", "side"), [("cosine", None), *(("euclidean", side) for side in (None, "far"))])
def test_a_large_feature_is_searched_at_the_recall_that_it_states(stored, metric, side):
    store, vectors, rows = stored
    ids = [f"r{number}" for number in range(200)]
    found = featurestore.search(store, FEATURE, id=ids, metric=metric, where=[f"side={side}"] if side else ())
    far = cdist(vectors[:200], vectors, metric)
    np.fill_diagonal(far, np.inf)
    far[:, [side not in (None, row["side"]) for row in rows]] = np.inf
    assert found[0][0].approximate and 0.99 <= found[0][0].recall <= 1
    assert recall(positions(found), far) >= 0.99
    given = [[hit.distance for hit in hits] for hits in found]
    np.testing.assert_allclose(given, np.take_along_axis(far, positions(found), 1), atol=1e-5)
    assert all(hit.cells["claim"] == f"claim {hit.id[1:]}" for hits in found for hit in hits)


def test_queries_unlike_the_rows_keep_the_recall(stored):
    rows = Matrix(stored[1][:3200])
    queries = 3 + 2 * np.random.default_rng(5).standard_normal((100, 22), np.float32)
    found = index_of(rows, "euclidean").search(rows, queries, 10)
    assert recall(found.positions, cdist(queries, rows.vectors)) >= 0.99


def test_a_user_is_told_of_an_approximate_search_and_can_have_an_exact_one(stored, cli):
    store, vectors, _ = stored
    words = ("search", FEATURE, "--id", "r0", "--store", store.location)
    assert "approximate, at a measured recall of" in cli(*words)
    assert cli(*words, "--json")[0]["approximate"]
    assert "approximate" not in cli(*words, "--exact")
    exact = cli(*words, "--exact", "--json")
    assert [(hit["id"], hit["approximate"], hit["recall"]) for hit in exact] == [
        (f"r{number}", False, None) for number in cdist(vectors[:1], vectors)[0].argsort()[1:11]
    ]
    assert not featurestore.nearest_rows(store, FEATURE, id="r0")[0].approximate
    rare = featurestore.search(store, FEATURE, id="r0", where="side=rare")
    assert {(hit.id, hit.approximate) for hit in rare} == {(f"r{n}", False) for n in (7, 1007, 2007, 3007)}


def test_an_index_is_built_once_and_again_when_damaged_or_outdated(copied, stored, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FSTORE_CACHE", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "featurestore")

    def searched():
        index_cache._holder.cache_clear()
        caplog.clear()
        return featurestore.search(copied, FEATURE, id="r0"), "Indexing" in caplog.text

    hits, _ = searched()
    assert searched() == (hits, False)
    [file] = (tmp_path / "cache/indexes").glob("*.index")
    data = file.read_bytes()
    for damaged in (data[: len(data) // 2], data[:5000] + bytes([data[5000] ^ 1]) + data[5001:]):
        file.write_bytes(damaged)
        assert searched() == (hits, True)
    monkeypatch.setattr(index_cache, "MOST_BYTES", len(data) * 3 // 2)
    newer = clustered(ROWS, 7)
    import_vectors(copied, newer, tmp_path)
    hits, built = searched()
    assert built and hits[0].id == f"r{cdist(newer[:1], newer)[0].argsort()[1]}"
    assert not file.exists()


def test_a_damaged_row_is_never_a_hit(copied, tmp_path, monkeypatch):
    monkeypatch.setattr("featurestore.store.features.selection.FEW_IN_A_CHUNK", ROWS)
    train = copied.resolve(FEATURE, "train")
    query = {"vector": train.take([0])[0], "exact": False}
    assert featurestore.nearest_rows(copied, FEATURE, **query)[0].id == train.ids[0]
    chunk = tmp_path / "copy" / train.version.path / train.version.arrays[train.view].chunk_file(0)
    chunk.write_bytes(b"1234" + chunk.read_bytes()[4:])
    with pytest.raises(DamagedError, match="fstore verify"):
        featurestore.nearest_rows(copied, FEATURE, **query)


def test_an_index_that_cannot_be_kept_still_answers(stored, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FSTORE_CACHE", str(tmp_path / "file"))
    with pytest.warns(FstoreWarning, match="FSTORE_CACHE"):
        assert featurestore.search(stored[0], FEATURE, id="r0")[0].approximate


def test_vectors_that_no_effort_serves_get_no_index():
    vectors = clustered(6000, 1) + 1e4 * (-1) ** np.arange(6000, dtype="f")[:, None]
    assert index_of(Matrix(vectors), "euclidean") is None


def test_knn_is_approximate_only_when_asked(stored):
    store = stored[0]
    train, test = (store.read(FEATURE, split) for split in ("train", "test"))
    expected = KNeighborsClassifier(7).fit(train.vectors, train.labels).predict(test.vectors)
    [exact] = featurestore.knn(store, FEATURE)
    with pytest.warns(FstoreWarning, match="approximate, at a measured recall"):
        [run] = featurestore.knn(store, FEATURE, approximate=True, reuse=True)
    assert (exact.predictions.predicted == expected).all() and "approximate" not in exact.settings
    assert (run.predictions.predicted == expected).mean() >= 0.99 and run.settings["approximate"]
    assert featurestore.predict(store, run).predicted.tolist() == run.predictions.predicted.tolist()


def test_the_server_says_whether_its_search_was_approximate(stored):
    from featurestore.serving.models.model import Placement
    from featurestore.serving.server.features import ServedStore
    from featurestore.serving.server.messages import SearchRequest

    served = ServedStore(stored[0], [], Placement())
    for exact in (False, True):
        request = SearchRequest(FEATURE, id="r0", where={"side": "far"}, exact=exact)
        query = served.query(request)
        reply = served.search(request, query, query.vector)
        assert (reply.approximate, reply.recall is None) == (not exact, exact)
        assert [stored[2][int(hit.id[1:])]["side"] for hit in reply.hits] == ["far"] * 10
