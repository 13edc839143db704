import pytest

import featurestore
from tests.reports.programs import program
from tests.reports.stores import FORMULA, MARKUP, guess, make_store

OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="package")
def store(tmp_path_factory):
    store = make_store(tmp_path_factory.mktemp("reports"))
    featurestore.logistic(store, "good:claim", "good:claim+weak:claim", control=True)
    featurestore.knn(store, "weak:claim")
    featurestore.probe(store, "good:claim", lr=[0.01, 0.001], hidden=[8, 16], dropout=[0, 0.1], epochs=4, seeds=2)
    guess(store, FORMULA, rows=slice(None, 9, -1), settings={"prompt": MARKUP}, details={"reply": MARKUP})
    curves = {"train_loss": [2.0, float("nan"), 1.0], "val_loss": [float("inf")] * 3}
    guess(store, MARKUP, seed=1, silent=0, classifier="finetune", val_macro_f1=0.01, curves=curves)
    return store


@pytest.fixture(scope="package")
def runs(store):
    return featurestore.rank(featurestore.list_runs(store)).runs


@pytest.fixture(scope="package")
def browser():
    chromium = program("chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*OFFLINE, "--disable-gpu", "--no-first-run"])


@pytest.fixture
def visit(browser, tmp_path):
    """Write a report and open it. The test fails if the page logs an error or asks for anything."""
    page, faults, out = (
        browser.new_page(viewport={"width": 1280, "height": 800}, has_touch=True),
        [],
        tmp_path / "report.html",
    )
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(("data:", out.as_uri())) or faults.append(request.url))

    def open_report(store, *runs, **options):
        page.goto(featurestore.report(store, *runs, out=out, **options).as_uri())
        page.wait_for_selector("#mistakes-title:not(:empty)")
        return page

    yield open_report
    page.close()
    assert not faults
