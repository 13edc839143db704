import faiss
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.neighbors import KNeighborsClassifier

import featurestore
from featurestore.errors import InputError
from featurestore.probes.classifier import LabelledVectors, Problem
from featurestore.probes.knn import Knn
from featurestore.probes.neighbours import nearest
from featurestore.retrieval.nearest import nearest_rows

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def draw(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def shares(rows, labels, queries, k, metric="euclidean", weights="uniform", device="cpu"):
    train = LabelledVectors(rows, labels)
    knn = Knn([k], metric, weights, device)
    return knn.refit(Problem(train, train, (rows.shape[1],), labels.max() + 1), {"k": k}).probabilities(queries)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("k", "copies"), [(4, 1), (7, 2), (7, 60)])
def test_votes_equal_scikit_learns_with_tied_votes_and_equal_rows(k, copies, metric, weights, device):
    rows, labels = np.tile(draw(360 // copies, 24), (copies, 1)), np.random.default_rng(1).integers(3, size=360)
    queries = draw(200, 24, seed=2)
    reference = KNeighborsClassifier(k, metric=metric, weights=weights).fit(rows.astype(float), labels)
    ours = shares(rows, labels, queries, k, metric, weights, device)
    np.testing.assert_allclose(ours, reference.predict_proba(queries.astype(float)), atol=1e-5)
    assert ours.argmax(axis=1).tolist() == reference.predict(queries.astype(float)).tolist()


def test_an_equal_row_takes_all_of_a_weighted_vote():
    rows, labels = draw(50, 20) + 1000, np.arange(50) % 3
    assert shares(rows, labels, rows, 7, weights="distance").tolist() == np.eye(3)[labels].tolist()


def test_a_zero_vector_is_not_near_everything_by_cosine():
    rows, labels, queries = (
        np.vstack([np.zeros((5, 99), np.float32), draw(50, 99)]),
        np.arange(55) < 5,
        draw(20, 99, seed=1),
    )
    assert not shares(rows, labels.astype(int), queries, 3, "cosine")[:, 1].any()


@pytest.mark.parametrize("device", DEVICES)
def test_a_large_offset_leaves_the_neighbours_of_float64(device):
    rows, queries = draw(500, 64) + 3000, draw(100, 64, seed=1) + 3000
    found = nearest(rows, queries, 7, 0 if device == "cuda" else None)
    assert found.positions[:, :7].tolist() == cdist(queries, rows).argsort(axis=1)[:, :7].tolist()


def test_far_apart_clusters_which_centring_cannot_help_vote_as_in_float64():
    rows, queries = (
        draw(count, 32, seed=count) + 2000 * (-1) ** np.arange(count, dtype="f")[:, None] for count in (400, 60)
    )
    labels = np.random.default_rng(0).integers(3, size=400)
    expected = np.eye(3)[labels[cdist(queries, rows).argsort(axis=1)[:, :5]]].mean(axis=1)
    np.testing.assert_allclose(shares(rows, labels, queries, 5), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("count", "k"), [(5, 7), (2100, 2100), (2100, 3000)])
def test_a_k_past_the_rows_or_the_gpus_limit_gives_each_row_one_vote(count, k, device):
    labels = np.arange(count) % 3
    ours = shares(draw(count, 16), labels, draw(3, 16, seed=1), k, device=device)
    np.testing.assert_allclose(ours, [np.bincount(labels) / count] * 3)


def test_k_is_chosen_on_val(lab):
    fits = {k: KNeighborsClassifier(k).fit(*lab.arrays("good:claim", "train")) for k in (1, 4, 15)}
    (run,) = featurestore.knn(lab.store, "good:claim", k=list(fits))
    assert run.val_macro_f1 == max(each["val_macro_f1"] for each in run.candidates)
    assert (run.predictions.predicted == fits[run.settings["k"]].predict(lab.arrays("good:claim", "test")[0])).all()


def test_an_absent_gpu_is_an_error(lab):
    with pytest.raises(InputError, match="no device"):
        featurestore.knn(lab.store, device=f"cuda:{faiss.get_num_gpus()}")


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_nearest_rows_to_a_vector_and_to_a_row(lab, metric):
    vectors = lab.vectors["good:claim"]
    far = cdist(vectors[[8]], vectors, metric)[0]
    by_vector = nearest_rows(lab.store, "good:claim", vector=vectors[8], k=6, metric=metric)
    expected = [lab.rows[n] for n in far.argsort()[:6]]
    assert [(n.id, n.split, n.label) for n in by_vector] == [(r["id"], r["split"], r["label"]) for r in expected]
    assert [each.distance for each in by_vector] == pytest.approx(np.sort(far)[:6], abs=1e-5)
    assert nearest_rows(lab.store, "good:claim", id="r8", k=5, metric=metric) == by_vector[1:]
    assert len(nearest_rows(lab.store, "good:claim", id="r8", k=999, split="test")) == 30
