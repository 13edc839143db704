"""Which spellings of a label are one class."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from featurestore.datasets.dataset import Dataset
from featurestore.datasets.roles import Roles
from featurestore.datasets.splits.placements import Placements
from featurestore.datasets.table import Table, factorize
from featurestore.errors import DamagedError, InputError, warn

CASES = ("keep", "merge")
_WHOLE_NUMBER = re.compile(r"\A([+-]?\d+)\.0+\Z")  # pandas writes 1.0 for 1 in a column with blanks
# Joiners are spelling in Persian, Indic scripts and emoji, and tag characters tell flags apart.
_MEANINGFUL = re.compile("(?<=[^\0-\x7f])[\u200c\u200d](?=[^\0-\x7f])|[\U000e0020-\U000e007f]")
_STRAY_ROWS = 2
_STRAY_SHARE = 0.1
_ALPHABET = 3  # letters

# By the label in lower case: the rows of each of its cases.
Uses = dict[str, Counter[str]]


def with_one_spelling(table: Table, roles: Roles, previous: Dataset | None, case: str | None, append: bool) -> Table:
    """Make one class of labels that differ in spaces, a full stop, .0 or stray case, spelt as before or as most often.

    `case` is "keep" or "merge". Without it, the table must show whether case tells classes apart.
    """
    spellings, codes = factorize(table.column("label"))
    counts = np.bincount(codes).tolist()
    earlier = previous.classes if previous else ()
    keep_case = case == "keep" if case else _case_matters(table, roles, previous, append)
    key = _tidied if keep_case else _folded
    by_use = [spelling for _, spelling in sorted(zip(counts, spellings, strict=True))]
    chosen = {key(spelling): spelling for spelling in (*by_use, *earlier)}
    classes = [chosen[key(spelling)] for spelling in spellings]
    merged = [(typed, kept) for typed, kept in zip(spellings, classes, strict=True) if typed != kept]
    if not merged:
        return table
    message = f"Read the label {_listed([f'{typed!r} as {kept!r}' for typed, kept in merged])}."
    if not case and any(_tidied(typed) != _tidied(kept) for typed, kept in merged):
        message += " If case tells classes apart, give --label-case keep."
    warn(message)
    return table.replacing({"label": pa.array(classes, pa.string()).take(codes)})


def _tidied(label: str) -> str:
    """A label without the differences that never matter."""
    meaningful = {match.start() for match in _MEANINGFUL.finditer(label)}
    visible = (letter for at, letter in enumerate(label) if at in meaningful or unicodedata.category(letter) != "Cf")
    plain = " ".join(unicodedata.normalize("NFKC", "".join(visible)).split()).removesuffix(".")
    return _WHOLE_NUMBER.sub(r"\1", plain) or label


def _folded(label: str) -> str:
    return unicodedata.normalize("NFKC", _tidied(label).casefold())


def _case_matters(table: Table, roles: Roles, previous: Dataset | None, append: bool) -> bool:
    """Whether labels that differ only in case are different classes. Where the table leaves that open, it asks."""
    if previous and len(set(map(_folded, previous.classes))) < len(previous.classes):
        return True
    labels = table.column("label")
    uses = _uses(_counts(labels))
    if previous and append:
        # Words may be capitalised otherwise in another file, but a file of small letters may bring new classes.
        for split in previous.splits:
            for label, cases in _uses(previous.label_counts(split)).items():
                if len(label) == 1:
                    uses[label] += cases
    contested = {label: cases for label, cases in uses.items() if _is_contested(cases)}
    if not contested or (previous and _merged_before(table, roles, previous, contested)):
        return False
    letters = [cases for label, cases in contested.items() if len(label) == 1]
    if not letters and (_is_habit(uses) or not _meet_in_a_split(table)):
        return False
    pairs = _listed([" and ".join(map(repr, cases)) for cases in contested.values()])
    if len(uses) == 1 or sum(2 * min(cases.values()) >= max(cases.values()) for cases in letters) >= _ALPHABET:
        warn(f"The labels {pairs} are different classes. If case means nothing, give --label-case merge.")
        return True
    raise InputError(
        f"The labels {pairs} differ only in case, and each is common.\n"
        "Give --label-case keep if they are different classes, or --label-case merge if they are not."
    )


def _counts(labels: pa.Array) -> dict[str, int]:
    spellings, codes = factorize(labels)
    return dict(zip(spellings, np.bincount(codes).tolist(), strict=True))


def _uses(counts: dict[str, int]) -> Uses:
    uses: Uses = defaultdict(Counter)
    for spelling, count in counts.items():
        if spelling:
            uses[_folded(spelling)][_tidied(spelling)] += count
    return uses


def _is_contested(cases: Counter[str]) -> bool:
    """Whether a label's second case is too common to be a slip."""
    counts = sorted(cases.values(), reverse=True)
    return len(counts) > 1 and counts[1] > max(_STRAY_ROWS, _STRAY_SHARE * counts[0])


def _is_habit(uses: Uses) -> bool:
    """Whether most labels come in several cases, as when people type Yes, yes, No and no."""
    varied = sum(len(cases) > 1 for cases in uses.values())
    return varied > max(1, len(uses) / 2)


def _meet_in_a_split(table: Table) -> bool:
    """Whether one split has a label in two common cases. Otherwise each file has its own way to write it."""
    splits, codes = factorize(table.column("split"))
    by_split = (_uses(_counts(table.column("label").filter(codes == code))) for code in range(len(splits)))
    return any(_is_contested(cases) for uses in by_split for cases in uses.values())


def _merged_before(table: Table, roles: Roles, previous: Dataset, contested: Uses) -> bool:
    """Whether the last version had some of these rows, with their labels in the other case."""
    with suppress(DamagedError):
        old_rows = Placements.of(table, roles).positions_in(Placements.of(previous.table, previous.roles))
        known = np.flatnonzero(old_rows >= 0)
        now = table.column("label").take(known).to_pylist()
        before = previous.table.column("label").take(old_rows[known]).to_pylist()
        return any(
            _folded(typed) in contested and _folded(typed) == _folded(kept) and _tidied(typed) != _tidied(kept)
            for typed, kept in set(zip(now, before, strict=True))
        )
    return False


def _listed(items: Sequence[str]) -> str:
    shown = ", ".join(items[:5])
    return f"{shown}, and more" if len(items) > 5 else shown
