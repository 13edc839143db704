import csv
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from sklearn.metrics import f1_score

import featurestore
from featurestore.errors import InputError
from featurestore.evaluation.runs.saving import save_predictions
from featurestore.reports.contents import Report
from featurestore.reports.lead import lead
from featurestore.reports.markdown import to_markdown
from tests.expected import may_warn
from tests.reports.programs import program
from tests.reports.stores import FORMULA, LABELS, MARKUP, add_table, guess, make_rows, make_store

GITHUB = MarkdownIt().enable(["table", "strikethrough"])


def read_csv(store, folder, *runs, **options):
    with featurestore.report(store, *runs, out=folder / "r.csv", **options).open(newline="") as file:
        return list(csv.DictReader(file))


def shown_texts(markdown):
    lines = [token.children for token in GITHUB.parse(markdown) if token.type == "inline"]
    assert {piece.type for line in lines for piece in line} == {"text"}
    return ["".join(piece.content for piece in line) for line in lines]


@may_warn("and differences use the test rows in common", "so those are ranked on their own val")
def test_csv_ranks_runs_of_every_kind(store, runs, tmp_path):
    rows = read_csv(store, tmp_path, published={runs[2].id: 0.5})
    assert [row["run"] for row in rows] == [run.id for run in runs]
    for row, run in zip(rows, runs, strict=True):
        truth, predicted = run.predictions.labels, run.predictions.predicted
        assert float(row["macro_f1"]) == pytest.approx(f1_score(truth, predicted, labels=LABELS, average="macro"))
        assert float(row["response_rate"]) == (predicted != "").mean()
        assert row["versions"].split() == run.versions
    assert [row["published_macro_f1"] for row in rows] == ["", "", "0.5", "", "", ""]
    zero_shot = rows[-1]
    assert (zero_shot["val_macro_f1"], zero_shot["n_paired"]) == ("", "50")
    assert 0 < float(zero_shot["p_value"]) <= 1


@may_warn("and differences use the test rows in common", "so those are ranked on their own val")
def test_csv_holds_no_formula(store, tmp_path):
    rows = read_csv(store, tmp_path)
    assert [row["setup"] for row in rows[-2:]] == [MARKUP, f"'{FORMULA}"]
    assert not [cell for row in rows for cell in (*row, *row.values()) if cell.startswith("=")]


def test_markdown_shows_cells_as_typed(store, runs, tmp_path):
    out = featurestore.report(store, out=tmp_path / "r.md", published={runs[0].id: 0.987})
    texts = shown_texts(out.read_text())
    assert {MARKUP, FORMULA, "F1 <b>no_</b>", "0.987", "[{:.3f}, {:.3f}]".format(*runs[0].interval)} <= set(texts)
    assert {run.id for run in runs} <= set(texts)


@given(st.text("\\`*_{}[]()<>#+-.!|&~$:;=1a \n", min_size=1, max_size=8).filter(str.split))
def test_any_title_or_note_stays_text_in_markdown(store, runs, text):
    texts = shown_texts(to_markdown(Report(store, runs[:1], text, [None], [], [text])))
    assert texts[0] == texts[texts.index("All scores") - 1] == " ".join(text.split())


def test_latex_escapes_its_specials(store, tmp_path):
    text = featurestore.report(store, out=tmp_path / "r.tex", title=r"50% of \x{_}", notes=["[a] & #b ~^ $ --"])
    assert r"\caption{50\% of \textbackslash{}x\{\_\}." in text.read_text()
    assert r"{[}a{]} \& \#b \textasciitilde{}\textasciicircum{} \$ -{}-" in text.read_text()
    assert r"\input" not in text.read_text()


@pytest.mark.slow
def test_latex_compiles_and_fits_the_page(store, tmp_path):
    pdflatex = program("pdflatex")
    featurestore.report(store, out=tmp_path / "r.tex", title=MARKUP, notes=[MARKUP])
    paper = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{r}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    done = subprocess.run([pdflatex, "-interaction=nonstopmode", "paper"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()[-2000:]
    assert b"in alignment" not in done.stdout


@may_warn("older runs of the same setups and classifiers", "so differences are from the first")
def test_the_default_is_the_newest_run_of_each_setup_and_classifier(tmp_path):
    store = make_store(tmp_path)
    old, new, other = guess(store, "a"), guess(store, "a"), guess(store, "a", classifier="finetune")
    assert [row["run"] for row in read_csv(store, tmp_path)] == [new.id, other.id]
    assert [row["run"] for row in read_csv(store, tmp_path, old.id, new.id, old.id)] == [old.id, new.id]


def test_it_says_when_rows_have_changed_since(tmp_path):
    store, rows, out = make_store(tmp_path), make_rows(), tmp_path / "r.md"
    guess(store, "a")
    store.save_dataset(store.dataset().with_inputs({"both": ["photo", "claim"]}))
    assert "have changed" not in featurestore.report(store, out=out).read_text()
    add_table(store, tmp_path, [*rows[:-1], rows[-1] | {"label": FORMULA}])
    assert "have changed since news v1" in featurestore.report(store, out=out).read_text()


def test_the_command(cli, store, runs, tmp_path):
    words = ["report", runs[1].id, "--store", store.location, "--title", "Mine", "--note", "Read this."]
    assert cli(*words, "--out", "new/r.MD", "--json") == {"out": "new/r.MD"}
    assert {"Mine", "Read this.", runs[1].id} <= set(shown_texts((tmp_path / "new/r.MD").read_text()))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--out", "r.pdf"], ".html, .md, .tex or .csv"),
        (["nope"], "no run 'nope'"),
        (["--dataset", "other"], "'other'"),
        (["--out", "kept/r.md"], "Can't write"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(cli, store, tmp_path, words, message):
    (tmp_path / "kept").write_text("")
    assert message in cli("report", "--store", store.location, *words, fails=True)
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]


def test_an_empty_list_of_runs_is_not_taken_for_all_of_them(store, tmp_path):
    with pytest.raises(InputError):
        featurestore.report(store, [], out=tmp_path / "r.md")


def test_a_dataset_with_no_runs(cli, tmp_path):
    make_store(tmp_path)
    assert "has no runs" in cli("report", fails=True)


def test_options_must_fit_the_runs(store, runs, tmp_path):
    for options in [dict(published={runs[1].id: 0.5}), dict(published={runs[0].id: 52.8}), dict(dataset="other")]:
        with pytest.raises(InputError):
            featurestore.report(store, runs[0].id, out=tmp_path / "r.md", **options)


@pytest.mark.slow
def test_a_report_loads_no_torch(store, tmp_path):
    code = "import sys, featurestore; featurestore.report(sys.argv[1], out='r.html'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, store.location], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("value", "interval", "p_value", "verdict"),
    [
        (-0.2, (-0.3, -0.1), 0.004, "it beats run 2"),
        (0.2, (0.1, 0.3), 0.004, "it loses to run 2"),
        (-0.2, (-0.3, -0.1), 0.08, "it does not clearly beat run 2"),
        (-0.2, (-1, 0.83), 0.004, "it does not clearly beat run 2"),
    ],
)
def test_the_lead_claims_a_win_only_where_test_and_interval_agree(runs, value, interval, p_value, verdict):
    gap = replace(runs[1].difference, value=value, interval=interval, p_value=p_value)
    text = "".join(words for words, _ in lead([runs[0], replace(runs[1], difference=gap)]))
    assert verdict in text
    assert f"its lead is {-value:.3f}, with an interval of {-interval[1]:.3f} to {-interval[0]:.3f}" in text


def test_the_command_says_when_the_file_holds_rows_and_can_leave_them_out(cli, store, runs, tmp_path, caplog):
    words = ["report", *(run.id for run in runs), "--store", store.location]
    cli(*words)
    assert "text and pictures of 60 rows. To share it without them, add --no-rows" in caplog.text
    private = ["claim 103 ", "data:image/webp", '"r103"']
    assert all(each in (tmp_path / "report.html").read_text() for each in private)
    caplog.clear()
    cli(*words, "--no-rows")
    assert not any(each in (tmp_path / "report.html").read_text() for each in private)
    assert "--no-rows" not in caplog.text


@may_warn("has no train split")
def test_a_low_p_beside_an_interval_around_zero_is_explained(tmp_path):
    """One run wins in each of nine groups, of which one holds most rows."""
    rows = [dict(id=f"r{n}", split="test", label="ab"[n % 2], claim=f"claim {min(n // 2, 8)}") for n in range(40)]
    store = make_store(tmp_path, rows)
    test = store.dataset().rows("test")
    runs = [
        save_predictions(
            store, store.dataset(), split="test", ids=test.ids, predicted=given, setup=name, classifier="own"
        )
        for name, given in [("right", test.labels), ("worse", ["b"] * 18 + list(test.labels[18:]))]
    ]
    ranked = featurestore.rank(runs)
    gap = ranked[1].difference
    assert gap.p_value == pytest.approx(2 / 2**9, abs=0.002)
    assert gap.interval[0] < 0 < gap.interval[1]
    assert any("yet the interval of its difference includes 0" in note for note in ranked.notes)
