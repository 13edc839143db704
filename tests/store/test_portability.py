"""Stores that were moved, mounted read-only, made by a stranger or made by another release."""

import errno
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import featurestore
from featurestore.errors import DamagedError, FstoreError, StorageError
from featurestore.store.io.documents import read_document, seal
from featurestore.store.io.root import FORMAT
from tests.store.fakes import add_rows, claims_of, embed, make_rows, vectors
from tests.store.files import failing, flip, restore, snapshot
from tests.store.make_fixture import FIRST, FIXTURES, SECOND

MANIFEST = "news/fake/claim/train/v1/manifest.json"


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def local(tmp_path):
    store = featurestore.open(tmp_path / "store")
    add_rows(store, make_rows(4, ["train"]), tmp_path)
    embed(store)
    return store


def test_a_store_of_the_first_format_opens_whole(store, tmp_path):
    restore(store, files_in(FIXTURES / "format-1"))
    checked = store.verify()
    assert (checked.damaged, checked.checked) == ([], {"versions": 6, "tables": 2, "tags": 1, "runs": 1, "parts": 2})
    first = store.read("fake:claim@first")
    second = store.read("fake:claim:cls")
    assert first.labels.tolist() == [row["label"] for row in FIRST]
    assert_array_equal(first.vectors, vectors(claims_of(FIRST)))
    assert_array_equal(second.vectors, np.delete(vectors(claims_of(SECOND), view="cls"), 2, 0))
    assert (second.version.skipped(), second.version.cut().tolist()) == ({"r2": "it is broken"}, ["r0"])
    assert_array_equal(store.read("imported:claim").vectors, vectors(claims_of(SECOND), "elsewhere"))
    assert [(run["dataset_version"], len(run["versions"])) for run in store.runs.list()] == [(2, 2)]
    assert store.model_settings("news", "fake") == {"weights": "a"}

    # Digests have stayed the same too, so nothing is computed twice.
    add_rows(store, SECOND, tmp_path)
    assert embed(store, "alias") == []
    assert len(embed(store, "unfinished", recipe="b")) == len(SECOND) - 16  # the parts hold one batch


def test_a_newer_format_is_refused(store, rows, fstore):
    root = json.loads(store.storage.read("zarr.json"))
    root["attributes"]["fstore_format"] = FORMAT + 1
    store.storage.write("zarr.json", json.dumps(root).encode())
    assert "Upgrade fstore" in fstore("ls", fails=True)
    with pytest.raises(FstoreError, match="Upgrade fstore"):
        embed(store, "other")


def test_a_read_only_store_is_read_and_verified(store, rows, fstore):
    store.tag("t")
    with failing(store, 0, "crash") as writes:
        for command in ("ls", "show fake:claim@t", "log", "verify", "dump fake:claim --out a.npz", "gc --dry-run"):
            fstore(*command.split())
        assert embed(store) == []
    assert not writes
    flip(store, "news/fake/claim/train/v1/mean/c.0.0")
    with failing(store, 0, "crash"):
        assert "c.0.0" in fstore("verify", fails=True)


def test_a_moved_store_needs_no_images_and_moved_images_need_no_new_vectors(cli, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    for number in range(3):
        Image.new("RGB", (2, 2), (number, 0, 0)).save(home / f"{number}.png")
    (home / "t.csv").write_text("id,split,label,photo\n" + "".join(f"{n},train,l{n},{n}.png\n" for n in range(3)))
    np.save("v.npy", np.eye(3))
    cli("dataset", "add", "pics", home / "t.csv")
    cli("import", "m:photo", "v.npy", "--table-order")
    signature = featurestore.open("store").dataset().signature("photo", "train")

    home.rename("elsewhere")
    moved = featurestore.open(Path("store").rename("moved"))
    assert_array_equal(moved.read("m:photo").vectors, np.eye(3))
    assert moved.add_dataset("pics", "elsewhere/t.csv").dataset.signature("photo", "train") == signature
    assert_array_equal(moved.read("m:photo").vectors, np.eye(3))


def test_no_hard_links_are_needed(local, monkeypatch):
    def unsupported(*arguments, **options):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", unsupported)
    assert len(embed(local, recipe="b")) == len(local.read("fake:claim")) == 4


@pytest.mark.parametrize(
    "forge",
    [
        lambda manifest: manifest.update(rows=10**15),
        lambda manifest: manifest.update(views=[]),
        lambda manifest: manifest.update(recipe=None),
        lambda manifest: manifest.pop("arrays"),
        lambda manifest: manifest["arrays"]["mean"].update(data_type="O"),
        lambda manifest: manifest["arrays"]["mean"].update(chunk_rows=10**11),
        lambda manifest: manifest["arrays"]["mean"].update(chunk_rows=0),
        lambda manifest: manifest["views"].update({"../../x": 8}),
    ],
)
def test_a_forged_manifest_counts_as_damage(local, forge):
    manifest = read_document(local.storage, MANIFEST)
    forge(manifest)
    local.storage.write(MANIFEST, seal(MANIFEST, manifest))
    with pytest.raises(DamagedError):
        local.read("fake:claim")
    assert not local.verify().ok


def test_forged_paths_never_leave_the_store(store, rows):
    manifest = read_document(store.storage, MANIFEST)
    manifest["files"]["../../../../../../outside"] = "0"
    store.storage.write(MANIFEST, seal(MANIFEST, manifest))
    before = snapshot(store)
    with pytest.raises(DamagedError, match="not inside"):
        store.verify()
    with pytest.raises(DamagedError, match="not inside"):
        store.runs.draft("key").put("../../../../outside", b"x")
    assert snapshot(store) == before


def test_links_lead_no_write_or_deletion_out_of_the_store(local, tmp_path):
    root = Path(local.location)
    outside = tmp_path / "outside"
    shutil.move(root / "news/fake", outside)
    (root / "news/fake").symlink_to(outside)
    before = files_in(outside)
    assert len(local.read("fake:claim")) == 4
    with pytest.raises(StorageError, match="out of the store"):
        embed(local, recipe="b")
    with suppress(StorageError):
        local.rm("fake")
    assert files_in(outside) == before


def test_a_pipe_in_a_files_place_is_damage(local):
    chunk = Path(local.location, "news/fake/claim/train/v1/mean/c.0.0")
    chunk.unlink()
    os.mkfifo(chunk)
    with pytest.raises(DamagedError):
        local.read("fake:claim")
