"""How labels are put to a model, and which label a reply names."""

import re
from collections.abc import Mapping, Sequence

from featurestore.errors import InputError, suggest

SUPPORTED = "supported"
REFUTED = "refuted"
UNKNOWN = "not enough info"
VERDICTS = (SUPPORTED, REFUTED, UNKNOWN)
SYNONYMS = {
    **dict.fromkeys(("supported", "supports", "support"), SUPPORTED),
    **dict.fromkeys(("refuted", "refutes", "refute"), REFUTED),
    **dict.fromkeys(("not enough info", "not enough information", "nei", "neutral"), UNKNOWN),
}
_NEGATED = re.compile(r"(\b(not|no|never|neither|nor|cannot|without)|n['’]t)\b([^\w.,;:!?\n]+\w+){0,3}[^\w.,;:!?\n]*$")


def wordings_for(classes: Sequence[str], given: Mapping[str, str], prompt: str | None) -> dict[str, str]:
    """Each label's wording: as given; else as the user's prompt spells it; else a fact-checking verdict, or itself."""
    if unknown := [label for label in given if label not in classes]:
        raise InputError(f"The dataset has no label {unknown[0]!r}. {suggest(unknown[0], classes)}")
    verdicts = [SYNONYMS.get(_plain(label)) for label in classes if label not in given]
    checks_facts = None not in verdicts and len(set(verdicts)) == len(verdicts)
    found = {}
    for label in classes:
        usual = SYNONYMS.get(_plain(label), "") if checks_facts else label.replace("_", " ")
        spelt = spelling_in(prompt or "", label) or spelling_in(prompt or "", usual)
        found[label] = given[label].strip() if label in given else spelt or usual
    plain = [_plain(wording) for wording in found.values()]
    if len(classes) < 2 or "" in plain or len(set(plain)) < len(plain):
        now = ", ".join(f"{label}={wording!r}" for label, wording in found.items())
        raise InputError(f"Two or more labels are needed, each with its own wording, not {now}. Use --wording.")
    return found


def spelling_in(text: str, words: str) -> str | None:
    """How a text spells these words, outside braces and in any case, if it has them."""
    found = re.search(rf"(?<![\w{{]){re.escape(words)}(?![\w}}])", text, re.IGNORECASE)
    return found[0] if found and words else None


def listed(wordings: Sequence[str]) -> str:
    """Wordings as a prompt lists them: "a", "b" or "c". Each is quoted."""
    *others, last = (f'"{wording}"' for wording in wordings)
    return f"{', '.join(others)} or {last}"


def named_in(reply: str, wordings: Sequence[str]) -> int | None:
    """Which wording a reply gives: the one that it opens with and sets apart, or the only one that it affirms."""
    text = _plain(reply)
    places = {_plain(wording): place for place, wording in enumerate(wordings)}
    if UNKNOWN in places:
        places.setdefault("not enough information", places[UNKNOWN])
    either = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
    any_wording = rf"(?<!\w)({either})(?!\w)"
    opening = re.match(rf"\W*?{any_wording}[\"'”* ]*[.,:;!\n]", text)
    if opening and not re.match(rf"\W*((or|and)\W+)?{any_wording}", text[opening.end() :]):
        return places[opening[1]]
    affirmed = set()
    start = 0
    for found in re.finditer(any_wording, text):
        if not _NEGATED.search(text[start : found.start()]):
            affirmed.add(places[found[1]])
            start = found.end()  # the "not" of "not enough info" negates nothing
    return affirmed.pop() if len(affirmed) == 1 else None


def _plain(text: str) -> str:
    return re.sub(r"[ \t_-]+", " ", text.casefold()).strip()
