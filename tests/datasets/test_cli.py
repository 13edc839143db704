import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.datasets.files import write


def test_add_list_and_show(cli):
    write("a.csv", "id,claim,label\n1,first \x1b[2J claim,yes\n2,second,no\n")
    write("b.csv", "id,claim,label\n1,third,yes\n")
    assert "holds no dataset" in cli("dataset", "list")
    assert "claims v1: 3 rows added, 0 changed, 0 removed." in cli(
        "dataset", "add", "claims", "train=a.csv", "dev=b.csv"
    )
    assert "claims v1: unchanged." in cli("dataset", "add", "claims", "train=a.csv", "dev=b.csv")
    added = cli("dataset", "add", "claims", "test=b.csv", "--append", "--json")
    assert (added["version"], added["added"], added["splits"]) == (2, 1, {"train": 2, "val": 1, "test": 1})
    assert [(one["name"], one["rows"]) for one in cli("dataset", "list", "--json")] == [("claims", 4)]
    assert "train 2, val 1, test 1" in cli("dataset", "list")
    assert cli("dataset", "show", "claims@v1", "--json")["labels"] == {"train": {"no": 1, "yes": 1}, "val": {"yes": 1}}
    shown = cli("dataset", "show")
    assert "second" in shown and "\x1b" not in shown


def test_flags_reach_the_reader(cli):
    write("a=b.txt", 'Title\nkey:truth:words:more\n1:x:"café" now:b\n'.encode("cp1252"))
    flags = ["--separator", ":", "--encoding", "cp1252", "--header-row", 2, "--no-quotes"]
    cli("dataset", "add", "a", "a=b.txt", *flags, "--id", "key", "--label", "truth", "--text", "words")
    (row,) = cli("dataset", "show", "a", "--json")["first_rows"]
    assert row == {"split": "train", "id": "1", "label": "x", "words": '"café" now'}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["a", "absent.csv"], "no file or folder 'absent.csv'"),
        (["a", "a.csv", "--text", "clam"], "Did you mean 'claim'"),
        (["../a", "a.csv"], "can't be the dataset's name"),
        (["a", "../x=a.csv"], "can't be the split's name"),
    ],
)
def test_a_mistake_is_short_and_leaves_no_store(cli, words, cause):
    write("a.csv", "id,claim\n1,first\n")
    output = cli("dataset", "add", *words, fails=True)
    assert cause in output and len(output.splitlines()) <= 2
    assert not Path("store").exists()


def test_labels_reach_the_terminal_whole_or_escaped(cli):
    persian = "می\u200cرود"
    write("a.csv", f"text,label\na,{persian}\nb,é偽\n")
    assert persian in cli("dataset", "add", "a", "a.csv", "--label-case", "keep", "--resplit")
    command = [sys.executable, "-m", "featurestore", "dataset", "show"]
    shown = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True, check=True)
    assert "é\\u507d" in shown.stdout.decode("cp1252")
