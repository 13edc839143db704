"""CSV and TSV, with any common separator."""

import importlib.util
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from types import ModuleType

from featurestore.datasets import limits
from featurestore.datasets.readers.header import SAMPLE, Record, find_header, from_grid, known_names, not_blank
from featurestore.datasets.readers.source import ReadOptions, Source, lines
from featurestore.errors import InputError

SEPARATORS = {"comma": ",", "tab": "\t", "semicolon": ";", "pipe": "|"}


def read(path: Path, options: ReadOptions) -> Source:
    separator = _given(options.separator) if options.separator else _find_separator(path, options)
    head = _head(path, options, separator)
    header = head[find_header(head, options)][1] if head else []
    spaced = len(header) > 1 and all(cell.startswith(" ") and not cell.endswith(" ") for cell in header[1:])
    return from_grid(path, _records(path, options, separator, spaced=spaced), options)


def _given(typed: str) -> str:
    separator = (SEPARATORS | {"\\t": "\t"}).get(typed, typed)
    if len(separator) != 1 or separator in '"\r\n':
        raise InputError(f"{typed!r} can't be the separator. Give one character, or one of {', '.join(SEPARATORS)}.")
    return separator


def _find_separator(path: Path, options: ReadOptions) -> str:
    fits = {name: _fit(_head(path, options, separator), options) for name, separator in SEPARATORS.items()}
    top = max(fits.values())
    best = [name for name, fit in fits.items() if fit == top]
    if path.suffix.lower() == ".tsv" and "tab" in best:
        return "\t"
    if len(best) > 1 and top[1]:
        raise InputError(f"{path} could be separated by {' or '.join(best)}. Say which, as in --separator {best[0]!r}.")
    return SEPARATORS[best[0]]


def _fit(head: list[Record], options: ReadOptions) -> tuple[int, float]:
    """How well a separator suits: the familiar names in the header, then the share of rows as wide as the header."""
    if not head:
        return 0, 0
    header, *rows = (cells for _, cells in head[find_header(head, options) :])
    share = (1 + sum(len(cells) == len(header) for cells in rows)) / len(head)
    return known_names(header, options.expected), share if len(header) > 1 and share > 0.3 else 0


def _head(path: Path, options: ReadOptions, separator: str) -> list[Record]:
    head: list[Record] = []
    with suppress(InputError):  # a wrong separator may cause it; the real pass reports the others
        records = not_blank(_records(path, options, separator, strict=False))
        head.extend(islice(records, SAMPLE + (options.header_row or 0)))
    return head


@cache
def _own_csv() -> ModuleType:
    """A private instance of the standard CSV parser. Its limit on a cell is module state, which the host shares."""
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(limits.CELL_CHARACTERS)
    return parser


def _records(
    path: Path, options: ReadOptions, separator: str, *, spaced: bool = False, strict: bool = True
) -> Iterator[Record]:
    csv = _own_csv()
    quote = '"' if options.quotes else None
    reader = csv.reader(
        lines(path, options), delimiter=separator, quotechar=quote, skipinitialspace=spaced, strict=strict
    )
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            problem = (
                f"a cell is over the limit of {limits.CELL_CHARACTERS:,} characters. Shorten it, or close its quote"
            )
        else:
            problem = 'a quoted cell does not end at its closing ". Write a " inside it as "", or give --no-quotes'
        raise InputError(f"{path}, line {line}: {problem}.") from error
