import csv
import json
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import featurestore
from featurestore.errors import FstoreWarning, InputError, StaleError, StorageError
from featurestore.evaluation.predicted import Predicted
from featurestore.evaluation.runs.saving import save_predictions
from tests.engine import reference, tables
from tests.engine.tiny import checkpoint
from tests.expected import may_warn

# The tiny table repeats its claims and pictures.
pytestmark = pytest.mark.filterwarnings(
    "ignore:Test content also stands in train", "ignore:.* val rows are copies of train rows"
)


@pytest.fixture
def run(store, tiny_presets):
    featurestore.materialize(store, "smollm2", inputs="claim")
    featurestore.materialize(store, "siglip-base", inputs="claim_image", pooling="projected")
    return featurestore.logistic(store, "smollm2:claim+siglip-base:claim_image:projected", c=0.1)[0]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_a_split_gets_the_runs_own_answers_with_no_model(store, run, computed):
    got = featurestore.predict(store, run.id)
    assert got.ids.tolist() == run.predictions.ids.tolist()
    np.testing.assert_allclose(got.probabilities, run.predictions.probabilities, atol=1e-6)
    assert len(featurestore.predict(store, run, split="dev")) == 6
    assert not computed


@may_warn("The recipe of")
def test_a_new_table_is_embedded_with_the_runs_recipe(tmp_path, store, rows, run, computed):
    featurestore.materialize(store, "smollm2", inputs="claim", prompt="old {text} city")  # the store moves on
    before = store.dataset().version, list(map(repr, store.log()))
    new = [dict(id="a", claim="a storm near the old bridge was false", claim_image="1.png"), rows[0]]
    computed.clear()
    got = featurestore.predict(store, run, write(tmp_path / "new.jsonl", new))

    text = reference.Text(checkpoint("llama"), 128)
    dual = reference.Dual(checkpoint("tiny-siglip"))

    def plain(row):
        return np.r_[
            text([], row["claim"])["mean"], dual(*reference.shown(tmp_path, row, ["claim_image"]))["projected"]
        ]

    train = [row for row in rows if row["split"] == "train"]
    model = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, tol=1e-8, max_iter=1000))
    model.fit([plain(row) for row in train], [row["label"] for row in train])
    np.testing.assert_allclose(got.probabilities, model.predict_proba([plain(row) for row in new]), atol=5e-3)
    featurestore.predict(store, run, tmp_path / "new.jsonl")
    assert computed == [1]
    assert (store.dataset().version, list(map(repr, store.log()))) == before


def test_rows_without_a_vector_keep_their_place_and_are_named(cli, tmp_path, run):
    (tmp_path / "bad.png").write_text("<html>")
    cells = [("=1+1", "the crowd", "0.png"), ("b", " ", "0.png"), ("c", "a city", "bad.png"), ("d", "red", "gone.png")]
    write(tmp_path / "new.jsonl", [dict(zip(("id", "claim", "claim_image"), row, strict=True)) for row in cells])
    said = cli("predict", run.id, "new.jsonl", "--out", "out.csv")
    assert all(part in said for part in ("'b': claim is empty", "'c': ", "'d': claim_image is missing"))
    with (tmp_path / "out.csv").open() as file:
        header, first, *others = csv.reader(file)
    assert header == ["id", "predicted", "p_no", "p_yes"]
    assert first[0] == "'=1+1"
    assert float(first[2]) + float(first[3]) == pytest.approx(1)
    assert others == [[name, "", "", ""] for name in "bcd"]
    assert cli("predict", run.id, "new.jsonl", "--json")["skipped"].keys() == set("bcd")


def test_a_store_that_refuses_writes_still_predicts(tmp_path, store, run, monkeypatch):
    def refuse(*_):
        raise StorageError("read-only")

    monkeypatch.setattr(store.storage, "write", refuse)
    (tmp_path / "new.csv").write_text('Claim;claim_image\n"quite; new words";2.png\n')
    assert featurestore.predict(store, run, tmp_path / "new.csv").predicted[0] in run.classes


def test_mistakes_are_named(cli, tmp_path, run):
    (tmp_path / "new.csv").write_text('id,claim\n1,"a city, a river"\n')
    assert "no column 'claim_image'" in cli("predict", run.id, "new.csv", fails=True)
    assert "overwrite" in cli("predict", run.id, "new.csv", "--out", "new.csv", fails=True)
    assert "no split 'tset'" in cli("predict", run.id, "--split", "tset", fails=True)
    assert "no run" in cli("predict", "nope", fails=True)


@may_warn("Rows skipped for a missing vector or", "too few to show anything")
def test_imported_vectors_label_splits_only(tmp_path, store, rows):
    kept = rows[:-1]
    np.savez(
        tmp_path / "v.npz", ids=[row["id"] for row in kept], vectors=[[row["label"] == "yes", 0.5] for row in kept]
    )
    with pytest.warns(FstoreWarning, match="no vector for 'r23'"):
        store.import_vectors("mine:claim", tmp_path / "v.npz")
    (run,) = featurestore.knn(store, k=1)
    with pytest.warns(FstoreWarning, match="No label for 1 of 6"):
        got = featurestore.predict(store, run)
    assert got.predicted.tolist() == [row["label"] for row in rows[-6:-1]] + [""]
    with pytest.raises(InputError, match="imported"):
        featurestore.predict(store, run, tmp_path / "claims.csv")


def test_a_run_with_no_classifier_gives_its_saved_answers(store):
    facts = dict(split="test", setup="model", classifier="zero-shot")
    run = save_predictions(store, store.dataset(), ids=["r18", "r19"], predicted=["yes", ""], **facts)
    with pytest.warns(FstoreWarning, match="named no label"):
        assert list(featurestore.predict(store, run.id).rows()) == [["r18", "yes"], ["r19", None]]


@may_warn("too few to show anything")
def test_a_folder_of_images_and_a_table_with_the_datasets_id_column(tmp_path, tiny_presets, rows):
    plain = [dict(key=r["id"], split=r["split"], image=r["claim_image"], label=r["label"]) for r in rows]
    store = featurestore.open(tmp_path / "store")
    store.add_dataset("photos", write(tmp_path / "photos.jsonl", plain), id="key")
    (run,) = featurestore.compare(store, "siglip-base")
    by_table = featurestore.predict(store, run, write(tmp_path / "new.jsonl", plain[:2]))
    assert by_table.ids.tolist() == ["r0", "r1"]
    (folder := tmp_path / "unsorted").mkdir()
    for name in ("0.png", "1.png"):
        (folder / name).write_bytes((tmp_path / name).read_bytes())
    np.testing.assert_array_equal(featurestore.predict(store, run, folder).probabilities, by_table.probabilities)


def test_a_custom_classifier_needs_its_code_again(cli, tmp_path, store, run):
    (tmp_path / "tree.py").write_text("from sklearn.tree import DecisionTreeClassifier as Tree\n")
    (custom,) = featurestore.probe(store, run.setup, classifier="tree.py:Tree")
    assert "--classifier 'tree.py:Tree'" in cli("predict", custom.id, fails=True)
    got = cli("predict", custom.id, "--classifier", "tree.py:Tree", "--json")
    assert [row["predicted"] for row in got["rows"]] == custom.predictions.predicted.tolist()


def test_each_line_gets_a_line_when_there_are_no_ids(tmp_path, store, tiny_presets):
    featurestore.materialize(store, "smollm2", inputs="claim")
    (run,) = featurestore.knn(store, k=1)
    (tmp_path / "new.csv").write_text('claim\na river\n\n""\na city\n')
    for table in (tmp_path / "new.csv", {"claim": ["a river", "", None, "a city"]}):
        with pytest.warns(FstoreWarning, match="No label for 2 of 4 rows"):
            got = featurestore.predict(store, run, table, out=tmp_path / "out.csv")
        assert (got.predicted != "").tolist() == [True, False, False, True]
        assert len((tmp_path / "out.csv").read_text().splitlines()) == 5


def test_numbers_are_written_as_numbers_and_formulas_as_text(tmp_path):
    plain = ["-1", "+1", "-0.5", "-.5e-3", "+", "-", "a-1"]
    formulas = ["-1+1", "+A1", "=1", "@a", "-inf", "-1\n+1", " =1", "--1"]
    cells = np.array(plain + formulas)
    Predicted(cells, cells, [], None).write(tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        written = [row["predicted"] for row in csv.DictReader(file)]
    assert written == plain + [f"'{cell}" for cell in formulas]


def test_a_moved_model_is_found_by_its_files(cli, tmp_path, store):
    shutil.copytree(checkpoint("llama"), "mine")
    cli("materialize", "--model", "mine", "--input", "claim")
    (run,) = featurestore.knn(store, k=1)
    (tmp_path / "new.csv").write_text("claim\nquite new words\n")
    search = ("search", "mine:claim", "--text", "other words", "--json")
    hits = cli(*search)
    (tmp_path / "mine").rename("moved")
    for command in (search, ("predict", run.id, "new.csv")):
        assert "--weights DIR" in cli(*command, fails=True)
        assert "not in" in cli(*command, "--weights", checkpoint("idefics3"), fails=True)
    assert cli(*search, "--weights", "moved") == hits
    cli("predict", run.id, "new.csv", "--weights", "moved")

    cli("materialize", "--model", "mine", "--input", "claim", "--weights", "moved")
    assert cli(*search) == hits
    assert featurestore.predict(store, run, {"claim": ["more new words"]}).predicted[0] in run.classes


def test_a_run_outlasts_the_versions_that_it_read(store, run):
    featurestore.materialize(store, "smollm2", inputs="claim", force=True)
    store.gc(keep_last=1)
    assert featurestore.predict(store, run).predicted.tolist() == run.predictions.predicted.tolist()


class Imported:
    """A run on imported vectors that give the label away."""

    def __init__(self, folder):
        self.store = featurestore.open(folder / "store")
        self.add(range(40), split=["train", "train", "train", "val", "test"] * 8)
        self.put(range(40))
        (self.run,) = featurestore.logistic(self.store, c=1)

    def add(self, numbers, split, **options):
        columns = {"id": [f"r{n}" for n in numbers], "text": [f"row {n}" for n in numbers], "split": split}
        self.store.add_dataset("d", columns | {"label": ["ab"[n % 2] for n in numbers]}, **options)

    def put(self, numbers, sign=1, **options):
        vectors = [[sign * (n % 2 - 0.5), n / 1000] for n in numbers]
        self.store.import_vectors("m:text", vectors, ids=[f"r{n}" for n in numbers], **options)

    def labels(self, split):
        return "".join(label or "-" for label in featurestore.predict(self.store, self.run, split=split).predicted)


@pytest.mark.parametrize("named", [range(40, 44), range(44)], ids=["the new rows", "every row"])
def test_rows_that_were_appended_and_imported_get_labels(tmp_path, named):
    case = Imported(tmp_path)
    case.add(range(40, 44), split=["test", "test", "new", "new"], append=True)
    with pytest.warns(FstoreWarning, match="has no vector"):
        assert case.labels("test") == "ab" * 4 + "--"
    case.put(named)
    case.store.gc(keep_last=1)
    assert (case.labels("test"), case.labels("new")) == ("ab" * 5, "ab")


def test_the_steps_that_the_error_advises_label_a_new_table(cli, tmp_path):
    case = Imported(tmp_path)
    (tmp_path / "new.csv").write_text("id,text\nr40,row 40\nr41,row 41\n")
    advice = cli("predict", case.run.id, "new.csv", fails=True)
    cli(*advice.split("`")[1].replace("TABLE", "new.csv").split()[1:])
    case.put([40, 41])
    assert case.labels("new") == "ab"


@pytest.mark.parametrize("named", [range(42), range(40), range(40, 42)], ids=["all", "the run's", "the new"])
def test_a_run_is_not_given_vectors_that_replaced_its_own(tmp_path, named):
    case = Imported(tmp_path)
    case.add(range(40, 42), split=["new", "new"], append=True)
    case.put(range(40, 42))
    case.put(named, sign=-1)
    with pytest.raises(StaleError, match="Fit the classifier again"):
        case.labels("new")
    with pytest.warns(FstoreWarning, match="has been replaced") if 0 in named else nullcontext():
        assert case.labels("test") == "ab" * 4
    case.put(range(42), sign=-1)
    (case.run,) = featurestore.logistic(case.store, c=1)
    assert case.labels("new") == "ab"


@may_warn("Rows that share a value of")
def test_a_pair_and_a_column_predict_on_a_new_table(tmp_path, rows, tiny_presets):
    rows = [row | {"age": 20 + number, "party": ["red", "blue", ""][number % 3]} for number, row in enumerate(rows)]
    store = tables.add(tmp_path, rows)
    featurestore.materialize(store, "smollm2", inputs=["claim", "evidence"])
    tested = [row for row in rows if row["split"] == "test"]
    for setup in ("smollm2:claim~smollm2:evidence+table:party+table:age", "table:age+table:party"):
        [run] = featurestore.logistic(store, setup, c=0.1)
        for got in (
            featurestore.predict(store, run),
            featurestore.predict(store, run, write(tmp_path / "a.jsonl", tested)),
        ):
            np.testing.assert_allclose(got.probabilities, run.predictions.probabilities, atol=1e-5)
    with pytest.warns(FstoreWarning, match="train had 'green' once or never"):
        assert len(featurestore.predict(store, run, write(tmp_path / "b.jsonl", [{"age": 3, "party": "green"}]))) == 1
    with pytest.raises(InputError, match="reads table:party"):
        featurestore.predict(store, run, write(tmp_path / "c.jsonl", [{"age": 3}]))


def test_features_of_different_spaces_are_not_compared(store, run):
    featurestore.materialize(store, "siglip-base", inputs="claim", pooling="projected")
    with pytest.raises(InputError, match="different models"):
        featurestore.knn(store, "smollm2:claim~siglip-base:claim")
    with pytest.raises(InputError, match="siglip-base:claim:projected~siglip-base:claim_image:projected"):
        featurestore.knn(store, "siglip-base:claim:mean~siglip-base:claim_image:mean")
