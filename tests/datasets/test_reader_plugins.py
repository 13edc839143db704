import sys
from pathlib import Path

import pytest

from featurestore.datasets import read_dataset
from featurestore.errors import InputError
from tests.datasets.files import column, read, write

READER = """
from featurestore.datasets import Source

def read(path, options):
    lines = (path / "rows" if path.is_dir() else path).read_text().splitlines()
    return Source(path, ["Label", "Text"], (line.split(" ", 1) for line in lines))
"""
ROWS = "yes one claim\nno another claim\n"


@pytest.fixture
def install(monkeypatch):
    """Put a distribution with some entry points on sys.path."""

    def install(name, *entries):
        write(f"{name}/{name}.py", READER)
        write(f"{name}/{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        write(f"{name}/{name}-1.dist-info/entry_points.txt", "\n".join(["[fstore.readers]", *entries]))
        monkeypatch.syspath_prepend(Path(name).resolve())

    yield install
    sys.modules.pop("spaced", None)


@pytest.mark.parametrize(("name", "options"), [("a.ft", {}), ("a.FEATHER", {}), ("a.csv", {"format": "ft"})])
def test_a_reader_is_found_by_ending_or_by_format(install, name, options):
    install("spaced", "ft = spaced:read", "feather = spaced:read")
    dataset = read(ROWS, name, **options)
    assert column(dataset, "text") == ["one claim", "another claim"]
    assert column(dataset, "label") == ["yes", "no"]


def test_a_named_reader_is_given_a_folder(install):
    install("spaced", "ft = spaced:read")
    assert read_dataset("data", write("corpus/rows", ROWS).parent, format="ft").classes == ("no", "yes")


def test_our_readers_come_first_and_unused_ones_are_not_imported(install):
    install("spaced", "csv = spaced:read", "ft = spaced:read")
    assert column(read("text\none claim\n"), "text") == ["one claim"]
    assert "spaced" not in sys.modules


def test_a_mistyped_format_suggests_an_installed_one(install):
    install("spaced", "fasttext = spaced:read")
    with pytest.raises(InputError, match="Did you mean 'fasttext'"):
        read(ROWS, format="fastext")


def test_a_broken_or_contested_reader_is_named(install):
    install("spaced", "broken = spaced:nothing", "ft = spaced:read")
    install("rival", "ft = rival:read")
    with pytest.raises(InputError, match="spaced:nothing, can't be loaded"):
        read(ROWS, "a.broken")
    with pytest.raises(InputError, match="rival:read, spaced:read"):
        read(ROWS, "a.ft")
