"""Encoders, the scikit-learn transformer and runs that stay loaded."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import featurestore
from featurestore import FstoreWarning, InputError
from featurestore.engine.encoder import Encoder as Engine
from tests.engine import reference
from tests.engine.tiny import checkpoint
from tests.expected import may_warn
from tests.serving import shop

pytestmark = [pytest.mark.slow, may_warn("Text was truncated")]


@pytest.fixture
def embedded(monkeypatch):
    """Every content that reaches a model."""
    seen = []
    embed = Engine.embed

    def noting(self, windows, views, rows):
        windows = list(windows)
        seen.extend(row for window in windows for row in window.rows)
        return embed(self, windows, views, rows)

    monkeypatch.setattr(Engine, "embed", noting)
    return seen


def test_an_encoder_equals_transformers_on_texts_and_images_from_many_threads(rows):
    encoder = featurestore.Encoder(checkpoint("clip"), view="projected", precision="fp32")
    plain = reference.Dual(checkpoint("clip"))
    texts = [row["claim"] for row in rows[:8]]
    with ThreadPoolExecutor(4) as threads:
        vectors = list(threads.map(encoder.encode, texts))
    np.testing.assert_allclose(vectors, [plain([], text)["projected"] for text in texts], atol=1e-4)
    np.testing.assert_allclose(encoder.encode(pd.Series(texts)), vectors, atol=1e-4)
    assert encoder.encode([]).shape == (0, 32)

    path = Path(rows[0]["photo"])
    with Image.open(path) as image:
        forms = encoder.encode([path, path.read_bytes(), image])
        np.testing.assert_allclose(forms, [plain([image], "")["projected"]] * 3, atol=1e-4)
    for bad, message in [
        (["fine", " "], "Row 1 .* is empty"),
        ([path, b"no image"], "Row 1 .* not an image"),
        (["a text", path], "one kind at a time"),
        ([str(path)], "pathlib.Path"),
    ]:
        with pytest.raises(InputError, match=message):
            encoder.encode(bad)


def test_a_features_encoder_gives_its_stored_vectors(store, rows):
    frame = pd.DataFrame(rows).rename(columns={"evidence": "Evidence "})
    for feature in ("words:evidence", "eyes:photo"):
        vectors = featurestore.Encoder.from_feature(store, feature).encode(frame)
        np.testing.assert_allclose(vectors, store.read(feature).vectors, atol=1e-4)
    with pytest.raises(InputError, match="imported"):
        featurestore.Encoder.from_feature(store, "mine:claim")


def test_a_search_over_a_pipeline_embeds_each_content_once(rows, tmp_path, embedded):
    texts = [row["claim"] for row in rows[:30]] * 2
    labels = [row["label"] for row in rows[:30]] * 2
    step = featurestore.EmbeddingTransformer(checkpoint("bert"), store=tmp_path / "new", precision="fp32")
    assert clone(step).get_params() == step.get_params()
    search = GridSearchCV(make_pipeline(step, LogisticRegression()), {"logisticregression__C": [0.1, 1]}, cv=3)
    search.fit(texts, labels)
    assert sorted(embedded) == sorted({(text,) for text in texts})

    fitted = pickle.loads(pickle.dumps(search.best_estimator_))[0]
    plain = reference.Text(checkpoint("bert"), 64)
    wanted = [plain([], text)["mean"] for text in texts[:6]]
    np.testing.assert_allclose(fitted.transform(texts[:6]), wanted, atol=1e-4)
    frame = fitted.set_params(store=None).set_output(transform="pandas").transform(pd.DataFrame({"text": texts[:6]}))
    np.testing.assert_allclose(frame.to_numpy(), wanted, atol=1e-4)
    assert frame.columns[-1] == "bert_63"


def test_a_transformer_embeds_the_columns_that_it_was_fitted_on(rows):
    frame = pd.DataFrame(rows[:3])
    step = featurestore.EmbeddingTransformer(checkpoint("bert"), precision="fp32")
    for columns in (["claim", "evidence"], ["claim"]):
        wanted = step.fit_transform(frame[columns])
        np.testing.assert_allclose(step.transform(frame[["label", "evidence", "claim"]]), wanted, atol=1e-5)
        with pytest.raises(InputError, match="no column 'claim'"):
            step.transform(frame[["evidence"]])
    with pytest.raises(InputError, match="more columns"):
        step.fit(frame["claim"]).transform(frame[["claim", "label"]])


def test_a_frames_rows_are_read_by_name_in_every_form(store, rows):
    [run] = featurestore.logistic(store, "words:claim+words:evidence")
    model = featurestore.load(run)
    frame = pd.DataFrame(shop.scored_rows(rows, run))[["evidence", "claim"]]
    for given in (frame.itertuples(index=False), [row for _, row in frame.iterrows()], dict(frame.items())):
        result = model.predict(given)
        shop.assert_same_answers(result.predicted, result.probabilities, run)
    for row in (frame.iloc[0], next(frame.itertuples())):
        np.testing.assert_allclose(model.predict(row).probabilities, run.predictions.probabilities[:1], atol=1e-3)
    with pytest.warns(FstoreWarning, match="No label for 2 of 2"):
        assert set(model.predict([["red", pd.NA], ["red", pd.NaT]]).skipped.values()) == {"evidence is empty"}
    with pytest.raises(InputError, match="no order"):
        model.predict({"red", "blue"})

    encoder = featurestore.Encoder.from_feature(store, "words:claim")
    np.testing.assert_allclose(encoder.encode(pd.Series(rows[0])), store.read("words:claim").vectors[0], atol=1e-4)
    assert len(encoder.encode(pd.Series(["red", "blue"], ["claim", "other"], name="claim"))) == 2


def test_a_transformer_of_a_stored_feature_embeds_nothing_that_the_store_has(store, rows, embedded):
    vectors = featurestore.EmbeddingTransformer("words:claim", store=store).fit_transform(pd.DataFrame(rows))
    np.testing.assert_array_equal(vectors, store.read("words:claim").vectors)
    assert embedded == []


@pytest.mark.parametrize(
    ("evaluator", "setup", "options"),
    [
        ("knn", "words:claim+eyes:photo", {}),
        ("ridge", "words:claim~words:evidence+table:shop", {"target": "price"}),
        ("logistic", "mine:claim+table:shop", {"target": "tags"}),
    ],
)
def test_a_loaded_run_gives_its_own_answers_and_writes_nothing(store, rows, home, evaluator, setup, options):
    [run] = getattr(featurestore, evaluator)(store, setup, **options)
    before = shop.files(home / "store")
    model = featurestore.load(run.id, store=store.location)
    with_vectors = [row | {"mine:claim": vector} for row, vector in zip(rows, shop.own_vectors(rows), strict=True)]
    result = model.predict(pd.DataFrame(shop.scored_rows(with_vectors, run)))
    shop.assert_same_answers(result.predicted, result.probabilities, run)
    assert shop.files(home / "store") == before


def test_a_loaded_run_warns_of_a_category_that_train_lacked(store, rows):
    [run] = featurestore.logistic(store, "words:claim+table:shop")
    with pytest.warns(FstoreWarning, match="train had 'North' once or never"):
        featurestore.load(run).predict([rows[0], ["red", "North"]])
    with pytest.warns(FstoreWarning, match="train had 'North' once or never"):
        featurestore.predict(store, run, text=["claim=red", "shop=North"])


def test_a_bad_row_keeps_its_line(store, rows, home):
    [run] = featurestore.logistic(store, "words:claim+eyes:photo")
    model = featurestore.load(run)
    good = rows[0]
    given = [
        good | {"claim": float("nan")},
        good,
        good | {"photo": b"no image"},
        good | {"photo": str(home / "absent.png")},
        good | {"claim": "half \ud83d"},
        {"claim": "no photo"},
        [good["claim"], Path(good["photo"])],
    ]
    with pytest.warns(FstoreWarning, match="No label for 5 of 7"):
        result = model.predict(given)
    assert result.predicted.tolist() == ["", "red", "", "", "", "", "red"]
    for place, words in {0: "empty", 2: "not an image", 3: "no readable file", 4: "Unicode", 5: "no column"}.items():
        assert words in result.skipped[str(place)]
    assert len(model.predict([])) == 0
    with pytest.raises(InputError, match="Give dicts with claim, photo"):
        model.predict(["only a text"])
    with pytest.raises(InputError, match="name its store"):
        featurestore.load(run.id)


@pytest.mark.filterwarnings("ignore::featurestore.FstoreWarning")
def test_a_zero_shot_run_stays_loaded_and_is_packaged(store, rows, home, tmp_path):
    (tmp_path / "prompt.txt").write_text("{claim} is\n")
    [run] = featurestore.zero_shot(store, checkpoint("llama"), prompt=tmp_path / "prompt.txt", precision="fp32")
    for source in (run, featurestore.package(store, run, tmp_path / "asking").folder):
        result = featurestore.load(source).predict(["", *(row["claim"] for row in shop.scored_rows(rows, run))])
        shop.assert_same_answers(result.predicted[1:], result.probabilities[1:], run)
        assert list(result.skipped) == ["0"]
