import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featurestore.datasets import read_dataset
from tests.datasets.files import column, read, write

TEXTS = [None, "one", None, "three", None, "five"]


def workbook():
    book = openpyxl.Workbook()
    for text in ["text", *TEXTS]:
        book.active.append([text])
    book.save("a.xlsx")
    return "a.xlsx"


def parquet():
    pq.write_table(pa.table({"text": TEXTS}), "a.parquet")
    return "a.parquet"


SOURCES = {
    "one column": lambda: write("a.csv", '\ntext\n\none\n""\nthree\n  \nfive\n\n\n'),
    "two columns": lambda: write("a.csv", "text,n\n,\none,1\n\nthree,3\n,\nfive,5\n"),
    "json lines": lambda: write("a.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)),
    "json": lambda: write("a.json", json.dumps([{"text": text} if text else {} for text in TEXTS])),
    "xlsx": workbook,
    "parquet": parquet,
    "memory": lambda: {"text": ["", "one", None, "three", " ", "five"]},
}


@pytest.mark.parametrize("kind", SOURCES)
def test_empty_rows_keep_their_places_on_request(kind):
    source = {"new": SOURCES[kind]()}
    kept = read_dataset("data", source, keep_empty_rows=True)
    assert column(kept, "text") == TEXTS
    assert list(kept.contents("text", "new").skipped.values()) == ["text is empty"] * 3
    assert column(read_dataset("data", source), "text") == ["one", "three", "five"]


def test_an_empty_row_is_no_row_where_rows_have_ids():
    assert column(read("id,text\n1,a\n,\n\n2,\n", keep_empty_rows=True), "id") == ["1", "2"]
