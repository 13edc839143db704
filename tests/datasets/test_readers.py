import csv
import json
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from featurestore.datasets import limits, open_image, read_dataset
from featurestore.errors import FstoreWarning, InputError
from tests.datasets.files import as_csv, column, picture, read, reloaded, rows_of, write
from tests.expected import may_warn

ROWS = [
    {"split": "train", "id": "007", "label": "true", "claim": 'A café, "open"; they say'},
    {"split": "val", "id": "7", "label": "NA", "claim": "null"},
    {"split": "train", "id": "7.0", "label": "None", "claim": "two\nlines\tand a tab"},
    {"split": "test", "id": "1e3", "label": "0", "claim": " =1+1 "},
]
CLEAN = as_csv(ROWS)
HEADER, BODY = CLEAN.split("\n", 1)
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}
JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS)

SAVED_OTHERWISE = {
    "clean.csv": CLEAN,
    "semicolons.csv": as_csv(ROWS, delimiter=";"),
    "tabs.csv": as_csv(ROWS, delimiter="\t"),
    "tabs.tsv": as_csv(ROWS, delimiter="\t"),
    "commas.tsv": CLEAN,
    "pipes.txt": as_csv(ROWS, delimiter="|"),
    "quoted.CSV": as_csv(ROWS, quoting=1),
    "bom.csv": "\ufeff" + as_csv(ROWS, quoting=1),
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "title.csv": "Claims\n\n" + CLEAN,
    "title-with-commas.csv": "Claims, as of March, by us, all\n" + CLEAN,
    "padded-title.csv": "Evidence;;;\nMade by:;us;;\n;;;\n" + as_csv(ROWS, delimiter=";"),
    "excel-hint.csv": "sep=;\n" + as_csv(ROWS, delimiter=";"),
    "blank-rows.csv": f"\n{HEADER}\n\n,,,\n{BODY}  \n\n",
    "header-case.csv": " Split,ID,LABEL,Claim \n" + BODY,
    "header-twice.csv": f"{HEADER}\n{CLEAN}",
    "trailing-commas.csv": as_csv(ROWS, lineterminator=",\n"),
    "index.csv": as_csv([{"": number} | row for number, row in enumerate(ROWS)]),
    "spelling.csv": CLEAN.replace("val,7,NA", "Validation , 7,NA ").replace("test,", "TEST.,"),
    "lines.jsonl": JSON_LINES,
    "lines.json": "\ufeff" + JSON_LINES.replace("}\n", "}\r\n\r\n"),
    "key-case.jsonl": JSON_LINES.replace('"claim"', '"Claim "', 1),
    "list.json": json.dumps(ROWS),
    "list.jsonl": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=2),
    "columns.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({name: dict(enumerate(cells)) for name, cells in COLUMNS.items()}),
}


def workbook(name="book.xlsx", **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name


@pytest.mark.parametrize("name", SAVED_OTHERWISE)
@may_warn("and is not read as data", "and its other keys are skipped", "and what stands above it is skipped")
def test_a_file_as_people_save_it_equals_the_clean_one(name):
    dataset = read(SAVED_OTHERWISE[name], name)
    assert rows_of(reloaded(dataset)) == ROWS
    assert dataset.digest == read(CLEAN).digest


@may_warn("and what stands above it is skipped", "only the sheet")
def test_parquet_and_workbooks_equal_the_clean_file():
    pq.write_table(pa.table(COLUMNS), "rows.parquet")
    grid = [["My claims"], [], [None, *ROWS[0]], *([None, *row.values()] for row in ROWS)]
    for path in ("rows.parquet", workbook(notes=[["Read me"], ["Made in March"]], rows=grid, empty=[])):
        assert read_dataset("data", path).digest == read(CLEAN).digest


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.text(',;\t|"\n aé😀\\', min_size=1).filter(str.strip), min_size=1, max_size=6), st.sampled_from(",;\t|")
)
def test_any_text_survives_any_separator(texts, separator):
    rows = [{"id": number, "split": "train", "text": text} for number, text in enumerate(texts)]
    assert column(read(as_csv(rows, delimiter=separator)), "text") == texts


@may_warn("and what stands above it is skipped")
def test_a_header_of_unfamiliar_names_is_found_below_a_title():
    dataset = read("Export;;\nsatz;quelle;jahr\nein Satz, kurz;Zeitung;2020\nnoch einer;Radio;2021\n")
    assert column(dataset, "satz") == ["ein Satz, kurz", "noch einer"]


def test_one_column_and_spaces_after_commas():
    assert column(read("text\none; two\nthree; four\n"), "text") == ["one; two", "three; four"]
    assert column(read('id, text\n1, "a, b"\n2, c\n'), "text") == ["a, b", "c"]


def test_typed_values_become_the_text_that_was_typed():
    line = '{"id": 1.10, "label": true, "text": {"a": [1.50, null, "é"]}}\n'
    line += '{"id": 12345678901234567890, "text": NaN, "label": 0}'
    assert [(row["id"], row["label"], row["text"]) for row in rows_of(read(line, "a.jsonl"))] == [
        ("1.10", "true", '{"a": [1.50, null, "é"]}'),
        ("12345678901234567890", "0", None),
    ]
    pq.write_table(pa.table({"id": [7, 8], "label": [1.0, None], "text": [["a", "b"], []]}), "a.parquet")
    assert [(row["id"], row["label"]) for row in rows_of(read_dataset("a", "a.parquet"))] == [("7", "1"), ("8", "")]
    book = read_dataset("a", workbook(one=[["id", "label", "text"], [7, True, 2.5]]))
    assert [(row["id"], row["label"], row["text"]) for row in rows_of(book)] == [("7", "true", "2.5")]


def test_half_an_emoji_is_replaced_and_named(recwarn):
    dataset = read('{"text": "cut \\ud83d"}\n{"text": "whole \\ud83d\\ude00"}\n', "a.jsonl")
    assert column(dataset, "text") == ["cut \ufffd", "whole 😀"]
    assert "row 1 holds half a character" in str(recwarn.pop(FstoreWarning).message)


def test_json_keys_may_come_late_and_splits_may_be_keys():
    late = '{"claim": "a"}\n' * 3000 + '{"claim": "b", "evidence": "c"}\n'
    assert column(read(late, "a.jsonl"), "evidence")[-2:] == [None, "c"]
    assert read('{"train": [{"text": "a"}], "dev": [{"text": "b"}]}', "a.json").splits == ("train", "val")


@pytest.mark.parametrize("kind", ["path", "bytes", "struct", "struct-path"])
def test_parquet_images(kind):
    paths = [str(write(f"data/{seed}.png", picture(seed)).name) for seed in (0, 1)]
    cells = {
        "path": paths,
        "bytes": [picture(0), picture(1)],
        "struct": [{"bytes": picture(seed), "path": "elsewhere.png"} for seed in (0, 1)],
        "struct-path": [{"bytes": None, "path": path} for path in paths],
    }
    pq.write_table(pa.table({"scan": [*cells[kind], None], "label": ["a", "b", "a"]}), "data/rows.parquet")
    dataset = reloaded(read_dataset("data", {"train": "data/rows.parquet"}).with_fresh_images())
    assert list(dataset.contents("scan", "train").skipped.values()) == ["scan is empty"]
    ((ref,),) = dataset.shown("scan", "train", [1])
    assert open_image(ref).size == (8, 8)
    assert (ref.data or Path(ref.location).read_bytes()) == picture(1)


@may_warn("files that are not named as images")
def test_class_folders():
    for seed, name in enumerate(["cat/1.png", "cat/deep/2.JPG", "train/3.png", "cat/._1.png", "cat/notes.txt"]):
        write(f"flat/{name}", picture(seed))
    Path("flat/cat/loop").symlink_to(Path("flat").absolute())
    assert [(row["id"], row["label"]) for row in rows_of(read_dataset("a", "flat"))] == [
        ("cat/1.png", "cat"),
        ("cat/deep/2.JPG", "cat"),
        ("train/3.png", "train"),
    ]


def test_class_folders_under_split_folders():
    for seed, name in enumerate(["Train/cat/1.png", "valid/cat/1.png", "test/9.png"]):
        write(f"pets/{name}", picture(seed))
    found = {(row["split"], row["id"], row["label"]) for row in rows_of(read_dataset("a", "pets"))}
    assert found == {("train", "cat/1.png", "cat"), ("val", "cat/1.png", "cat"), ("test", "9.png", "")}


@may_warn("so its rows have none")
def test_several_files_and_patterns():
    for name in ("a-1", "a-2", "b"):
        write(f"{name}.csv", f"id,text{',label' * (name != 'b')}\n{name},words{',yes' * (name != 'b')}\n")
    dataset = read_dataset("a", {"train": "a-*.csv", "dev": ["b.csv"]})
    assert [(row["id"], row["split"], row["label"]) for row in rows_of(dataset)] == [
        ("a-1", "train", "yes"),
        ("a-2", "train", "yes"),
        ("b", "val", ""),
    ]


@pytest.mark.parametrize(
    ("content", "cause", "option"),
    [
        ("text\ncafé\n".encode("cp1252"), "not UTF-8.*encoding=", {"encoding": "cp1252"}),
        ("text\ncafé\n".encode("utf-16"), "not UTF-8.*encoding=", {"encoding": "utf-16"}),
        ("aa,bb;cc\ndd,ee;ff\n", "comma or semicolon.*separator='comma'", {"separator": ";"}),
        ('id\ttext\n1\t"Hi" she said\n', "line 2.*quotes=False", {"quotes": False}),
        ("2020,words\n2021,more words\n", "looks like data.*header_row=N", {"header_row": 1}),
    ],
)
def test_what_is_ambiguous_names_the_option_that_settles_it(content, cause, option):
    with pytest.raises(InputError, match=cause):
        read(content)
    assert len(rows_of(read(content, **option))) == 1


def test_two_tables_in_a_workbook_need_a_name():
    path = workbook(first=[["id", "text"], [1, "a"]], second=[["id", "text"], [2, "b"]])
    with pytest.raises(InputError, match="`sheet`: first, second"):
        read_dataset("a", path)
    assert column(read_dataset("a", path, sheet="second"), "text") == ["b"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "id,text\n", "has no rows"),
        ("a.csv", "id,text\n1,a\n2,b, and c\n", "line 3 has 3 cells, but the header has 2"),
        ("a.csv", "id,text\n1,a, b\n2,c, d\n3,e, f\n", "line 2 has 3 cells"),
        ("a.csv", "id,text,label\n1,broken\nline,yes\n", "line 2 has 2 cells"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', "line 2: a quoted cell"),
        ("a.csv", "id,Text,text \n1,a,b\n", "two columns called 'text'"),
        ("a.csv", "id,text\n1,a\0b\n", "line 2 holds a NUL"),
        ("a.csv.gz", "x", "can't be unpacked"),
        ("a.tar.gz", "x", "Unpack it"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2, column 9 is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b"}\n[1]\n', "line 3 is not an object"),
        ("a.jsonl", '{"text": "a", "text": "b"}\n', "'text' stands twice"),
        ("a.json", '{"a": [{"text": "a"}], "b": [{"text": "b"}]}', "does not hold one table"),
        ("a.parquet", "not parquet", "can't be read as Parquet"),
        ("a.xlsx", "not a workbook", "can't be read as a workbook"),
    ],
)
def test_a_broken_file_names_its_cause(name, content, cause):
    with pytest.raises(InputError, match=cause) as caught:
        read(content, name)
    assert len(str(caught.value).splitlines()) <= 2


@pytest.mark.parametrize("depth", [limits.JSON_DEPTH + 1, 100_000])
def test_deep_json_is_refused(depth):
    with pytest.raises(InputError, match="nested deeper than the limit of 100"):
        read('{"text": ' + "[" * depth + "]" * depth + "}", "a.jsonl")


@pytest.mark.parametrize(("name", "form"), [("a.csv", "id,text\n1,%s\n"), ("a.jsonl", '{"text": "%s"}')])
def test_a_cell_may_reach_its_limit_but_not_pass_it(name, form):
    assert len(column(read(form % ("x" * limits.CELL_CHARACTERS), name), "text")[0]) == limits.CELL_CHARACTERS
    with pytest.raises(InputError, match="over the limit of 10,000,000 characters"):
        read(form % ("x" * (limits.CELL_CHARACTERS + 1)), name)


def test_a_workbook_is_measured_before_it_is_opened(monkeypatch):
    book = openpyxl.Workbook()
    book.active["A1"] = "text"
    book.active["XFD1048576"] = "stray"
    book.save("far.xlsx")
    with pytest.raises(InputError, match="stray cells"):
        read_dataset("a", "far.xlsx")
    with zipfile.ZipFile("large.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 2000)
    monkeypatch.setattr(limits, "DOCUMENT_BYTES", 1000)
    with pytest.raises(InputError, match="unpacks to over the limit"):
        read_dataset("a", "large.xlsx")


def test_a_label_merged_down_several_rows_belongs_to_each():
    book = openpyxl.load_workbook(
        workbook(rows=[[], [None, "text", "label"], [None, "a", "yes"], [None, "b"], [None, "c"]])
    )
    book.active.merge_cells("C3:C4")
    book.save("book.xlsx")
    assert column(read_dataset("a", "book.xlsx"), "label") == ["yes", "yes", ""]


def test_hugging_face_class_numbers_are_read_as_names():
    features = {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}, "text": {"_type": "Value"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"text": list("abc"), "label": [1, 0, -1]}, metadata=metadata), "a.parquet")
    assert column(read_dataset("a", "a.parquet"), "label") == ["dog", "cat", ""]


def test_a_new_key_in_every_row_is_refused():
    with pytest.raises(InputError, match="limit of 10,000 columns"):
        read("".join(f'{{"key{n}": "a"}}\n' for n in range(limits.COLUMNS + 1)), "a.jsonl")


def test_a_long_cell_leaves_the_csv_modules_limit_alone():
    limit = csv.field_size_limit()
    dataset = read(f"text\n{'long ' * 40_000}\n")
    assert len(column(dataset, "text")[0]) == 200_000 > limit == csv.field_size_limit()
