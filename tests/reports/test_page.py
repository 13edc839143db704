"""The web page, in Chromium."""

import base64
import io
import itertools
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA
from sklearn.metrics import confusion_matrix, f1_score
from sklearn.preprocessing import minmax_scale

import featurestore
from featurestore.probes.grid import combinations
from featurestore.reports.page import outcomes, thumbnails
from tests.expected import may_warn
from tests.reports.stores import LABELS, MARKUP, add_table, add_vectors, colour, guess, make_rows, make_store, verdicts

pytestmark = pytest.mark.slow

CURVES = ("val_loss", "train_loss", "val_macro_f1")


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def ids(page, part):
    return [text.removeprefix("id ") for text in texts(page, f"{part} .id")]


def marks(page):
    """The map's marks by their rows' ids: each one's place in the window, and whether it is hollow."""
    page.locator("#map").scroll_into_view_if_needed()
    return page.evaluate("""() => Object.fromEntries([...document.querySelectorAll('#map path')].map(mark => [
        data.ids[mark.dataset.row],
        {x: mark.getScreenCTM().e, y: mark.getScreenCTM().f, hollow: mark.getAttribute('fill') === '#fff'},
    ]))""")


def only_right(first, second):
    ours, theirs = verdicts(first), verdicts(second)
    return {row for row, right in ours.items() if right and theirs.get(row) is False}


def choose(page, **indexes):
    for name, index in indexes.items():
        page.locator(f"#{name}").select_option(index=index)


def test_the_table_and_its_plot(visit, store, runs):
    page = visit(store, published={runs[1].id: 0.9})
    for row, run in zip(page.locator(".ranked tbody tr:not(.baseline)").all(), runs, strict=True):
        assert f"{run.macro_f1:.3f}[{run.interval[0]:.3f}, {run.interval[1]:.3f}]" in row.text_content()
    assert f"{runs[-1].n_answered / 50:.1%} answered" in texts(page, ".ranked tbody tr")[5]
    assert "different rows" in page.inner_text(".warnings")

    def centres(selector):
        return [box["x"] + box["width"] / 2 for box in (each.bounding_box() for each in page.locator(selector).all())]

    ticks = [float(text) for text in texts(page, "th.plot span")]
    read_off = np.interp(centres(".plot .score") + centres(".plot .published"), centres("th.plot span"), ticks)
    assert read_off == pytest.approx([*(run.macro_f1 for run in runs), 0.9], abs=0.01)


def test_confusion_matrices_equal_scikit_learns(visit, store, runs):
    for table, run in zip(visit(store).locator(".confusion").all(), runs, strict=True):
        rows = run.predictions
        columns = sorted(LABELS) + [""] * ("" in rows.predicted)
        assert texts(table, "th[scope=col]") == [label or "no answer" for label in columns]
        expected = confusion_matrix(rows.labels, rows.predicted, labels=columns)[:3]
        assert list(map(int, texts(table, "td[title]"))) == expected.ravel().tolist()


def test_a_probes_grid_curves_and_versions(visit, store, runs):
    run = next(run for run in runs if run.classifier == "probe")
    page = visit(store, run.id)
    assert texts(page, ".grid td[style]") == [f"{each['val_macro_f1']:.3f}" for each in run.candidates]
    assert texts(page, ".grid .winner") == [f"{run.val_macro_f1:.3f}"]
    for line, values in zip(page.locator("polyline").all(), map(run.curves.get, CURVES), strict=True):
        heights = [-float(point.split(",")[1]) for point in line.get_attribute("points").split()][:-1]
        assert heights - np.min(heights) == pytest.approx(np.ptp(heights) * minmax_scale(values), abs=0.2)
    assert texts(page, "#curves .title") == ["epoch", "loss", "epoch", "val macro-F1"]
    assert "lowest val loss" in page.inner_text("#curves .caption")
    assert all(path in page.text_content("#versions") for path in run.versions)
    assert page.is_hidden("#compare")


def test_any_two_runs_compare_row_by_row(visit, store, runs):
    page = visit(store)
    for a, b in [(0, 1), (3, 2), (5, 0), (4, 5), (2, 2)]:
        choose(page, a=a, b=b)
        for side, expected in [("#only-a", only_right(runs[a], runs[b])), ("#only-b", only_right(runs[b], runs[a]))]:
            while page.is_visible(f"{side} button"):
                page.click(f"{side} button")
            assert sorted(ids(page, side)) == sorted(expected)
            assert page.text_content(f"{side} h3").endswith(f": {len(expected)}")


def test_the_most_confident_mistakes_have_their_own_text_and_picture(visit, store, runs):
    page = visit(store)
    choose(page, run=1)
    rows = runs[1].predictions
    doubt = np.where(rows.labels == rows.predicted, np.inf, -rows.probabilities.max(axis=1))
    expected = rows.ids[np.argsort(doubt)[: min(12, np.isfinite(doubt).sum())]].tolist()
    assert ids(page, "#mistakes") == expected
    assert texts(page, "#mistakes bdi") == [f"claim {row[1:]} {MARKUP}" for row in expected]
    for row, image in zip(expected, page.locator("#mistakes img").all(), strict=True):
        picture = Image.open(io.BytesIO(base64.b64decode(image.get_attribute("src").partition(",")[2])))
        assert picture.getpixel((5, 5)) == pytest.approx(colour(row), abs=5)
        assert image.evaluate("image => image.decode().then(() => image.naturalWidth)") == 40


def test_the_map_is_a_pca_in_which_each_feature_counts_alike(visit, store, runs):
    page = visit(store, next(run for run in runs if run.setup == "good:claim+weak:claim"))
    points = {row: (mark["x"], mark["y"]) for row, mark in marks(page).items()}
    parts = [store.read(name, "test", ids=list(points)).vectors.astype(float) for name in ("good:claim", "weak:claim")]
    expected = PCA(2).fit_transform(np.hstack([part / np.sqrt(part.var(axis=0).sum()) for part in parts]))
    assert len(points) == 60
    assert np.corrcoef(pdist(list(points.values())), pdist(expected))[0, 1] > 0.9999


def test_markup_stays_text(visit, store):
    page = visit(store, title=MARKUP, notes=[MARKUP])
    choose(page, run=4, a=4, b=5)
    assert page.title() == page.text_content("h1") == page.text_content(".notes li") == MARKUP
    assert MARKUP in texts(page, ".ranked td.words b")
    assert set(LABELS) == set(texts(page, "#legend span")) | set(texts(page, ".confusion th[scope=row]"))
    assert page.evaluate("[window.ran, document.scripts.length]") == [None, 2]


def test_it_fits_a_laptop_a_phone_and_paper(visit, store, runs):
    page = visit(store, *runs[:4], published={runs[0].id: 0.5})
    spills = "[document.documentElement, ...document.querySelectorAll(parts)].some(e => e.scrollWidth > e.clientWidth)"
    assert not page.evaluate(f"parts => {spills}", ".scroll")
    page.set_viewport_size({"width": 390, "height": 800})
    page.evaluate("new Promise(requestAnimationFrame)")
    assert not page.evaluate(f"parts => {spills}", "body, .scroll")
    for run, score in zip(runs[:4], page.locator(".ranked [data-name=macro-F1] b").all(), strict=False):
        box = score.bounding_box()
        assert score.inner_text() == f"{run.macro_f1:.3f}"
        assert box["x"] + box["width"] < 390 and box["height"] > 14
    page.set_viewport_size({"width": 688, "height": 1000})  # A4 within its margins
    page.emulate_media(media="print")
    assert not page.evaluate(f"parts => {spills}", ".scroll")


def test_a_store_without_its_images_says_so_once(visit, tmp_path, recwarn):
    store = make_store(tmp_path)
    featurestore.knn(store)
    for image in tmp_path.glob("*.png"):
        image.unlink()
    page = visit(store)
    assert page.locator("img").count() == 0 < len(texts(page, "#mistakes bdi"))
    warned = " ".join(str(each.message) for each in recwarn)
    assert page.inner_text("body").count("no thumbnails") == warned.count("no thumbnails") == 1


def test_after_gc_freed_a_runs_vectors(visit, tmp_path):
    store = make_store(tmp_path)
    run = featurestore.knn(store, "weak:claim")[0]
    add_vectors(store, tmp_path, "weak:claim", make_rows(), seed=5)
    store.gc(keep_last=1)
    page = visit(store, run.id)
    assert "no longer in the store" in page.inner_text("#map-caption")
    assert len(texts(page, "#mistakes bdi")) == 12


def test_each_run_shows_the_table_that_it_read(visit, tmp_path):
    store = make_store(tmp_path)
    old = guess(store, "old")
    add_table(store, tmp_path, [row | {"claim": f"edited {row['id']}"} for row in make_rows()])
    page = visit(store, old, guess(store, "new"))
    assert {text.split()[0] for text in texts(page, "#mistakes bdi")} == {"claim"}
    choose(page, run=1)
    assert {text.split()[0] for text in texts(page, "#mistakes bdi")} == {"edited"}


@may_warn("it holds thumbnails for")
def test_past_its_limits_the_page_holds_a_sample_and_exact_counts(visit, store, runs, monkeypatch):
    for name in ("MAX_ROWS", "MAP_ROWS", "MISTAKES", "PER_PAIR"):
        monkeypatch.setattr(outcomes, name, 1)
    monkeypatch.setattr("featurestore.reports.page.examples.MAP_ROWS", 1)
    monkeypatch.setattr(thumbnails, "MAX_THUMBNAILS", 2)
    page = visit(store)
    assert page.evaluate("data.ids.length") < 30
    assert "thumbnails for 2 of" in page.inner_text("#inside")
    for a, b in itertools.permutations([0, 3, 5], 2):
        choose(page, a=a, b=b)
        expected = only_right(runs[a], runs[b])
        assert page.text_content("#only-a h3").endswith(f": {len(expected)}")
        assert set() < set(ids(page, "#only-a")) <= expected


@may_warn("news has no train split")
def test_many_classes_show_their_weakest_and_a_huge_grid_is_folded(visit, tmp_path):
    rows = [dict(id=f"r{n}", split="test", label=f"c{n % 40}", claim=f"claim {n}") for n in range(400)]
    store, points = make_store(tmp_path, rows), combinations({"a": list(range(30)), "b": [1, 2], "c": list(range(15))})
    candidates = [{"settings": point, "val_macro_f1": place / 1000} for place, point in enumerate(points)]
    run = guess(store, "a", silent=0, candidates=candidates, settings=points[-1])
    page = visit(store, run)
    truth, predicted = run.predictions.labels, run.predictions.predicted
    f1 = np.sort(f1_score(truth, predicted, average=None))
    assert texts(page, ".weakest td:nth-child(5)") == [f"{value:.3f}" for value in f1[:10]]
    assert len(texts(page, ".all tbody tr")) == 40
    pairs = Counter(zip(truth[truth != predicted], predicted[truth != predicted], strict=True))
    shown = [texts(row, "td")[:3] for row in page.locator(".confused tbody tr").all()]
    assert [pairs[label, given] for label, given, _ in shown] == [int(row[2]) for row in shown]
    assert [int(row[2]) for row in shown] == [count for _, count in pairs.most_common(10)]
    assert "others" not in page.inner_text("body")
    assert texts(page, ".grid td[style]") == [f"{place / 1000:.3f}" for place in range(314, 900, 15)]
    assert "best over c" in page.inner_text("#grids")


@pytest.mark.parametrize("silent", [0, 1])
def test_a_single_row_answered_or_not(visit, tmp_path, silent):
    store = make_store(tmp_path)
    page = visit(store, guess(store, "a", silent=silent, rows=slice(1)), guess(store, "b", rows=slice(1, 2)))
    assert page.inner_text("#agreement") == "These runs share no test rows."
