"""`auto` on imported vectors and tiny models."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import f1_score

import featurestore
from featurestore.cli import main
from featurestore.errors import InputError, NotFoundError
from featurestore.evaluation.runs.arrays import WEIGHTS
from featurestore.probes.inputs.texts import Words
from featurestore.probes.stacking.problem import Candidate
from featurestore.scores.catalog import MACRO_F1
from featurestore.workflows.auto import search
from featurestore.workflows.auto.budget import Budget
from featurestore.workflows.auto.fitting import Fitter
from featurestore.workflows.auto.offers import Offer
from featurestore.workflows.auto.pool import Pool
from tests.engine import tables
from tests.engine.tiny import checkpoint
from tests.expected import may_warn
from tests.probes.stores import Lab, TaskLab, make_rows, make_vectors

pytestmark = may_warn(
    "is held out",
    "cross-validated",
    "different",
    "Rows skipped",
    "labelled",
    "time ran out",
    "truncated",
    "stands in train",
    "too few",
    "share a",
    "has no vector for",
    "lack some",
)


def kept(run):
    return [block["name"] for block in run.details["blocks"]]


def blank_texts(rows):
    """Rows whose texts tell nothing."""
    return [row | {"claim": f"c{row['id']}"[::-1].ljust(6, "x"), "evidence": f"{row['id']:x<6}"} for row in rows]


def test_words_equal_scikit_learns_tf_idf():
    random = np.random.default_rng(0)
    texts = np.array(list({tables.sentence(random, 12) for _ in range(40)}), object)
    found = Words("words", "text").fit([], {"text": texts})([], {"text": texts})
    vectorizer = TfidfVectorizer(token_pattern=r"\w+", ngram_range=(1, 2), min_df=2, sublinear_tf=True)
    expected = vectorizer.fit_transform(texts).toarray()
    np.testing.assert_allclose(found @ found.T, expected @ expected.T, atol=1e-5)


def test_it_finds_the_cosine_of_a_pair_and_says_so(tmp_path):
    lab = Lab(tmp_path, blank_texts(make_rows(300)))
    random = np.random.default_rng(0)
    first, noise = random.standard_normal((2, 300, 32)).astype(np.float32)
    likeness = np.array([{"yes": 2, "maybe": 0.6, "no": 0}[row["label"]] for row in lab.rows], np.float32)
    lab.put("dual:claim", first)
    lab.put("dual:evidence", noise + likeness[:, None] * first)
    found = featurestore.auto(lab.store, "dual")
    answer, plain = found
    assert (answer.kind, plain.kind, plain.setup) == ("auto", "logistic", "dual:claim+dual:evidence")
    assert kept(answer)[0].startswith("dual:claim~dual:evidence")
    assert answer.macro_f1 == pytest.approx(
        f1_score(answer.predictions.labels, answer.predictions.predicted, average="macro")
    )
    assert answer.macro_f1 > 0.85
    assert plain.difference.value == pytest.approx(plain.macro_f1 - answer.macro_f1)
    assert f"{answer.macro_f1 - plain.macro_f1:.3f} ahead of the plain logistic in macro-F1 (p < 0.001)" in str(found)
    assert answer.n_train == 240


def test_changed_test_labels_change_nothing_but_the_score(tmp_path):
    lab = Lab(tmp_path)
    before = featurestore.auto(lab.store)[0]
    lab.add([row | {"label": "other"} if row["split"] == "test" and row["label"] == "no" else row for row in lab.rows])
    after = featurestore.auto(lab.store)[0]
    assert after.macro_f1 < before.macro_f1
    assert (after.details, after.val_scores, after.thresholds) == (before.details, before.val_scores, before.thresholds)
    np.testing.assert_equal(after.arrays(WEIGHTS), before.arrays(WEIGHTS))
    np.testing.assert_equal(after.predictions.probabilities, before.predictions.probabilities)


def test_its_estimate_for_200_blocks_of_noise_is_chance(tmp_path):
    rows = [row | {"label": "ab"[n // 3 % 2]} for n, row in enumerate(make_rows(300, ("train", "val", "val")))]
    dataset = Lab(tmp_path, [*rows, {**rows[0], "id": "last", "split": "test"}]).store.dataset()
    pool = Pool(dataset, [], {split: np.ones(dataset.size(split), bool) for split in dataset.splits}, 0)
    estimates = []
    flattered = []
    for seed in range(3):
        noise = np.random.default_rng(seed).standard_normal((200, len(pool), 4)).astype(np.float32)
        candidates = [Candidate(f"noise {n}", 4, noise[n].__getitem__, np.ones(len(pool), bool)) for n in range(200)]
        fitter = Fitter(pool, [Offer(None, (), each) for each in candidates], MACRO_F1, Budget(None))
        model = fitter.model(pool.train)
        val = fitter.val_answers(model, pool.val)
        estimates.append(np.mean(val.predicted == val.labels))
        flattered.append(fitter.score_of(pool.train, model.choice.held_out()))
    assert np.mean(estimates) == pytest.approx(0.5, abs=0.05)
    assert np.mean(flattered) > 0.6  # so an estimate from the rows that chose would fail here


def test_the_estimate_never_sees_a_val_label(tmp_path):
    lab = Lab(tmp_path)
    before = featurestore.auto(lab.store)[0].arrays("val.npz")
    lab.add([row | {"label": "yes"} if row["split"] == "val" else row for row in lab.rows])
    np.testing.assert_equal(featurestore.auto(lab.store)[0].arrays("val.npz")["probabilities"], before["probabilities"])


def test_rows_that_lack_a_feature_are_scored_predicted_and_reported(tmp_path):
    lab = Lab(tmp_path, blank_texts(make_rows(300)))
    lab.put("strong:evidence", make_vectors(lab.rows, 7, signal=8), keep=lambda row: int(row["id"][1:]) % 3)
    answer, plain = featurestore.auto(lab.store)
    assert {"strong", "good"} <= {feature["model"] for feature in answer.features}
    assert (answer.n_test, plain.n_test) == (60, 40)
    predicted = featurestore.predict(lab.store, answer.id)
    np.testing.assert_allclose(predicted.probabilities, answer.predictions.probabilities, atol=1e-5)
    assert predicted.partial.keys() == {name for name in predicted.ids if not int(name[1:]) % 3}
    featurestore.report(lab.store, answer, plain, out=tmp_path / "report.html")
    assert answer.setup in (tmp_path / "report.html").read_text()


def test_words_alone_need_no_model_and_the_run_holds_no_text(tmp_path):
    said = {"yes": "splendid", "no": "dreadful", "maybe": "passable"}
    lab = Lab(tmp_path, [row | {"claim": f"a {said[row['label']]} {row['id']}"} for row in make_rows()])
    found = featurestore.auto(lab.store)
    run = found[0]
    assert (kept(run), run.features, run.macro_f1) == (["words:claim"], [], 1)
    assert "No model is needed" in found.explanation
    assert b"splendid" not in run.file(WEIGHTS) + json.dumps(run.to_record()).encode()
    (tmp_path / "new.csv").write_text("claim\nso DREADFUL\nquite splendid\n")
    assert featurestore.predict(lab.store, run, tmp_path / "new.csv").predicted.tolist() == ["no", "yes"]
    featurestore.report(lab.store, run, out=tmp_path / "report.html")


def test_a_text_column_that_no_feature_shows_is_not_read(tmp_path):
    lab = Lab(tmp_path, [row | {"evidence": f"verdict {row['label']} {row['id']}"} for row in make_rows()])
    assert not [name for name in kept(featurestore.auto(lab.store, features="good:claim")[0]) if "evidence" in name]


@pytest.mark.parametrize(("target", "plain_kind"), [("amount", "ridge"), ("tags", "logistic"), ("side", "logistic")])
def test_every_task_matches_the_plain_setup_and_predicts_what_it_scored(tmp_path, target, plain_kind):
    lab = TaskLab(tmp_path, count=500)
    answer, plain = featurestore.auto(lab.store, target=target)
    assert (plain.kind, answer.target_column) == (plain_kind, target)
    steady = "spearman" if target == "amount" else "auroc"
    assert answer.scores[steady] > plain.scores[steady] - 0.01
    predicted = featurestore.predict(lab.store, answer.id).predicted
    expected = answer.target.values(answer.predictions.predicted)
    assert predicted.tolist() == (pytest.approx(expected.tolist()) if target == "amount" else expected.tolist())


def test_a_rare_class_is_answered_though_its_probability_stays_calibrated(tmp_path):
    random = np.random.default_rng(0)
    lab = Lab(tmp_path, [row | {"label": "rare" if random.random() < 0.08 else "usual"} for row in make_rows(1500)])
    lab.put("faint:claim", np.float32([[random.normal() + (row["label"] == "rare")] for row in lab.rows]))
    run = featurestore.auto(lab.store, "faint")[0]
    assert run.predictions.probabilities[:, 0].mean() == pytest.approx(0.08, abs=0.02)
    assert np.mean(run.predictions.predicted == "rare") > np.mean(run.predictions.probabilities[:, 0] > 0.5) + 0.02
    assert featurestore.predict(lab.store, run).predicted.tolist() == run.predictions.predicted.tolist()


def test_with_no_test_split_it_cross_validates(tmp_path):
    lab = Lab(tmp_path, make_rows(90, ("train",)))
    answer, plain = featurestore.auto(lab.store, features="good:claim")
    assert (answer.protocol, answer.n_test, plain.difference.n_paired) == ("cross-validation", 90, 90)
    assert answer.macro_f1 == pytest.approx(plain.macro_f1, abs=0.1)


def test_the_command_and_an_experiment_file(tmp_path):
    lab = Lab(tmp_path)
    result = CliRunner().invoke(main, ["auto", "--store", str(tmp_path / "store"), "--budget", "2m", "--json"])
    assert [run["kind"] for run in json.loads(result.stdout)] == ["auto", "logistic"]
    (tmp_path / "e.toml").write_text('setups = ["good:claim", "weak:evidence"]\nevaluate = [{ kind = "auto" }]')
    [first], [again] = (
        featurestore.run(lab.store, tmp_path / "e.toml", out=tmp_path / "e.md").evaluation for _ in "ab"
    )
    assert (first.setup, first.id) == ("auto(good, weak)", again.id)


def test_a_spent_budget_gives_an_answer_and_says_so(tmp_path):
    run = featurestore.auto(Lab(tmp_path).store, budget=0.001)[0]
    assert run.macro_f1 > 0.6
    assert any("time ran out" in note for note in run.notes)


def test_bad_requests_name_the_cause(store):
    with pytest.raises(NotFoundError, match="Name models to search"):
        featurestore.auto(store)
    with pytest.raises(InputError, match="time above 0"):
        featurestore.auto(store, budget="soon")
    with pytest.raises(InputError, match="either models"):
        featurestore.auto(store, "minilm", features="minilm:claim")
    with pytest.raises(InputError, match="no text or image column 'clam'"):
        featurestore.auto(store, "minilm", columns="clam")


@pytest.fixture
def colours(tmp_path):
    """Claims whose label is a colour that they name."""
    random = np.random.default_rng(0)
    rows = []
    for number in range(120):
        colour = ("red", "blue")[number % 2]
        claim = f"{colour} {colour} {tables.sentence(random, 3)} {number}"
        rows.append({"id": f"r{number}", "split": "train" if number < 90 else "test", "claim": claim, "label": colour})
    return rows


def test_a_search_embeds_a_sample_deeply_and_the_rest_only_as_deep_as_needed(tmp_path, colours, monkeypatch, computed):
    monkeypatch.setattr(search, "FIRST_ROWS", 30)
    monkeypatch.setattr(search, "MANY_ROWS", 10)
    embed_sample = search.embed_sample
    asked = []

    def watched(store, settings, dataset, positions, views, machine):
        asked.append((settings.recipe.template, list(positions), len(positions["train"]), views["claim"]))
        return embed_sample(store, settings, dataset, positions, views, machine)

    monkeypatch.setattr(search, "embed_sample", watched)
    store = tables.add(tmp_path, colours)
    run = featurestore.auto(store, checkpoint("llama"), precision="fp32")[0]
    plain, prompt, survivors = asked
    assert plain[1:3] == (["train"], 30)
    assert {"mean", "last", "mean-l1", "last-l1"} <= set(plain[3])
    assert "as blue or red" in prompt[0]
    assert survivors[2] == 72  # all but the fifth that gives the estimate
    [feature] = store.features()
    assert all(view.endswith("-l1") for view in feature.views)
    assert run.macro_f1 > 0.9
    computed.clear()
    assert featurestore.auto(store, checkpoint("llama"), reuse=True)[0].id == run.id
    assert not computed


def test_texts_images_and_long_rows_under_a_budget(tmp_path, rows, store, tiny_presets):
    found = featurestore.auto(store, "siglip-base", columns=["evidence", "claim_image"], budget="10m")
    assert "siglip-base:claim_image:projected" in found[1].setup
    assert "siglip-base:evidence:projected" in found[1].setup
    new = [{"evidence": "the river", "claim_image": "0.png"}, {"evidence": "the bridge", "claim_image": "1.png"}]
    (tmp_path / "new.json").write_text(json.dumps(new))
    assert set(featurestore.predict(store, found[0], tmp_path / "new.json").predicted) <= {"yes", "no"}


def test_windows_are_tried_where_texts_are_cut(tmp_path, colours):
    rows = [row | {"claim": f"{'the old city ' * 6}{(row['label'] + ' ') * 20}{row['id']}"} for row in colours]
    store = tables.add(tmp_path, rows)
    featurestore.materialize(store, checkpoint("bert"), name="short", max_tokens=16, precision="fp32")
    plain = featurestore.auto(store, "short")[1]
    assert "short-windows:claim" in plain.setup
    assert plain.macro_f1 > 0.8
