"""Reports on numbers and sets of labels, and on few shots, slices, layers and label mistakes."""

import re
from dataclasses import replace

import numpy as np
import pytest
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

import featurestore
from featurestore.datasets.tasks import as_numbers, as_sets
from featurestore.errors import FstoreWarning, InputError
from tests.reports.test_page import ids, texts
from tests.reports.test_tables import read_csv, shown_texts

ROWS = 240
MISLABELLED = "r0"
VIEWS = {"mean-l0": 3.0, "mean-l2": 0.2, "mean": 0.7, "cls-l2": 1.0, "cls": 2.0}  # the noise of each


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A class, a number and a set of labels for each row, all of which its vectors show."""
    folder = tmp_path_factory.mktemp("shop")
    random = np.random.default_rng(0)
    hidden = random.normal(size=(ROWS, 6))
    hidden[0, 0] = -4
    rows = [
        {
            "id": f"r{n}",
            "split": ("train", "train", "val", "test")[n % 4],
            "text": f"row {n}",
            "label": "high" if each[0] > 0 or n == 0 else "low",
            "price": f"{100 + 20 * each[1]:.2f}",
            "tags": "|".join(tag for tag, value in zip("abcd", each[2:], strict=True) if value > 0.3) or "e",
            "shelf": ("<top>", "bottom", "")[n % 3],
        }
        for n, each in enumerate(hidden)
    ]
    store = featurestore.open(folder / "store")
    store.add_dataset("shop", rows, text=["text"], label="label")
    for view, noise in VIEWS.items():
        vectors = (hidden + noise * random.normal(size=hidden.shape)).astype(np.float32)
        np.savez(folder / "vectors.npz", ids=[row["id"] for row in rows], vectors=vectors)
        store.import_vectors(f"{view}:text", folder / "vectors.npz")
    return store


@pytest.fixture(scope="module")
def prices(shop):
    return featurestore.ridge(shop, "mean-l2:text", "mean:text", target="price", score="rmse", by="shelf")


@pytest.fixture(scope="module")
def tags(shop):
    return featurestore.ridge(shop, "mean-l2:text", "mean:text", target="tags", task="multilabel")


def as_view(run):
    """The run as if its vectors were a view of one model. Imported vectors can't be."""
    [feature] = run.features
    view = feature["model"]
    return replace(run, setup=f"m:text:{view}", features=[feature | {"model": "m", "view": view}])


def read_off(chart, selector):
    """The y values of some marks, as a reader takes them from the axis."""
    ticks = chart.locator("text.y").evaluate_all("all => all.map(e => [+e.getAttribute('y'), +e.textContent])")
    places = chart.locator(selector).evaluate_all("all => all.map(e => e.transform.baseVal[0].matrix.f)")
    return np.interp(places, *np.transpose(sorted(ticks)))


@pytest.mark.slow
def test_a_regressions_page(visit, shop, prices):
    page = visit(shop, prices)
    rows = prices[0].predictions
    truth, predicted = as_numbers(rows.labels), as_numbers(rows.predicted)
    errors = np.abs(predicted - truth)
    assert "it beats run 2" in page.inner_text(".lead")
    scatter = page.locator("#errors .chart").first
    assert texts(scatter, ".title") == ["true value", "predicted value"]
    assert np.sort(read_off(scatter, ".cloud .dot")) == pytest.approx(np.sort(predicted), abs=0.1)
    assert ids(page, "#mistakes") == rows.ids[np.argsort(-errors)[:12]].tolist()
    closer = errors < np.abs(as_numbers(prices[1].predictions.predicted) - truth)
    assert page.text_content("#only-a h3") == f"A is closer than B: {closer.sum()}"
    top = np.array([int(row[1:]) % 3 == 0 for row in rows.ids])
    line = page.locator(".slices").first.locator("tr", has_text="<top>")
    assert texts(line, "td")[1:3] == ["20", f"{metrics.root_mean_squared_error(truth[top], predicted[top]):.3f}"]


@pytest.mark.slow
def test_a_multi_label_page(visit, shop, tags):
    run = tags[1]
    page = visit(shop, run)
    binarizer = MultiLabelBinarizer(classes=list("abcde"))
    truth, predicted = (
        binarizer.fit_transform(as_sets(each)) for each in (run.predictions.labels, run.predictions.predicted)
    )
    precision, _, f1, _ = metrics.precision_recall_fscore_support(truth, predicted, zero_division=0)
    assert texts(page, ".weakest td:nth-child(5)") == [f"{value:.3f}" for value in np.sort(f1)]
    assert np.sort(read_off(page.locator("#failures .chart"), ".dot")) == pytest.approx(np.sort(precision), abs=0.01)
    for card in page.locator("#mistakes article").all()[:3]:
        row = run.predictions.ids.tolist().index(card.locator(".id").text_content()[3:])
        wrong = {re.sub(r"✗ (missed )?| \d+%", "", text) for text in texts(card, ".wrong")}
        assert wrong == set(binarizer.classes_[truth[row] != predicted[row]])
    page.select_option("#label", "b")
    assert page.locator("#map path[stroke='#d55e00']").count() == truth[:, 1].sum()


@pytest.mark.slow
def test_curves_over_shots_and_layers_and_suspected_labels(visit, shop):
    layers = [as_view(run) for run in featurestore.ridge(shop)]
    few = featurestore.ridge(shop, "mean-l2:text", shots=[2, 4, 16], draws=2)
    page = visit(shop, layers, few, labels=True)
    chart = page.locator("#shots .chart")
    assert sorted(map(int, texts(chart, "text.x"))) == [2, 4, 16]
    expected = [run.test_score for run in sorted(few, key=lambda run: run.shots)]
    assert read_off(chart, "g .dot") == pytest.approx(expected, abs=0.002)
    chart = page.locator("#layers .chart")
    assert sorted(texts(chart, "text.x")) == ["0", "2", "output"]
    scores = {run.features[0]["view"]: run.test_score for run in layers}
    assert read_off(chart, "g .dot") == pytest.approx([scores[view] for view in VIEWS], abs=0.002)
    assert chart.locator(".bar").count() == len(VIEWS)
    assert (ids(page, "#suspects")[0], texts(page, "#suspects bdi")[0]) == (MISLABELLED, "row 0")


@pytest.mark.slow
def test_a_page_without_rows_keeps_its_counts(visit, shop, tags):
    page = visit(shop, tags, rows=False)
    assert page.locator("#map path").count() == tags[0].n_test
    assert not texts(page, "bdi, .id")
    with pytest.raises(InputError, match="single rows"):
        visit(shop, tags, rows=False, labels=True)


def test_tables_hold_every_score_and_slice(shop, prices, tmp_path):
    run = prices[0]
    shown = shown_texts(featurestore.report(shop, prices, out=tmp_path / "r.md").read_text())
    assert {"R²", "By shelf", "<top>", "(blank)", *(f"{value:.3f}" for value in run.scores.values())} <= set(shown)
    assert r"R\textsuperscript{2}" in featurestore.report(shop, prices, out=tmp_path / "r.tex").read_text()
    row = read_csv(shop, tmp_path, prices)[0]
    for each in run.slices:
        assert float(row[f"rmse_high[shelf={each['value']}]"]) == each["interval"][1]


def test_the_newest_runs_are_of_one_target(shop, prices, tags, tmp_path):
    assert [row["run"] for row in read_csv(shop, tmp_path, target="Price")] == [run.id for run in prices]
    with pytest.warns(FstoreWarning, match="other targets"):
        assert len({(row["task"], row["target"]) for row in read_csv(shop, tmp_path)}) == 1
