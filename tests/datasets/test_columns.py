import pickle

import pytest

from featurestore.datasets import Change, compare, other_changes, read_dataset
from featurestore.errors import FstoreWarning, InputError, NotFoundError
from tests.datasets.files import read, reloaded, saved

TABLE = """id,split,text,label,Coarse Label,year,stars,moods
a,train,one,gala,apple,2020,1.50,joy|awe
b,train,two,navel,orange,2021,2.5,awe
c,train,three,fuji,apple,,3,joy
d,test,four,gala,apple,2021,4.25,awe|joy
"""


@pytest.fixture
def fruit():
    return reloaded(read(TABLE, text="text"))


def test_every_column_is_kept_as_typed_and_none_becomes_an_input(fruit):
    assert fruit.column_names == ("id", "split", "label", "text", "coarse_label", "year", "stars", "moods")
    assert list(fruit.inputs) == ["text"]
    assert fruit.column("Coarse Label", "train").tolist() == ["apple", "orange", "apple"]
    assert fruit.column("year", "train").tolist() == ["2020", "2021", ""]
    assert [fruit.column(name, "test")[0] for name in ("id", "split", "label", "text")] == ["d", "test", "gala", "four"]
    assert fruit.cells("test", [0]) == [{"text": "four"}]
    with pytest.raises(NotFoundError, match=r"no column 'yaer'\. Did you mean 'year'"):
        fruit.column("yaer", "train")


@pytest.mark.parametrize(
    ("target", "task", "found", "labels"),
    [
        ("Coarse Label", None, "classes", ["apple", "orange", "apple"]),
        ("stars", None, "regression", ["1.5", "2.5", "3.0"]),
        ("moods", None, "multilabel", ['["awe","joy"]', '["awe"]', '["joy"]']),
        ("year", "regression", "regression", ["2020.0", "2021.0", ""]),
    ],
)
def test_another_column_can_be_the_target(fruit, target, task, found, labels):
    other = fruit.with_target(target, task)
    assert (other.task, other.rows("train").labels.tolist()) == (found, labels)
    assert (other.target, other.version) == (fruit.column_name(target), fruit.version)
    assert other.signature("text", "train") == fruit.signature("text", "train")
    assert other.column("label", "train").tolist() == fruit.rows("train").labels.tolist() == ["gala", "navel", "fuji"]
    assert other.with_target("label") is fruit.with_target(None) is fruit


def test_the_task_alone_can_change():
    numbers = read("text,split,label\na,train,1\nb,train,2\n").with_target(None, "regression")
    assert (numbers.target, numbers.rows("train").labels.tolist()) == (None, ["1.0", "2.0"])
    assert pickle.loads(pickle.dumps(numbers)).task == "regression"
    assert read("text,label\na,1.0\nb,2.5\n").with_target(None, "classes").classes == ("1", "2.5")
    with pytest.raises(InputError, match="'label', at the id 'a': the label 'gala' is no number"):
        read(TABLE, text="text").with_target(None, "regression")


@pytest.mark.parametrize(
    ("where", "ids"),
    [
        ("Coarse Label=apple", "ac"),
        (["year=2020", "year = 2021"], "ab"),
        (["coarse_label=Apple", "year=2020", "year=2021"], "a"),
        ({"year": [2020, None], "label": "fuji"}, "c"),
        ("year=", "c"),
        ({"stars": 1.5}, "a"),
        ("split=testing", ""),
        (None, "abc"),
    ],
)
def test_conditions_choose_rows(fruit, where, ids):
    assert "".join(fruit.rows("train").ids[fruit.matches(where, "train")]) == ids


def test_a_condition_on_a_set_finds_each_label():
    assert read(TABLE, text="text", label="moods").matches("moods=joy", "train").tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("where", "cause"),
    [("label=gaal", "No row has 'gaal'.*Did you mean 'gala'"), ("year", "no condition"), ("year>=3", "no condition")],
)
def test_a_bad_condition_names_its_cause(fruit, where, cause):
    with pytest.raises((InputError, NotFoundError), match=cause):
        fruit.matches(where, "train")


def test_a_dropped_column_is_never_stored_also_in_later_versions():
    table = "text,email\na,someone@example.org\n"
    first = read(table, drop="Email")
    later = read(table + "b,other@example.org\n", previous=reloaded(first))
    assert "email" not in later.column_names
    assert b"example.org" not in saved(first) + saved(later)
    assert "email" in read(table, previous=first, drop="").column_names


def test_files_bytes_and_unnamed_columns_are_not_kept():
    with pytest.warns(FstoreWarning, match="not images"):
        dataset = read_dataset("data", {"Unnamed: 0": [0], "text": ["a"], "audio": [b"RIFF\0\0"], "n": [4]})
    assert dataset.roles.kept == ("n",)


def test_a_column_that_gives_the_label_away_is_kept_and_adding_again_changes_nothing():
    rows = [{"text": f"t{n}", "stamp": ["wrong ", "right"][n % 2], "label": n % 2, "n": n} for n in range(12)]
    with pytest.warns(FstoreWarning, match="gives the label away"):
        first = reloaded(read(rows))
    assert first.with_target("stamp").classes == ("right", "wrong")
    assert read(rows, previous=first).digest == first.digest


def test_an_append_keeps_the_columns_of_both_tables():
    first = read("split,text,a\ntrain,x,1\n")
    with pytest.warns(FstoreWarning, match="old rows have no b"):
        both = reloaded(read("split,text,b\ntrain,y,2\n", previous=first, append=True))
    assert [both.column(name, "train").tolist() for name in "ab"] == [["1", ""], ["", "2"]]
    assert (compare(first, both), other_changes(first, both)) == (Change(1, 0, 0), ["column b added"])
