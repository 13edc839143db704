"""Recognise cells that are written in letters but are no text to embed: file names, dates and lists."""

import re
from collections.abc import Sequence

from featurestore.datasets import vocabulary

_LONGEST = 300
_FILE_ENDINGS = (
    "wav|mp3|flac|ogg|opus|m4a|aac|aiff?|wma|midi?|mp4|m4v|mov|avi|mkv|webm|wmv|flv|mpe?g|"
    "pdf|docx?|pptx?|xlsx?|txt|csv|tsv|jsonl?|xml|html?|npy|npz|pt|pkl|h5|mat|dcm|nii|svg|zip|gz"
)
_FILE = re.compile(
    rf"(.*[/\\])?(\S+ ){{0,4}}\S+\.({_FILE_ENDINGS})"  # a familiar ending
    r"|(?=.*[/\\_\d])[^\s@]+\.[a-z][a-z\d]{1,6}"  # any ending, where the name is no word
    r"|(\.{0,2}/|~/|[a-z]:[/\\]|\\\\|[a-z\d]+://)\S+"  # the start of a path
)
_FILE_COLUMN = re.compile(r"(.*[_.-])?(path|file|file_?name|filepath|fname|dir|folder)s?")
_MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?)"
)
_DATE_WORD = (
    rf"({_MONTH}|(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?"
    r"|st|nd|rd|th|of|at|[ap]\.?m|utc|gmt|[ecmp][sd]?t|ces?t|bst|t|z|[年月日])"
)
_DATE = re.compile(
    rf"(?=.*\d)([\d\s.,:/+'()-]|{_DATE_WORD}(?![a-z]))+"
    r"|\d\d?\.? (de )?[^\W\d]{3,10}\.? (de )?(19|20)\d\d([\s,]+[\d:]+)?"  # a month in another language
)
# The start of a list or an object as JSON or Python writes it. "[Serious] Why ...?" and "[deleted]" are neither.
_BRACKETED = re.compile(r"""\[\s*(["'\[\]{(]|(-?\d|[^\[\],]*,)[^\[\]]*\]\Z)|\{\s*["'}]|\(["']""")
_PROSE = re.compile(r"\w+ \w+ \w+")
_SEPARATOR = re.compile(r"\s*[|;,]\s*")


def other_content(name: str, cells: Sequence[str | bytes]) -> str | None:
    """What most of a column's cells hold in place of text, in words for a message. None if they are text."""
    if not cells:
        return None
    texts = [cell.lower() for cell in cells if isinstance(cell, str)]
    short = [text for text in texts if len(text) <= _LONGEST]

    def mostly(count: int) -> bool:
        return 2 * count > len(cells)

    if mostly(sum(map(is_binary, cells))):
        return "files that are not images"
    named_so = _FILE_COLUMN.fullmatch(name)
    if mostly(sum(bool(_FILE.fullmatch(text) or (named_so and " " not in text)) for text in short)):
        return "file names"
    lists = [text for text in texts if text.endswith(("]", "}", ")")) and _BRACKETED.match(text)]
    if name in vocabulary.TEXT:
        # Evidence may be a list of sentences, or of page numbers.
        prose = name == "text" or any(_PROSE.search(text[:_LONGEST]) for text in lists)
        return "lists" if mostly(len(lists)) and not prose else None
    if mostly(sum(bool(_DATE.fullmatch(text)) for text in short)):
        return "dates"
    if mostly(len(lists)) or (len(short) == len(cells) and _are_tags(short)):
        return "lists"
    return None


def is_binary(cell: str | bytes) -> bool:
    """Whether a cell holds bytes that are not UTF-8 text."""
    return isinstance(cell, bytes) and ("\ufffd" in cell[:64].decode(errors="replace")[:16] or b"\0" in cell[:64])


def _are_tags(texts: Sequence[str]) -> bool:
    """Whether cells such as joy|anger combine a few short names in many ways."""
    rows = [_SEPARATOR.split(text) for text in texts]
    tags = [tag for row in rows for tag in row]
    if 10 * sum(len(row) > 1 for row in rows) < len(rows) or any(tag.count(" ") > 2 for tag in tags):
        return False
    # In "Paris, France" each name has its place; a tag may stand anywhere.
    firsts = {row[0] for row in rows}
    return 3 * len(set(tags)) <= len(tags) and any(tag in firsts for row in rows for tag in row[1:])
