import pytest

from featurestore.datasets import read_dataset
from featurestore.errors import FstoreWarning
from tests.datasets.files import column, picture, read, write
from tests.expected import may_warn


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("text,label\na,yes\nb,yes\nc,yes.\n", "'yes.' as 'yes'"),
        ("text,label,n\na,x,2\nb,y,3\nTotal,,5\n", "line 4 is a row of totals"),
        ("A title\ntext,label\na,yes\n", "what stands above it is skipped"),
        ("text,label\na,x\ntext,label\nb,y\ntext,label\n", "line 3 repeats the header"),
        ("text,label,explanation\na,yes,because\n", "'explanation' may give the label away"),
    ],
)
@may_warn("and what stands above it is skipped")
def test_a_change_to_the_table_is_one_warning_at_the_callers_line(content, said):
    with pytest.warns(FstoreWarning, match=said) as caught:
        read_dataset("data", write("a.csv", content))
    assert [each.filename for each in caught] == [__file__]


def test_files_and_rows_that_are_passed_over_are_warnings():
    write("photos/cat/a.png", picture(0))
    write("photos/cat/b.wav", b"RIFF")
    with pytest.warns(FstoreWarning, match="cat/b.wav"):
        read_dataset("data", "photos")
    with pytest.warns(FstoreWarning, match="in the dataset already"):
        read("text\na\nb\n", previous=read("text\na\n"), append=True)


@may_warn("is a row of totals")
def test_only_a_last_row_with_sums_and_gaps_is_a_total():
    assert column(read("text,label,n\nTotal,,2\nb,y,3\nTotal,,5\n\n"), "text") == ["Total", "b"]
    assert column(read("text,label\nb,0\nTotal,1\n"), "text") == ["b", "Total"]


def test_a_clean_table_gives_no_warning(recwarn):
    read("id,text,label,year\n1,a,x,2020\n2,b,y,2021\n")
    assert not recwarn
