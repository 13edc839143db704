"""Which spellings of a label are one class."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from featurestore.datasets.labels.cells import listed
from featurestore.errors import InputError, warn

CASES = ("keep", "merge")
_WHOLE_NUMBER = re.compile(r"\A([+-]?\d+)\.0+\Z")  # pandas writes 1.0 for 1 in a column with blanks
# Joiners are spelling in Persian, Indic scripts and emoji, and tag characters tell flags apart.
_MEANINGFUL = re.compile("(?<=[^\0-\x7f])[\u200c\u200d](?=[^\0-\x7f])|[\U000e0020-\U000e007f]")
_STRAY_ROWS = 2
_STRAY_SHARE = 0.1
_ALPHABET = 3  # letters

# By the label in lower case: the rows of each of its cases.
Uses = dict[str, Counter[str]]


@dataclass(frozen=True)
class Earlier:
    """What the last version says about spellings."""

    classes: Sequence[str] = ()
    counts: Sequence[Mapping[str, int]] = ()  # by split, of the rows that the new ones are appended to
    labels_then: Callable[[], set[tuple[str, str]]] = set  # old rows' labels: as typed now, and as stored then


def one_spelling(by_split: Sequence[Mapping[str, int]], case: str | None, earlier: Earlier) -> dict[str, str]:
    """The class of each spelling, given each one's rows by split.

    Labels that differ in spaces, a full stop, .0 or stray case are one class, spelt as before or as most often.
    `case` is "keep" or "merge". Without it, the table must show whether case tells classes apart.
    """
    counts = Counter[str]()
    for split_counts in by_split:
        counts.update(split_counts)
    keep_case = case == "keep" if case else _case_matters(counts, by_split, earlier)
    key = _tidied if keep_case else folded
    by_use = sorted(counts, key=lambda spelling: (counts[spelling], spelling))
    chosen = {key(spelling): spelling for spelling in (*by_use, *earlier.classes)}
    classes = {spelling: chosen[key(spelling)] for spelling in counts}
    if merged := [(typed, kept) for typed, kept in classes.items() if typed != kept]:
        message = f"Read the label {listed([f'{typed!r} as {kept!r}' for typed, kept in merged])}."
        if not case and any(_tidied(typed) != _tidied(kept) for typed, kept in merged):
            message += " If case tells classes apart, give --label-case keep."
        warn(message)
    return classes


def _tidied(label: str) -> str:
    """A label without the differences that never matter."""
    meaningful = {match.start() for match in _MEANINGFUL.finditer(label)}
    visible = (letter for at, letter in enumerate(label) if at in meaningful or unicodedata.category(letter) != "Cf")
    plain = " ".join(unicodedata.normalize("NFKC", "".join(visible)).split()).removesuffix(".")
    return _WHOLE_NUMBER.sub(r"\1", plain) or label


def folded(label: str) -> str:
    """A label without those differences, and without case."""
    return unicodedata.normalize("NFKC", _tidied(label).casefold())


def _case_matters(counts: Mapping[str, int], by_split: Sequence[Mapping[str, int]], earlier: Earlier) -> bool:
    """Whether labels that differ only in case are different classes. Where the table leaves that open, it asks."""
    if len(set(map(folded, earlier.classes))) < len(earlier.classes):
        return True
    uses = _uses(counts)
    # Words may be capitalised otherwise in another file, but a file of small letters may bring new classes.
    for old_counts in earlier.counts:
        for label, cases in _uses(old_counts).items():
            if len(label) == 1:
                uses[label] += cases
    contested = {label: cases for label, cases in uses.items() if _is_contested(cases)}
    if not contested or _merged_before(earlier, contested):
        return False
    letters = [cases for label, cases in contested.items() if len(label) == 1]
    if not letters and (_is_habit(uses) or not _meet_in_a_split(by_split)):
        return False
    pairs = listed([" and ".join(map(repr, cases)) for cases in contested.values()])
    if len(uses) == 1 or sum(2 * min(cases.values()) >= max(cases.values()) for cases in letters) >= _ALPHABET:
        warn(f"The labels {pairs} are different classes. If case means nothing, give --label-case merge.")
        return True
    raise InputError(
        f"The labels {pairs} differ only in case, and each is common.\n"
        "Give --label-case keep if they are different classes, or --label-case merge if they are not."
    )


def _uses(counts: Mapping[str, int]) -> Uses:
    uses: Uses = defaultdict(Counter)
    for spelling, count in counts.items():
        if spelling:
            uses[folded(spelling)][_tidied(spelling)] += count
    return uses


def _is_contested(cases: Counter[str]) -> bool:
    """Whether a label's second case is too common to be a slip."""
    counts = sorted(cases.values(), reverse=True)
    return len(counts) > 1 and counts[1] > max(_STRAY_ROWS, _STRAY_SHARE * counts[0])


def _is_habit(uses: Uses) -> bool:
    """Whether most labels come in several cases, as when people type Yes, yes, No and no."""
    varied = sum(len(cases) > 1 for cases in uses.values())
    return varied > max(1, len(uses) / 2)


def _meet_in_a_split(by_split: Sequence[Mapping[str, int]]) -> bool:
    """Whether one split has a label in two common cases. Otherwise each file has its own way to write it."""
    return any(_is_contested(cases) for counts in by_split for cases in _uses(counts).values())


def _merged_before(earlier: Earlier, contested: Uses) -> bool:
    """Whether the last version had some of these rows, with their labels in the other case."""
    return any(
        folded(typed) in contested and folded(typed) == folded(kept) and _tidied(typed) != _tidied(kept)
        for typed, kept in earlier.labels_then()
    )
