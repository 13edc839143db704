"""Pairs and table columns in a setup, against scikit-learn on blocks that are made by hand."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler, normalize

import featurestore
from featurestore.errors import InputError, NotFoundError
from featurestore.probes.inputs.blocks import MOST_CATEGORIES, TableColumn, pair_blocks
from featurestore.probes.inputs.transform import Layout, Transform
from tests.expected import may_warn
from tests.probes.stores import Lab, make_rows

pytestmark = may_warn("alone all but gives the target away")

WIDTH = 60


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """A row is "yes" if its two vectors are alike. Neither says anything alone, and `party` gives the label away."""
    rows = make_rows(300)
    random = np.random.default_rng(0)
    alike = random.random(300) < 0.5
    for row, same in zip(rows, alike, strict=True):
        row.update(label="yes" if same else "no", party="" if same else random.choice(["red", "blue"]))
        row.update(age=int(random.integers(20, 80)), likeness=round(same + random.random() / 2, 3))
    lab = Lab(tmp_path_factory.mktemp("pairs"), rows)
    first = random.standard_normal((300, WIDTH)).astype(np.float32)
    lab.put("m:claim", first)
    lab.put("m:evidence", (0.6 * first * alike[:, None] + random.standard_normal((300, WIDTH))).astype(np.float32))
    return lab


def test_a_pair_equals_scikit_learn_on_its_three_blocks(pairs):
    [run] = featurestore.logistic(pairs.store, "m:claim ~ m:evidence+m:claim", c=0.01)
    train = np.array([row["split"] == "train" for row in pairs.rows])
    u = pairs.vectors["m:claim"]
    v = pairs.vectors["m:evidence"]
    cosine = (normalize(u) * normalize(v)).sum(axis=1, keepdims=True)
    centred_u = normalize(u - u[train].mean(axis=0))
    centred_v = normalize(v - v[train].mean(axis=0))
    blocks = [(cosine, WIDTH / 3), (abs(centred_u - centred_v), 1 / 3), (centred_u * centred_v, 1 / 3), (u, 1)]
    matrix = np.hstack([StandardScaler().fit(each[train]).transform(each) * np.sqrt(size) for each, size in blocks])
    labels = np.array([row["label"] for row in pairs.rows])
    reference = LogisticRegression(C=0.01).fit(matrix[train], labels[train])
    assert_allclose(run.predictions.probabilities, reference.predict_proba(matrix[4::5]), atol=2e-3)
    assert run.accuracy > 0.9 > 0.7 > featurestore.logistic(pairs.store, "m:claim+m:evidence", c=0.01)[0].accuracy
    assert [feature["input"] for feature in run.features] == ["claim", "evidence"]


@pytest.mark.parametrize("evaluator", ["knn", "svm", "ridge"])
@pytest.mark.parametrize("setup", ["m:claim+table:Party+table:age", "table:party", "m:claim~m:evidence"])
def test_a_narrow_block_is_not_drowned_and_the_saved_run_agrees(pairs, evaluator, setup):
    [run] = getattr(featurestore, evaluator)(pairs.store, setup)
    assert run.accuracy > 0.85
    vectors = [pairs.vectors[f"m:{feature['input']}"][4::5] for feature in run.features]
    cells = {column: [row[column] for row in pairs.rows[4::5]] for column in ("party", "age")}
    saved = featurestore.SavedClassifier(pairs.store, run.id)
    assert_array_equal(saved.predict(*vectors, cells=cells), run.predictions.predicted)


@may_warn("Test is left untouched")
def test_columns_alone_are_cross_validated_and_drawn(pairs):
    assert featurestore.ridge(pairs.store, "table:party", cv=2, shots=20, draws=2)[0].accuracy == 1


def test_pair_regression_has_the_untrained_cosine_as_a_baseline(pairs):
    from scipy.stats import spearmanr

    [run] = featurestore.ridge(pairs.store, "m:claim~m:evidence", target="likeness")
    cosines = (normalize(pairs.vectors["m:claim"]) * normalize(pairs.vectors["m:evidence"])).sum(axis=1)
    expected = spearmanr(cosines[4::5], [row["likeness"] for row in pairs.rows[4::5]]).statistic
    assert run.baseline["cosine"]["spearman"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("setup", "options", "said"),
    [
        ("m:claim~good:claim", {}, "60 numbers and the other 20"),
        ("m:claim~m:claim", {}, "with itself"),
        ("m:claim~m:evidence~m:claim", {}, "compares two"),
        ("m:claim~table:age", {}, "names a column"),
        ("m:claim+table:label", {}, "target itself"),
        ("m:claim+table:party", {"target": "party"}, "target itself"),
        ("table:prty", {}, "Did you mean 'party'"),
    ],
)
def test_a_setup_that_means_nothing_is_refused(pairs, setup, options, said):
    with pytest.raises((InputError, NotFoundError), match=said):
        featurestore.knn(pairs.store, setup, **options)


def test_an_edited_column_is_not_reused_and_a_model_may_be_called_table(tmp_path):
    lab = Lab(tmp_path, [row | {"party": row["label"]} for row in make_rows()])
    [before] = featurestore.ridge(lab.store, "table:party")
    lab.add([row | {"party": "same"} for row in lab.rows])
    assert featurestore.ridge(lab.store, "table:party", reuse=True)[0].accuracy < before.accuracy == 1
    lab.put("table:claim", lab.vectors["good:claim"])
    assert featurestore.ridge(lab.store, "table:claim")[0].features[0]["width"] == 20


def column(train, new):
    cells = {"c": np.array(train, object)}
    return TableColumn("c", "c").fit([], cells)([], {"c": np.array(new, object)})


def test_a_blank_is_a_category_and_rare_and_unseen_ones_share_a_column():
    assert_array_equal(column(["a", "a ", "a", "", "", "b"], ["a", "", "b", "new"]), np.eye(3)[[0, 1, 2, 2]])
    assert column(2 * [f"user {n}" for n in range(3000)], ["user 1"]).shape == (1, MOST_CATEGORIES + 1)
    assert column(["007", "007", "012", "012"], ["007"]).tolist() == [[1, 0, 0]]


@pytest.mark.parametrize(
    "numbers", [["500", "1500.5"], ["500", "1,500.5"], ["500", "1500,5"], ["5e2", "1.500,5"], ["$5", "$15"]]
)
def test_numbers_are_scaled_by_train_however_they_are_spelt(numbers):
    assert_allclose(column([*numbers, "", ""], [*numbers, "", "n/a"]), [[-1, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]])


def test_a_block_that_varies_by_rounding_alone_is_not_blown_up():
    """Two rows lie on opposite sides of their mean, so their differences and products are equal."""
    vectors = np.random.default_rng(0).standard_normal((50, 128), np.float32)
    transform = Layout((64, 64), tuple(pair_blocks("pair", 0, 1)[1:])).fit(vectors[:2], {}, standardize=True)
    assert np.abs(transform(vectors)).max() < 1


def test_a_transform_is_restored_from_plain_arrays_with_numpy_alone():
    cells = {"c": np.array(["a", "b", "a", "b", "3"], object)}
    transform = Layout((), (TableColumn("c", "c"),)).fit(np.empty((5, 0)), cells)
    arrays = transform.to_arrays()
    assert all(array.dtype.kind in "fu" for array in arrays.values())
    assert_array_equal(Transform.from_arrays(arrays, ())(np.empty((5, 0)), cells), transform(np.empty((5, 0)), cells))
    code = "import sys, featurestore.probes.saved; sys.exit(bool({'pyarrow', 'featurestore.store'} & {*sys.modules}))"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_torch_dataset_learns_its_blocks_on_train(pairs):
    train, test = (featurestore.torch_dataset(pairs.store, "m:claim+table:age", split) for split in ("train", "test"))
    ages = np.array([[row["age"]] for row in pairs.rows])
    scaler = StandardScaler().fit(ages[[row["split"] == "train" for row in pairs.rows]])
    assert train.widths == test.widths == (WIDTH, 2)
    assert_array_equal(test.vectors[:, :WIDTH], pairs.vectors["m:claim"][4::5])
    assert_allclose(test.vectors[:, WIDTH], np.sqrt(2) * scaler.transform(ages[4::5])[:, 0], atol=1e-5)
