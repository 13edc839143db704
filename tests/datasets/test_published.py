import shutil
from collections import Counter
from pathlib import Path

import pytest
from sklearn.model_selection import train_test_split

from featurestore.datasets import read_dataset
from featurestore.errors import InputError
from tests.datasets.files import as_csv, column, picture, rows_of, write
from tests.expected import may_warn

CATEGORIES = ["Support_Multimodal", "Support_Text", "Insufficient_Multimodal", "Insufficient_Text", "Refute"]
LABELS = ["supported", "supported", "NEI", "NEI", "refuted"]
LAYOUTS = [
    "images-{split}/{side}/{index}.jpg",
    "images-{split}/{side}/{category}/{index}.jpg",
    "images/{split}/{index}_{side}.jpg",
]


def mocheg():
    evidence = [
        (110, "supported", "<p>First piece.</p>"),
        (123456, "NEI", "Long " * 40_000),
        (110, "supported", ""),
        (110, "supported", "<p>Second</p><p>piece.</p>"),
        (7, "refuted", " "),
        (8, "refuted", "No relevant image."),
    ]
    corpus = [
        {"claim_id": id, "Origin": "It is false.", "evidence_id": n, "Evidence": text, "Claim": f"Claim {id}"}
        | {"ruling_outline": "We rate it false.", "cleaned_truthfulness": label}
        for n, (id, label, text) in enumerate(evidence)
    ]
    images = {"00110-proof-10-a.jpg": 1, "00110-proof-2-b.jpg": 1, "00110-proof-01-c.jpg": 0}
    images |= {"123456-proof-01-d.jpg": 1, "00007-proof-01-e.jpg": 1, "00008-proof-01-f.jpg": 0}
    qrels = [
        {
            "TOPIC": int(name.split("-")[0]),
            "ITERATION": 0,
            "DOCUMENT#": "other.jpg",
            "RELEVANCY": mark,
            "evidence_id": name,
        }
        for name, mark in images.items()
    ]
    for split in ("train", "val", "test"):
        write(f"mocheg/{split}/Corpus2.csv", as_csv(corpus))
        write(f"mocheg/{split}/img_evidence_qrels.csv", as_csv(qrels))
        for seed, name in enumerate(images):
            write(f"mocheg/{split}/images/{name}", picture(seed, "JPEG"))


def factify(layout, url="http://localhost/{split}/{side}/{index}", sizes=(50, 10)):
    for split, size in zip(("train", "val"), sizes, strict=True):
        rows = []
        for index in range(size):
            names = {"split": split, "index": index, "category": CATEGORIES[index % 5]}
            rows.append(
                {"": index, "claim": f"{split} claim\n{index}", "claim_image": url.format(side="claim", **names)}
                | {"document": f'A "document"\t{index}', "document_image": url.format(side="document", **names)}
                | {"Category": names["category"], "Claim OCR": "words", "Document OCR": ""}
            )
            for seed, side in enumerate(("claim", "document") if layout else ()):
                write("factify/" + layout.format(side=side, **names), picture(2 * index + seed))
        write(f"factify/{split}.csv", as_csv(rows, delimiter="\t"))
    write("factify/test.csv", "\tclaim\n0\tunlabelled\n")


@may_warn("rows lack a text or an image")
def test_mocheg():
    mocheg()
    dataset = read_dataset("m", "mocheg", format="mocheg")
    image = str(Path("mocheg/val/images/00110-proof-2-b.jpg").absolute())
    assert dataset.head("val", 1) == [
        {"split": "val", "id": "110", "label": "supported", "claim": "Claim 110"}
        | {"evidence": "First piece. Second piece.", "claim_image": image, "evidence_image": image}
    ]
    assert column(dataset, "label") == ["supported", "NEI"] * 3
    assert list(dataset.inputs) == [
        *("claim", "evidence", "claim_image", "evidence_image", "mm_claim", "mm_evidence", "mm_text", "mm_image")
    ]
    assert [loss for loss in dataset.left_out if loss["split"] == "test"] == [
        {"split": "test", "label": "refuted", "reason": reason, "rows": 1}
        for reason in ("no claim_image", "no evidence")
    ]
    assert read_dataset("m", ".", previous=dataset).digest == dataset.digest
    with pytest.raises(InputError, match="no column 'origin'"):
        read_dataset("m", "mocheg", format="mocheg", text=["Origin"])


@may_warn("rows lack a text or an image", "so the dataset has text alone and keeps")
def test_mocheg_without_images_has_text_alone():
    mocheg()
    for images in Path("mocheg").glob("*/images"):
        shutil.rmtree(images)
    dataset = read_dataset("m", "mocheg", format="mocheg")
    assert list(dataset.inputs) == ["claim", "evidence", "mm_text"]
    assert dataset.rows("train").ids.tolist() == ["110", "123456", "8"]


@may_warn("may give the label away")
def test_mochegs_corpus_as_a_plain_table_shows_no_verdict():
    mocheg()
    dataset = read_dataset("m", "mocheg/train/Corpus2.csv")
    assert (dataset.roles.label, dataset.text_columns) == ("cleaned_truthfulness", ("evidence", "claim"))


@pytest.mark.parametrize("layout", LAYOUTS)
@may_warn("are not downloaded", "rows lack a text or an image")
def test_factify2(layout):
    factify(layout)
    Path("factify", layout.format(split="val", side="claim", index=4, category="Refute")).unlink()
    write("factify/" + layout.format(split="val", side="document", index=9, category="Refute"), "<html>Gone</html>")
    dataset = read_dataset("f", "factify", format="factify2")
    _, held_out = train_test_split(range(50), test_size=0.1, random_state=42, stratify=LABELS * 10)
    assert sorted(map(int, dataset.rows("val").ids)) == sorted(held_out)
    assert Counter(column(dataset, "split")) == {"train": 45, "val": 5, "test": 8}
    for row in rows_of(dataset):
        index = int(row["id"])
        official = "val" if row["split"] == "test" else "train"
        assert (row["label"], row["claim"]) == (LABELS[index % 5], f"{official} claim\n{index}")
        assert row["evidence"] == f'A "document"\t{index}'
        assert Path(row["evidence_image"]).read_bytes() == picture(2 * index + 1)
    assert dataset.left_out == [
        {"split": "test", "label": "refuted", "reason": f"no {name}", "rows": 1}
        for name in ("claim_image", "evidence_image")
    ]


def test_factify2_without_images_names_the_options():
    factify(None, sizes=(6, 5))
    with pytest.raises(InputError, match="download=True"):
        read_dataset("f", "factify", format="factify2")
    texts = read_dataset("f", "factify", format="factify2", image=[""])
    assert len(rows_of(texts)) == 11
    assert read_dataset("f", "factify", previous=texts).digest == texts.digest


@pytest.mark.parametrize(("format", "file"), [("mocheg", "Corpus2.csv"), ("factify2", "train.csv")])
def test_another_layout_names_the_file_that_is_missing(format, file):
    with pytest.raises(InputError, match=f"has no .*{file}"):
        read_dataset("x", ".", format=format)


@pytest.mark.parametrize(("table", "advice"), [("train/Corpus2.csv", 'format="mocheg"'), ("train.csv", "factify2")])
def test_a_published_layout_is_not_taken_for_class_folders(tmp_path, table, advice):
    (tmp_path / "train/images").mkdir(parents=True)
    (tmp_path / "train/images/1.jpg").write_bytes(b"picture")
    (tmp_path / table).write_text("claim\n")
    with pytest.raises(InputError, match=advice):
        read_dataset("forgotten", tmp_path)
