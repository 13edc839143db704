"""A setup's text, parsed: terms joined by `+`, each a feature, a pair `A~B`, or a column `table:COL`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from featurestore.errors import InputError
from featurestore.store import FeatureName, parse_feature

TABLE = "table"


@dataclass(frozen=True)
class Pair:
    """Two features of one space, to be compared."""

    first: FeatureName
    second: FeatureName

    def __str__(self) -> str:
        return f"{self.first}~{self.second}"


@dataclass(frozen=True)
class Column:
    """A column of the table, as a feature."""

    name: str

    def __str__(self) -> str:
        return f"{TABLE}:{self.name}"


Term = FeatureName | Pair | Column


def parse_terms(text: str, stored: Collection[str] = ()) -> list[Term]:
    """The terms of a setup. `stored` has the inputs of a stored model that is itself called "table"."""
    if not isinstance(text, str):
        raise InputError(f"A setup is text such as 'model:claim+model:image', not {text!r}.")
    return [_term(part.strip(), stored) for part in text.split("+")]


def parse_setup(text: str) -> list[FeatureName]:
    """The stored features that a setup reads."""
    return features_of(parse_terms(text))


def features_of(terms: Sequence[Term]) -> list[FeatureName]:
    """The stored features that some terms read, in the order in which they are joined."""
    features = []
    for term in terms:
        if isinstance(term, Pair):
            features += [term.first, term.second]
        elif isinstance(term, FeatureName):
            features.append(term)
    only_joined = all(isinstance(term, FeatureName) for term in terms)
    return features if only_joined else list(dict.fromkeys(features))


def _term(text: str, stored: Collection[str]) -> Term:
    sides = [_side(side.strip(), stored) for side in text.split("~")]
    if len(sides) == 1:
        return sides[0]
    if len(sides) > 2:
        raise InputError(f"`~` compares two features, and {text!r} has {len(sides)}. Join pairs, as in A~B+A~C.")
    first, second = sides
    if isinstance(first, Column) or isinstance(second, Column):
        raise InputError(f"`~` compares vectors, and {text!r} names a column of the table. Join that with `+`.")
    if first == second:
        raise InputError(f"{text!r} compares a feature with itself. Name two, as in minilm:claim~minilm:evidence.")
    return Pair(first, second)


def _side(text: str, stored: Collection[str]) -> FeatureName | Column:
    model, _, rest = text.partition(":")
    if model == TABLE and rest and rest.replace("@", ":").partition(":")[0] not in stored:
        return Column(rest.strip())
    return parse_feature(text)
