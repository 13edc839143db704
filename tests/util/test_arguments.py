from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import pytest

from featurestore.errors import InputError, for_reader, on_command_line, reason_of
from featurestore.util.arguments import public
from featurestore.util.schema import parse


@public
def fit(
    store, *setups: str, metric: Literal["cosine"] | None = None, views: Sequence[Literal["mean"]] = (), name: str = ""
):
    return setups


def test_a_list_stands_for_several_arguments():
    assert fit("store", ["a", "b"], "c", metric="cosine", name="any") == ("a", "b", "c")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (dict(metrc="cosine"), "no keyword 'metrc'. Did you mean 'metric'"),
        (dict(metric="cosin"), "Unknown metric 'cosin'. Did you mean 'cosine'"),
        (dict(views=["mean", "max"]), "Unknown views 'max'"),
        (dict(setups=["a"]), "by position"),
    ],
)
def test_a_slip_is_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        fit("store", **keywords)


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("Lower --max-tokens, or use --precision nf4.", 'Lower `max_tokens`, or use precision="nf4".'),
        ("It can't. Pass --force or --no-quotes; it won't.", "It can't. Pass force=True or quotes=False; it won't."),
        ("Store it with --as NAME (--workers 2).", "Store it with name=NAME (workers=2)."),
        ("The label 'a --force' is new. Run `fstore gc --parts`.", None),
    ],
)
def test_python_reads_keywords_and_the_command_line_flags(written, read):
    assert str(InputError(written)) == for_reader(written) == (read or written)
    with on_command_line():
        assert str(InputError(written)) == written


@pytest.mark.parametrize(
    ("said", "reason"),
    [
        ("No such file.\nTry again.", "No such file"),
        ("It requires the library but\nit was not found.\n\nMore.", "It requires the library but it was not found"),
        ("Errors in loading:\n\tSize mismatch", "Errors in loading: Size mismatch"),
    ],
)
def test_a_librarys_message_is_not_cut_in_mid_sentence(said, reason):
    assert reason_of(RuntimeError(said)) == reason


@dataclass
class Range:
    most: int


@dataclass
class Plan:
    ranges: list[Range] = field(default_factory=list)
    rate: float | None = None


def test_tables_are_parsed_and_their_mistakes_located():
    assert parse(Plan, {"ranges": [{"most": 2}], "rate": 1}) == Plan([Range(2)], 1.0)
    with pytest.raises(InputError, match=r"ranges: Unknown key 'mots'. Did you mean 'most'"):
        parse(Plan, {"ranges": [{"mots": 2}]})
    with pytest.raises(InputError, match="rate: Expected float, got str"):
        parse(Plan, {"rate": "fast"})
