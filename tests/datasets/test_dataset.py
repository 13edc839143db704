import io
import os
import pickle
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from xxhash import xxh3_128_digest

from featurestore.datasets import Change, Dataset, compare, file_digests, read_dataset
from featurestore.datasets.images import files
from featurestore.errors import InputError, NotFoundError
from tests.datasets.files import picture, read, reloaded, saved, write
from tests.expected import may_warn

pytestmark = may_warn("of the images in")

TABLE = """id,split,label,claim,evidence,claim_image,evidence_image
a,train,x,one,two,0.png,1.png
b,test,y,two,one,1.png,0.png
c,train,y,one,  ,0.png,copy.png
d,train,x,three,four,gone.png,
"""


@pytest.fixture
def dataset():
    for name, seed in (("0", 0), ("1", 1), ("copy", 0)):
        write(f"data/{name}.png", picture(seed))
    return reloaded(read(TABLE, "data/table.csv"))


def test_digests_follow_the_documented_rule(dataset):
    image = b"I" + xxh3_128_digest(picture(0))
    text = b"T" + xxh3_128_digest(b"one")
    assert dataset.contents("mm_claim", "train").digests.tobytes() == xxh3_128_digest(image + text) * 2
    stored = pq.read_table(io.BytesIO(saved(dataset))).to_pydict()
    assert (stored["id"], stored["text:evidence"]) == (list("abcd"), ["two", "one", None, "four"])
    assert stored["digest:claim_image"][2:] == [image[1:], bytes(16)]


def test_content_knows_order_but_no_column_names(dataset):
    assert dataset.contents("claim", "train").digests[0] == dataset.contents("evidence", "test").digests[0]
    assert dataset.contents("mm_text", "train").digests[0] != dataset.contents("mm_text", "test").digests[0]


def test_a_picture_that_stands_twice_is_shown_once(dataset):
    assert [len(row) for row in dataset.shown("mm_image", "train", [0, 1])] == [2, 1]
    assert dataset.contents("mm_image", "train").digests[1] == dataset.contents("claim_image", "train").digests[1]


def test_rows_that_lack_a_cell_are_skipped_and_named(dataset):
    contents = dataset.contents("mm_text", "train")
    assert (contents.ids.tolist(), contents.positions.tolist()) == (["a", "d"], [0, 2])
    assert contents.skipped == {"c": "evidence is empty"}
    assert dataset.contents("mm_claim", "train").skipped == {"d": f"claim_image is missing: {Path.cwd()}/data/gone.png"}
    assert dataset.cells("train", [2], ["claim", "claim_image"]) == [{"claim": "three", "claim_image": None}]
    assert dataset.rows("train").labels.tolist() == ["x", "y", "x"] and dataset.rows("train").groups is None


def test_a_signature_changes_only_with_what_its_input_shows(dataset):
    def changed(table):
        edited = read(table, "data/table.csv")
        pairs = [(name, split) for name in dataset.inputs for split in dataset.splits]
        return {pair for pair in pairs if edited.signature(*pair) != dataset.signature(*pair)}

    assert changed(TABLE.replace("a,train,x", "a,train,z")) == set()
    assert changed(TABLE.replace("y,two", "y,new")) == {(name, "test") for name in ("claim", "mm_claim", "mm_text")}


def test_the_description_answers_without_rows_or_heavy_imports(dataset):
    light = Dataset.load(dataset.describe(), None, name="data", version=1)
    assert (light.size("train"), light.classes, light.kinds("mm_claim")) == (3, ("x", "y"), ("image", "text"))
    assert light.signature("claim", "test") == dataset.contents("claim", "test").signature
    code = "import sys; from featurestore.datasets import Dataset; assert not {'pyarrow', 'PIL'} & {*sys.modules}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_inputs(dataset):
    assert dataset.with_inputs({"mm_text": ["claim", "evidence"]}) is dataset
    assert dataset.with_inputs({"back": ["evidence", "claim"]}).shown("back", "test", [0]) == [("one", "two")]
    for name, columns, cause in [
        ("../x", ["claim"], "name"),
        ("x", ["clam"], "'claim'"),
        ("claim", ["evidence"], "already"),
    ]:
        with pytest.raises(InputError, match=cause):
            dataset.with_inputs({name: columns})
    with pytest.raises(NotFoundError, match="Did you mean 'train'"):
        dataset.rows("trian")


def test_new_bytes_at_the_same_path_are_noticed(dataset):
    assert dataset.with_fresh_images() is dataset
    write("data/1.png", picture(9))
    write("data/gone.png", picture(8))
    fresh = reloaded(dataset.with_fresh_images())
    assert compare(dataset, fresh) == Change(added=0, changed=3, removed=0)
    assert fresh.digest == read(TABLE, "data/table.csv").digest
    assert fresh.cell_digests("claim_image", "test").tobytes() == xxh3_128_digest(picture(9))


def test_a_moved_folder_is_mended_by_adding_it_again(dataset):
    shutil.move("data", "moved")
    with pytest.raises(InputError, match="If the folder moved"):
        dataset.with_fresh_images()
    assert dataset.with_fresh_images(inputs=["mm_text"]) is dataset
    mended = read_dataset("data", "moved/table.csv", previous=dataset)
    assert compare(dataset, mended) == Change(0, 0, 0) and mended.digest != dataset.digest
    assert all(mended.signature(name, "train") == dataset.signature(name, "train") for name in dataset.inputs)


def test_rows_are_read_across_row_groups_from_many_threads():
    rows = [{"id": n, "split": ["train", "test"][n % 2], "text": f"text {n}"} for n in range(9000)]
    sample = read(rows, sample=7000)
    picks = np.random.default_rng(0).integers(0, 3500, (8, 200))
    for dataset in (sample, reloaded(sample), pickle.loads(pickle.dumps(sample))):
        with ThreadPoolExecutor(4) as threads:
            shown = list(threads.map(lambda positions, data=dataset: data.shown("text", "test", positions), picks))
        assert shown == [[(f"text {id}",) for id in dataset.rows("test").ids[positions]] for positions in picks]


def test_file_digests_are_cached_until_the_file_changes(monkeypatch):
    paths = [write("a", "first"), write("b", "other"), "absent", "."]
    reads = []
    plain_read = files._read
    monkeypatch.setattr(files, "_read", lambda path: reads.append(path) or plain_read(path))
    monkeypatch.setattr(files.time, "time_ns", lambda: int((time.time() + 10) * 1e9))
    expected = [xxh3_128_digest(b"first"), xxh3_128_digest(b"other"), None, None]
    assert file_digests(paths) == file_digests(paths) == expected and file_digests(["b"]) == expected[1:2]
    assert len(reads) == 2
    before = paths[0].stat()
    time.sleep(0.02)
    os.utime(write("a", "FIRST"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file_digests(paths)[0] == xxh3_128_digest(b"FIRST") and len(reads) == 3
    assert file_digests(paths, rehash=True)[1] == expected[1] and len(reads) == 5


def test_a_broken_cache_only_costs_time():
    write("cache/digests/digests.sqlite", "not a database" * 100)
    assert file_digests([write("a", "first")]) == [xxh3_128_digest(b"first")]


def test_a_failed_read_is_not_remembered(monkeypatch):
    path = write("a", "first")
    monkeypatch.setattr(files.time, "time_ns", lambda: int((time.time() + 10) * 1e9))
    with monkeypatch.context() as failing:
        failing.setattr(files, "_read", lambda path: None)
        assert file_digests([path]) == [None]
    assert file_digests([path]) == [xxh3_128_digest(b"first")]


def test_one_long_id_or_label_does_not_widen_the_others():
    rows = [{"id": n or "x" * 482, "label": n % 2 if n else "y" * 200, "group": n or "z" * 64} for n in range(100)]
    found = read([row | {"split": "train", "text": "a"} for row in rows]).rows("train")
    assert found.ids[0] == "x" * 482
    assert max(column.nbytes for column in (found.ids, found.labels, found.groups)) <= 16 * 100
