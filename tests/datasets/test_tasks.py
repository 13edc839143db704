import json

import numpy as np
import pyarrow as pa
import pytest

from featurestore.datasets import read_dataset
from featurestore.datasets.tasks import as_numbers, as_sets, join_set, strata
from featurestore.errors import FstoreWarning, InputError
from tests.datasets.files import column, read, reloaded, split_of
from tests.expected import may_warn

SETS = [["joy"], ["anger", "joy"], ["anger"], ["fear", "joy"], ["anger", "deep awe", "fear"], ["deep awe"]]


def labelled(labels, name="label", first=0, **options):
    return read([{"text": f"text {n}", name: label} for n, label in enumerate(labels, first)], **options)


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["3.8", "5", "-0.25", "1e-3", "", "-0.0"], [3.8, 5, -0.25, 0.001, None, 0]),
        (["3,8", "5,0", "0,25", "2,667"], [3.8, 5, 0.25, 2.667]),
        (["3.800", "5.000", "12.125"], [3.8, 5, 12.125]),
        (["1,234.5", "12", "1 000.25"], [1234.5, 12, 1000.25]),
        (["1.234,5", "12", "1\u202f000,25", "1'000,5"], [1234.5, 12, 1000.25, 1000.5]),
        (["$3.50", "-$2.00", "($1.25)", "\u22124.5", "2.5-"], [3.5, -2, -1.25, -4.5, -2.5]),
        (["12.3%", "50 %", "0"], [0.123, 0.5, 0]),
    ],
)
def test_decimals_are_a_regression(cells, numbers):
    dataset = reloaded(labelled(cells))
    assert (dataset.task, dataset.classes) == ("regression", ())
    assert column(dataset, "label") == numbers


def test_words_for_no_number_are_unlabelled_rows():
    with pytest.warns(FstoreWarning, match="'NA', 'nan' in 'label' have no number"):
        assert column(labelled(["0.5", "NA", "nan", "1.5"]), "label") == [0.5, None, None, 1.5]


@pytest.mark.parametrize("write", ["|".join, "; ".join, ",".join, json.dumps, repr, lambda names: str(np.array(names))])
def test_every_way_to_write_a_set_gives_the_same_dataset(write):
    dataset = labelled([write(names[::-1]) for names in SETS])
    assert (dataset.task, dataset.classes) == ("multilabel", ("anger", "deep awe", "fear", "joy"))
    assert column(dataset, "label") == SETS


def test_lists_in_memory_tell_no_label_from_unlabelled():
    dataset = read_dataset("data", pa.table({"text": list("abcd"), "labels": [[3, 10], [], None, [3]]}))
    assert column(dataset, "label") == [["10", "3"], [], None, ["3"]]
    assert sum(map(dataset.labelled, dataset.splits)) == 3


def test_lists_of_zeros_and_ones_name_positions():
    assert column(labelled(["[0, 1, 1]", "[1.0, 0.0, 0.0]", "[0, 0, 0]"]), "label") == [["1", "2"], ["0"], []]


def test_names_in_sets_get_one_spelling_and_keep_their_commas():
    with pytest.warns(FstoreWarning, match="'Joy' as 'joy'"):
        dataset = labelled(["joy|Arts, Culture", "Arts, Culture", "Joy", "awe|joy", "awe, joy"])
    assert dataset.classes == ("Arts, Culture", "awe", "joy")
    more = labelled(["Arts, Culture"], first=9, previous=dataset, append=True)
    assert column(more, "label")[-1] == ["Arts, Culture"]


def test_a_blank_among_joined_names_is_unlabelled_and_says_so():
    with pytest.warns(FstoreWarning, match=r"1 rows have a blank 'label'.*Write \[\]"):
        assert column(labelled(["a|b", "b", "", "a"]), "label")[2] is None


@pytest.mark.parametrize(
    "cells",
    [
        [-1, 0, 1, 1],
        ["1.0", "2.0", "5.0"],
        [*range(77)] * 2,
        [1140, 2583, 10] * 4,
        [f"{n:05}" for n in range(900, 960)],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "crane"],
        ["Yes, definitely", "Yes", "No", "No, never"],
        ["[0, 10]", "(10, 20]", "(20, 30]"],
        ["[deleted]", "[removed]"],
        [1, 2, 3, "other"],
    ],
)
def test_what_only_resembles_numbers_or_sets_stays_classes(cells):
    dataset = labelled(cells)
    assert (dataset.task, set(dataset.classes)) == ("classes", set(map(str, cells)))
    assert "task" not in dataset.describe()


@pytest.mark.parametrize(
    ("cells", "cause", "answer", "first"),
    [
        (range(18, 90), "72 different whole numbers", {"task": "regression"}, 18),
        (["0,27", "27", "3", "0,3"], "one number or two labels", {"task": "multilabel"}, ["0", "27"]),
        (["animal|cat", "animal|dog", "plant|oak"], "several labels or one", {"task": "classes"}, "animal|cat"),
        (["01.1", "01.2", "10.4"], "numbers or codes", {"task": "classes"}, "01.1"),
        (["1,234", "2,500", "3,125"], "could be 1234 or 1.234", {"decimal": "comma"}, 1.234),
        (["1.234", "950", "12.500"], "could be 1.234 or 1234", {"decimal": "comma", "task": "regression"}, 1234),
        ([*(n / 7 for n in range(30)), "high"], "row 31 of .*'high' is no number", {"task": "classes"}, "0.0"),
    ],
)
def test_an_ambiguous_column_asks_and_the_answer_is_remembered(cells, cause, answer, first):
    with pytest.raises(InputError, match=cause):
        labelled(cells)
    dataset = labelled(cells, **answer)
    assert column(dataset, "label")[0] == first
    assert labelled(cells, previous=reloaded(dataset)).digest == dataset.digest


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["1.5", "2.25", "3,5"], "row 3 .* '3,5' has a decimal comma, and '1.5' a point"),
        (["1.5", "2.25", "#DIV/0!"], "row 3 .* '#DIV/0!' is no number"),
        (["1.5", "inf", "2.25"], "row 2 .* 'inf' is no number"),
        ([f"{n} kg" for n in range(30)], "'0 kg' is no number"),
        ([*range(18, 90), "unknown"], "72 different whole numbers"),
        (["12.5%", "40"], "another unit"),
        (["1.5", "1e999"], "too large"),
        (["[0.2, 0.8]", "[0.5, 0.5]"], "holds several numbers"),
        (['[{"name": "a"}]'], "list of lists or objects"),
        (["x" * 201], "over the limit of 200"),
    ],
)
def test_a_bad_label_names_its_cause(cells, cause):
    with pytest.raises(InputError, match=cause):
        labelled(cells)


def test_columns_of_zeros_and_ones_are_labels():
    table = "id,comment,toxic,Threat,грубо\n1,a,1,1,0\n2,b,0,0,0\n3,c,0,0,1.0\n4,d,,,\n"
    dataset = reloaded(read(table))
    assert (dataset.task, list(dataset.inputs)) == ("multilabel", ["comment"])
    assert column(dataset, "label") == [["threat", "toxic"], [], ["грубо"], None]
    two = read(table, label=["toxic", "threat"])
    assert column(read(table, previous=two), "label") == [["threat", "toxic"], [], [], None]
    assert column(read("text,a,b\np,x,\nq,x,x\nr,,\n", label=["a", "b"]), "label") == [["a"], ["a", "b"], []]
    with pytest.raises(InputError, match="must each hold 0 or 1, and 'b' holds '7'"):
        read("text,a,b\np,1,7\n", label=["a", "b"])


def test_one_odd_cell_does_not_hide_the_label_columns():
    table = "text,a,b\n" + "".join(f"t{n},1,{n % 2}\n" for n in range(4))
    assert column(read(table + "u,1.0E+00,\uff11\n"), "label")[-1] == ["a", "b"]
    with pytest.warns(FstoreWarning, match="1 rows have a value in only some"):
        assert column(read(table + "u,n/a,1\n"), "label")[-1] is None
    with pytest.raises(InputError, match="'a' holds '#REF!'"):
        read(table + "u,#REF!,1\n")


def test_one_hot_columns_are_classes_and_scattered_flags_are_no_labels():
    assert column(read("text,cat,dog\np,1,0\nq,0,1\n"), "label") == ["cat", "dog"]
    assert read("text,verified,likes,reply\np,1,20,0\nq,1,31,1\n").classes == ()


def test_an_append_keeps_the_task():
    first = labelled(["0.5", "1.5"])
    assert column(labelled(["2", "3"], first=2, previous=first, append=True), "label") == [0.5, 1.5, 2, 3]
    with pytest.raises(InputError, match="keeps the task, which is regression"):
        labelled(["2"], first=2, previous=first, append=True, task="classes")
    with pytest.warns(FstoreWarning, match="look like regression"):
        assert labelled(["2.5"], first=2, previous=labelled(["1", "2"]), append=True).task == "classes"


@pytest.mark.parametrize(
    ("task", "cells"),
    [("regression", [n / 8 for n in range(60)]), ("multilabel", ["|".join(each) for each in SETS] * 9)],
)
def test_labels_that_were_taken_for_classes_get_their_task_and_no_row_moves(task, cells):
    old = labelled(cells, task="classes")
    description = old.describe()
    del description["task"]  # as format 1 has it
    with pytest.warns(FstoreWarning, match=f"was classes, and is now {task}"):
        new = labelled(cells, previous=type(old)(description, old.table, name="data"))
    assert column(new, "label") == column(labelled(cells), "label")
    assert split_of(new) == split_of(old)
    assert [new.signature("text", split) for split in new.splits] == [
        old.signature("text", each) for each in old.splits
    ]


@may_warn("Read the label")
@pytest.mark.parametrize(("case", "classes"), [("keep", ("Polish", "polish", "x")), ("merge", ("polish", "x"))])
def test_an_append_remembers_the_label_case(case, classes):
    first = reloaded(labelled(["polish", "x"], label_case=case))
    assert labelled(["Polish"] * 3 + ["polish"] * 9, first=2, previous=first, append=True).classes == classes
    assert labelled(["Polish"], first=2, previous=first, append=True).classes == classes


def test_a_regression_is_split_and_sampled_by_quantile_and_its_description_stays_small():
    values = np.random.default_rng(0).lognormal(size=2000)
    edges = np.quantile(values, np.linspace(0, 1, 11))
    dataset = labelled(values)
    assert np.histogram(as_numbers(dataset.rows("test").labels), edges)[0].tolist() == [30] * 10
    assert np.histogram(column(labelled(values, sample=200), "label"), edges)[0].tolist() == [20] * 10
    assert len(json.dumps(dataset.describe())) < 2500


def test_rare_labels_of_sets_reach_every_split():
    random = np.random.default_rng(0)
    sets = [[f"common {n}" for n in range(8) if random.random() < 0.4] for _ in range(600)]
    for row in range(100):
        sets[row].append(f"rare {row % 5}")
    dataset = labelled(map(json.dumps, sets))
    for split, count in {"train": 14, "val": 3, "test": 3}.items():
        assert [dataset.label_counts(split)[f"rare {n}"] for n in range(5)] == [count] * 5


def test_strata_leave_out_unlabelled_rows_and_keep_equal_numbers_together():
    assert strata("classes", ["b", "", "a"]).tolist() == [1, -1, 0]
    assert strata("regression", ["0.0"] * 90 + ["1.0"] * 10 + [""]).tolist() == [0] * 90 + [1] * 10 + [-1]
    labels = [join_set("ba"), join_set("a"), join_set([]), ""]
    assert as_sets(labels) == [("a", "b"), ("a",), (), ()]
    assert strata("multilabel", labels).tolist() == [2, 1, 0, -1]


def test_line_breaks_join_labels():
    assert column(labelled(["\n".join(names) for names in SETS]), "label") == SETS
    assert labelled(["very\ngood", "quite\nbad", "fair"]).task == "classes"


@pytest.mark.parametrize("separator", ["/", " + ", " "])
def test_a_rare_separator_is_asked_about_and_then_splits(separator):
    sets = [["a"], ["b"], ["c"], ["d"], ["a", "b"], ["a", "c"], ["b", "c"], ["b", "d"], ["a", "c", "d"]]
    cells = [separator.join(names) for names in sets]
    with pytest.raises(InputError, match="could be several labels or one"):
        labelled(cells)
    assert column(labelled(cells, task="multilabel"), "label") == sets
    assert labelled([f"{kind}{separator}{number}" for kind in "ab" for number in "xyz"]).task == "classes"


@may_warn("Rows that share a common value of")
@pytest.mark.parametrize(
    ("label", "note"),
    [
        (lambda n: n / 7, lambda n: "rather high" if n > 25 else "rather low"),
        (lambda n: SETS[n % 6], lambda n: f"mainly {SETS[n % 6][0]}"),
    ],
)
def test_a_column_that_restates_a_number_or_a_set_is_no_input(label, note):
    rows = [{"text": f"text {n}", "label": label(n), "note": note(n), "shop": f"shop {n % 5}"} for n in range(60)]
    with pytest.warns(FstoreWarning, match="'note' gives the label away"):
        assert read(rows).roles.text == ("text", "shop")


def test_a_second_label_is_no_input():
    with pytest.warns(FstoreWarning, match="'label2' may give the label away"):
        assert read([{"text": "one", "label1": "joy", "label2": "fear"}], label="label1").roles.text == ("text",)
