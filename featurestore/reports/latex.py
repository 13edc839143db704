"""The tables as LaTeX floats, for a document that loads booktabs and graphicx."""

import re
from collections.abc import Sequence

from featurestore.reports.contents import Report
from featurestore.reports.tables import Row, Table, one_line

LINE_LETTERS = 40  # a longer cell wraps

_ESCAPES = str.maketrans(
    {letter: rf"\{letter}" for letter in "&%$#_{}"}
    | {letter: f"{{{letter}}}" for letter in "[]*"}  # after a line's end, they would be its options
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "²": r"\textsuperscript{2}",
        '"': r"\texttt{\char34}",
    }
)
_NAMES = ("#", "setup", "classifier")
_MAIN = ("answered", "val", "95% interval", "published", "vs best on val", "p")
_CAVEATS = ("scored on", "truncated", "without copies")
_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"


def to_latex(report: Report) -> str:
    results, *others = report.tables
    shown = [header for header in results.headers if header in (report.score.title, *_MAIN, *_CAVEATS)]
    # All the columns in one table would shrink past reading.
    main = Table(report.title, results.caption, _columns(results, [*_NAMES, *shown]))
    rest = [header for header in results.headers if header not in shown]
    detail = Table("Results in detail", "The same runs, in the same order.", _columns(results, rest))
    floats = [_float(main, [*report.warnings, *report.notes]), *map(_float, [detail, *others])]
    return "\n\n".join([r"% Needs \usepackage{booktabs,graphicx}", *floats]) + "\n"


def _columns(table: Table, headers: Sequence[str]) -> list[Row]:
    return [{header: row.get(header, "") for header in headers} for row in table.rows]


def _float(table: Table, notes: Sequence[str] = ()) -> str:
    numeric = table.numeric
    lines = [
        r"\begin{table*}[tp]",
        r"\centering\small\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{_text(table.title.rstrip('.'))}. {_text(table.caption)}}}\smallskip",
        _FIT,
        rf"\begin{{tabular}}{{{''.join('r' if each else 'l' for each in numeric)}}}",
        r"\toprule",
        " & ".join(map(_text, table.headers)) + r" \\",
        r"\midrule",
        *(" & ".join(map(_cell, row, numeric)) + r" \\" for row in table.cells),
        r"\bottomrule",
        r"\end{tabular}}",
        *(rf"\par\smallskip\parbox{{\linewidth}}{{\footnotesize {_text(note)}}}" for note in notes),
        r"\end{table*}",
    ]
    return "\n".join(lines)


def _cell(text: str, numeric: bool) -> str:
    if numeric:
        return re.sub(r"(?<!e)-(?=\d)", "$-$", _text(text))
    if len(text) > LINE_LETTERS and " " in text:
        return rf"\parbox[t]{{18em}}{{\raggedright {_text(text)}\strut}}"
    return _text(text)


def _text(text: str) -> str:
    """Escape text. Hyphens are parted too, since they would join into dashes."""
    return re.sub("-(?=-)", "-{}", one_line(text).translate(_ESCAPES))
