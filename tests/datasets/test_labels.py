import pytest

from featurestore.errors import FstoreWarning, InputError
from tests.datasets.files import read
from tests.expected import may_warn


def labelled(labels, start=0):
    return [{"text": f"text {n}", "label": label} for n, label in enumerate(labels, start)]


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ("AaBbCc" * 5, "ABCabc"),
        ("AaBbCc" * 5 + "D" * 20 + "d", "ABCDabcd"),
        ("Aa" * 5, "Aa"),
        ("AB" * 40 + "aaab", "AB"),
        (["Yes", "Yes", "yes", "No", "No", "no"] * 5, ["No", "Yes"]),
        (["Polish"] * 40 + ["polish"] * 3 + ["wax"], ["Polish", "wax"]),
    ],
)
@may_warn("Read the label", "are different classes")
def test_case_tells_classes_apart_where_the_table_plainly_uses_it(labels, classes):
    with pytest.warns(FstoreWarning, match="label_case="):
        assert read(labelled(labels)).classes == tuple(classes)


@pytest.mark.parametrize("labels", ["YyNn" * 5, "AAAaBBBbCCCc" * 5, ["Polish", "polish", "wax"] * 5])
@pytest.mark.parametrize("case", ["keep", "merge"])
@may_warn("Read the label")
def test_an_unclear_case_is_asked_about_once(labels, case):
    with pytest.raises(InputError, match=r'label_case="keep".*label_case="merge"'):
        read(labelled(labels))
    first = read(labelled(labels), label_case=case)
    assert len(first.classes) == len(set(labels if case == "keep" else map(str.lower, labels)))
    assert read(labelled(labels), previous=first).digest == first.digest


@may_warn("Read the label")
def test_a_word_may_have_another_case_in_another_split():
    rows = [row | {"split": "train"} for row in labelled(["Spam", "ham"] * 6)]
    rows += [row | {"split": "test"} for row in labelled(["spam", "ham"] * 5, start=12)]
    assert read(rows).classes == ("Spam", "ham")


@may_warn("are different classes")
def test_appended_small_letters_are_new_classes():
    assert len(read(labelled("abc" * 5, start=15), previous=read(labelled("ABC" * 5)), append=True).classes) == 6


@may_warn("Read the label")
def test_joiners_are_spelling_between_letters_and_stray_elsewhere():
    england, wales = (
        "🏴" + "".join(chr(0xE0000 + ord(letter)) for letter in f"{code}\x7f") for code in ("gbeng", "gbwls")
    )
    distinct = ["نامه\u200cای", "نامهای", "👩\u200d💻", "👩💻", england, wales, "yes"]
    assert set(read(labelled([*distinct, "yes", "y\u200des", "yes\u200b"])).classes) == set(distinct)
