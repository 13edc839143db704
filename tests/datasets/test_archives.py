import bz2
import gzip
import lzma
import zipfile
from pathlib import Path

import pytest

from featurestore.datasets import limits, read_dataset
from featurestore.errors import FstoreWarning, InputError
from tests.datasets.files import column, picture, read, write

TABLE = "id,text,image\n1,one,a.png\n2,two,a.png\n"


def zipped(members):
    with zipfile.ZipFile("all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return "all.zip"


@pytest.mark.parametrize(("ending", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_packed_table_equals_the_plain_one_and_finds_its_images(ending, module):
    write("data/a.png", picture(0))
    assert read(module.compress(TABLE.encode()), f"data/a.csv.{ending}").digest == read(TABLE, "data/a.csv").digest


def test_a_zip_gives_its_only_table_and_unpacks_nothing_beside_it():
    members = {"in/rows.jsonl": '{"text": "one"}\n{"text": "two"}\n', "README.txt": "", "__MACOSX/._rows.jsonl": ""}
    dataset = read_dataset("data", zipped(members))
    assert column(dataset, "text") == ["one", "two"]
    assert not Path("in").exists()


def test_a_zip_of_splits_gives_each_and_names_what_it_skips():
    archive = zipped({"train.csv": "text\none\n", "dev.csv": "text\ntwo\n", "sample_submission.csv": "id\n1\n"})
    with pytest.warns(FstoreWarning, match="not sample_submission"):
        assert read_dataset("data", archive).splits == ("train", "val")
        assert column(read_dataset("data", {"val": archive}), "text") == ["two"]


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"a.csv": "text\na\n", "b.csv": "text\nb\n"}, "holds several tables: a.csv, b.csv"),
        ({"cat/a.png": b""}, "holds no table.*unpack it"),
        ({"a.csv": "id,text\n1,a\n2,b,c\n"}, r"all\.zip/a\.csv, line 3"),
    ],
)
def test_an_unusable_zip_names_its_cause(members, cause):
    with pytest.raises(InputError, match=cause):
        read_dataset("data", zipped(members))


def test_half_an_archive_is_refused():
    packed = gzip.compress(TABLE.encode())
    with pytest.raises(InputError, match="can't be unpacked"):
        read(packed[:-12], "a.csv.gz")


def test_unpacking_stops_at_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "DOCUMENT_BYTES", 1000)
    repetitive = b"text\n" + b"a\n" * 500_000
    for path in (write("a.csv.gz", gzip.compress(repetitive)), zipped({"a.csv": repetitive})):
        with pytest.raises(InputError, match="unpacks to over the limit"):
            read_dataset("data", path)


def test_a_zip_gives_its_only_file_though_that_has_no_ending():
    assert column(read_dataset("data", zipped({"all": "text\none\ntwo\n"})), "text") == ["one", "two"]
