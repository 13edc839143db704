import pytest

from featurestore.datasets import Change, compare, read_dataset
from featurestore.errors import FstoreWarning, InputError
from featurestore.util.names import check_name, slug
from tests.datasets.files import column, picture, read, rows_of, write
from tests.expected import may_warn


def test_roles_are_found_by_name_and_by_content():
    write("shots/a.png", picture(0))
    dataset = read(
        ",UID,Set,Category,group_id,Claim,shot,Page OCR,year,link,date,user_id\n"
        "0,a,train,yes,g,Some words,shots\\a.png,More words,2020,https://example.org/a,2020-01-02T10:00:00Z,bob\n"
    )
    roles = dataset.roles
    assert (roles.id, roles.split, roles.label, roles.group) == ("uid", "set", "category", "group_id")
    assert (roles.text, roles.image) == (("claim", "page_ocr"), ("shot",))
    assert dataset.usable("shot", "train") == 1


@may_warn("gives the label away", "may give the label away")
def test_columns_that_give_the_label_away_are_no_inputs_unless_named():
    rows = [
        {"claim": f"claim {n}", "Origin": f"why {n}", "ruling_outline": f"so {n}", "label_text": "x"}
        | {"stamp": ["Pants on fire", "Accurate"][n % 2], "outlet": "ABC"[n % 3], "label": n % 2}
        for n in range(12)
    ]
    assert list(read(rows).inputs) == ["claim", "outlet"]
    assert list(read(rows, text=["Origin", "stamp"]).inputs) == ["origin", "stamp"]


@may_warn("Read the label")
def test_labels_that_differ_in_case_or_spaces_are_one_class():
    labels = [
        "Supported",
        "supported ",
        "ＳＵＰＰＯＲＴＥＤ.",
        "supported",
        "Not  enough",
        "Not enough",
        "Not enough",
        "",
    ]
    first = read([{"text": f"t{n}", "label": label} for n, label in enumerate(labels)])
    assert column(first, "label") == ["supported"] * 4 + ["Not enough"] * 3 + [""]
    assert read("text,label\na,SUPPORTED\n", previous=first).classes == ("supported",)


def test_spellings_of_val_are_one_split():
    dataset = read("text,split\na,dev\nb,valid\nc,Validation\nd,extra\ne, Train\n")
    assert {split: dataset.size(split) for split in dataset.splits} == {"train": 1, "val": 3, "extra": 1}
    assert dataset.splits == ("train", "val", "extra")


def test_content_ids_ignore_position_and_label():
    rows = [{"text": text, "label": label} for text, label in ["ax", "bx", "by", "cy"]]
    ids = {(row["text"], row["label"]): row["id"] for row in rows_of(read(rows))}
    assert len(set(ids.values())) == 4
    assert {(row["text"], row["label"]): row["id"] for row in rows_of(read(rows[::-1]))} == ids
    assert column(read([{"text": "a", "label": "z"}]), "id") == [ids["a", "x"]]


def test_the_next_version_keeps_roles_and_inputs_and_counts_changes():
    options = {"id": "key", "label": "truth", "text": ["a", "b"]}
    first = read("key,truth,a,b,c\n1,x,p,q,r\n2,y,s,t,u\n3,y,v,w,x\n", **options).with_inputs({"both": ["B", "a"]})
    second = read("key,truth,a,b,c,d\n4,x,k,l,m,n\n3,x,v,w,x,n\n2,y,s,t,other,n\n", previous=first)
    assert (second.roles, second.inputs["both"]) == (first.roles, ("b", "a"))
    assert compare(first, second) == Change(added=1, changed=2, removed=1)  # a label, and a kept cell
    with pytest.raises(InputError, match="no column 'b', which the last version used"):
        read("key,truth,a\n1,x,p\n", previous=first)
    assert list(read("key,truth,a\n1,x,p\n", previous=first, text=["a"]).inputs) == ["a"]


def test_a_row_that_moves_to_another_split_has_changed():
    before, after = (read(f"id,split,text\n1,train,a\n2,{split},b\n") for split in ("train", "test"))
    assert compare(before, after) == Change(added=0, changed=1, removed=0)


@pytest.mark.parametrize("id", ["id", ""])
@may_warn("Read the label", "rows are in the dataset already")
def test_append_adds_new_rows_once_and_replaces_none(id):
    first = read("id,text,label\n1,a,x\n2,b,y\n", id=id)
    second = read("text,id,label\nb,2,y\nc,3,X\n", previous=first, append=True)
    assert rows_of(second)[:2] == rows_of(first)
    assert (column(second, "text"), column(second, "label")) == (["a", "b", "c"], ["x", "y", "x"])
    assert read("id,text,label\n3,c,x\n", previous=second, append=True).digest == second.digest
    with pytest.raises(InputError, match="already has another row with the id"):
        read("id,text,label\n1,a,y\n", previous=second, append=True)


def test_append_takes_a_new_split_with_ids_of_its_own():
    first = read("id,split,text\n1,train,a\n")
    second = read_dataset("data", {"test": write("more.csv", "id,text\n1,b\n")}, previous=first, append=True)
    assert [(row["split"], row["id"], row["text"]) for row in rows_of(second)] == [
        ("train", "1", "a"),
        ("test", "1", "b"),
    ]


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("id,text\n1,a\n2,b\n1,c\n", {}, "Duplicate id '1': row 1 of table.csv and row 3 of"),
        ("id,text\n1,a\n ,b\n", {}, "row 2: 'id' is empty"),
        (f"id,text\n{'x' * 501},a\n", {}, "the id is over the limit"),
        ("split,text\ntrain,a\n,b\n", {}, "row 2: 'split' is empty"),
        ("split,text\n../x,a\n", {}, "can't be the split's name"),
        ("id,text\n1,\n2,  \n", {}, "No usable rows"),
        ("id,score\n1,0.5\n", {}, "no text or image column"),
        ("text,image\na,gone.jpg\n", {}, "Every image in 'image' is missing"),
        ("text,class,target\na,b,c\n", {}, "'class' or 'target'.*label=COLUMN"),
        ("text,label\na,b\n", {"label": "lable"}, "no column 'lable'. Did you mean 'label'"),
        ("text,label\na,b\n", {"label": "label", "text": ["label"]}, "another role"),
        ("text\na\n", {"format": "mocheq"}, "Did you mean 'mocheg'"),
        ("text\na\n", {"encoding": "nope"}, "no encoding 'nope'"),
    ],
)
def test_an_unusable_table_names_its_cause(content, options, cause):
    with pytest.raises(InputError, match=cause):
        read(content, **options)


@pytest.mark.parametrize("name", ["../x", "a/b", "", ".", "zarr.json", "Upper", "a\n", "_fstore", "x" * 200])
def test_unsafe_names_are_refused(name):
    with pytest.raises(InputError, match="can't be the dataset's name"):
        check_name("dataset", name)


def test_slugs_are_names_and_keep_other_scripts_apart():
    assert [slug(text) for text in ("Org/Model-1.5", " Claim  OCR ", "Légende")] == [
        "org-model-1.5",
        "claim_ocr",
        "legende",
    ]
    assert len({check_name("input", slug(text)) for text in ("文本", "标题", "текст")}) == 3


@may_warn("so its rows have none")
def test_appending_unlabelled_rows_keeps_the_roles():
    first = read("fold,text,truth\ntrain,a,x\n", split="fold", label="truth")
    second = read_dataset("data", {"test": write("more.csv", "text\nb\n")}, previous=first, append=True)
    assert (second.roles, column(second, "label")) == (first.roles, ["x", ""])


def test_files_with_and_without_a_split_are_not_mixed():
    with pytest.raises(InputError, match=r"as in train=a\.csv"):
        read_dataset("data", {"": write("a.csv", "text\na\n"), "test": write("b.csv", "text\nb\n")})


def with_column(name, cells):
    return {"sentence": [f"row {n}" for n in range(12)], name: [cells[n % len(cells)] for n in range(12)]}


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("clip", ["clips/0_jackson_1.wav", "C:\\My clips\\one two.MP4", "seven.flac"], "file names"),
        ("scan", ["sub-01/anat.mgz", "/data/sub-02"], "file names"),
        ("file_name", ["three_theo", "four_theo"], "file names"),
        ("document", ["spam/a.pdf", "ham/b.pdf"], "file names"),
        ("audio", [{"bytes": b"RIFF\0\0\0\0WAVE", "path": "a.wav"}], "files that are not images"),
        ("seen", ["1 Mar 2024", "March 3rd, 2024", "01-Mar-24"], "dates"),
        ("seen", ["Mon Apr 06 22:19:45 PDT 2009", "3/1/2024 4:05 PM"], "dates"),
        ("seen", ["1. März 2024", "2024年3月1日"], "dates"),
        ("votes", [["neutral", "entailment"], ["neutral"], []], "lists"),
        ("votes", ["['joy', 'anger']", "[joy, fear]", "('a', 'b')"], "lists"),
        ("spans", [{"start": 1, "kind": "person"}], "lists"),
        ("moods", ["joy|anger", "anger", "anger; deep fear", "joy"], "lists"),
        ("evidence", ['[[12, "Page_name", 0]]'], "lists"),
    ],
)
def test_a_column_that_is_not_text_is_no_input(name, cells, kind):
    with pytest.warns(FstoreWarning, match=f"{name!r} holds {kind}"):
        assert list(read_dataset("data", with_column(name, cells)).inputs) == ["sentence"]
    if name != "audio":
        assert list(read_dataset("data", with_column(name, cells), text=name).inputs) == [name]


@pytest.mark.parametrize(
    "cells",
    [
        ["[Serious] What now? [OC]", "[removed] by a moderator"],
        ["[deleted]", "[deleted]", "a real comment"],
        ["On 1 Mar 2024 it rained", "May I have 2"],
        ["bbc.co.uk", "Node.js"],
        ["and/or", "AC/DC"],
        ["Paris, France", "Lyon, France"],
        ["I could not open the file that you call report.pdf"],
    ],
)
@may_warn("Rows that share a common value of")
def test_text_that_resembles_those_is_an_input(cells):
    assert "body" in read_dataset("data", with_column("body", cells)).inputs


@may_warn("Rows that share a common value of")
def test_evidence_may_be_a_list_of_sentences():
    assert "evidence" in read_dataset("data", with_column("evidence", [["It was so.", "It still is."]])).inputs


@may_warn("gives the label away")
def test_a_label_named_later_finds_the_column_that_gives_it_away():
    rows = [{"text": f"t{n}", "stamp": ["wrong", "right"][n % 2], "stars": n % 2} for n in range(12)]
    assert list(read(rows, previous=read(rows), label="stars").inputs) == ["text"]
    assert list(read(rows, previous=read(rows), text="text").inputs) == ["text"]
