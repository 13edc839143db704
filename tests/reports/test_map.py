"""The map by keyboard, finger and pointer, and the plots in forced colours."""

import io

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import pdist

import featurestore
from tests.reports.stores import make_rows, make_store, verdicts
from tests.reports.test_page import ids, marks

pytestmark = pytest.mark.slow


def test_the_map_answers_keys_near_taps_and_a_resting_pointer(visit, store, runs):
    page = visit(store, runs[1])
    found = marks(page)
    from_left = sorted(found, key=lambda row: found[row]["x"])
    page.focus("#run")
    page.keyboard.press("Tab")
    [start] = ids(page, "#pointed")
    page.keyboard.press("ArrowRight")
    assert ids(page, "#pointed") == [from_left[(from_left.index(start) + 1) % len(found)]]
    page.keyboard.press("m")
    assert not verdicts(runs[1])[ids(page, "#pointed")[0]]

    found = marks(page)
    first = found[from_left[0]]
    page.touchscreen.tap(first["x"] - 18, first["y"])
    assert ids(page, "#pointed") == from_left[:1]

    page.clock.install()
    page.clock.pause_at("2100-01-01")
    second = found[from_left[1]]
    page.mouse.move(second["x"], second["y"])
    page.clock.run_for(300)
    assert ids(page, "#pointed") == from_left[1:2]
    for row in from_left[10::20]:  # on its way to the row's card, it crosses other marks
        page.mouse.move(found[row]["x"], found[row]["y"])
        page.clock.run_for(30)
    page.mouse.move(1200, second["y"])
    page.clock.run_for(1000)
    assert ids(page, "#pointed") == from_left[1:2]


def test_equal_vectors_do_not_hide_each_other(visit, tmp_path):
    store = make_store(tmp_path)
    rows = [row["id"] for row in make_rows()]
    np.savez(tmp_path / "same.npz", ids=rows, vectors=np.eye(3, dtype=np.float32)[np.arange(150) // 50])
    store.import_vectors("same:claim", tmp_path / "same.npz")
    [run] = featurestore.knn(store, "same:claim")
    found = marks(visit(store, run))
    assert {row: not mark["hollow"] for row, mark in found.items()} == verdicts(run)
    assert pdist([(mark["x"], mark["y"]) for mark in found.values()]).min() > 4


def test_the_interval_plot_shows_in_forced_colours(visit, store, runs):
    page = visit(store, runs[0])
    for scheme in ("light", "dark"):
        page.emulate_media(forced_colors="active", color_scheme=scheme)
        span = page.locator(".ranked .span").bounding_box()
        clip = {"x": span["x"], "y": span["y"] - 8, "width": span["width"], "height": 18}
        pixels = np.asarray(Image.open(io.BytesIO(page.screenshot(clip=clip))).convert("L"), float)
        contrast = np.abs(pixels - np.median(pixels)) > 100
        assert contrast.mean(axis=1).max() > 0.9  # the interval is a line all the way across
        assert contrast[5].sum() > 5  # and the score is a dot that stands out of it
