"""The tables as GitHub's Markdown."""

import re

from tabulate import tabulate

from featurestore.reports.contents import Report
from featurestore.reports.lead import lead
from featurestore.reports.tables import Table, one_line

# Brackets and underscores are escaped only where they could be markup, so that the source stays readable.
_MARKUP = re.compile(r"[\\`*<|&~$]|(?<=\])[(\[:]|(?<![^\W_])_|_(?![^\W_])|(?<!\S)#")
_BLOCK_START = re.compile(r"^(\d*)([-+.)>\[])")


def to_markdown(report: Report) -> str:
    results, *others = map(_table, report.tables)
    notes = ["- " + _BLOCK_START.sub(r"\1\\\2", _text(note)) for note in (*report.warnings, *report.notes)]
    opening = _text("".join(text for text, _ in lead(report.runs)))
    blocks = [f"# {_text(report.title)}", opening, results, "\n".join(notes), *others]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _table(table: Table) -> str:
    grid = tabulate(
        [[_text(cell) for cell in row] for row in table.cells],
        [_text(header) for header in table.headers],
        tablefmt="pipe",
        colalign=["right" if numeric else "left" for numeric in table.numeric],
        disable_numparse=True,
    )
    return f"## {_text(table.title)}\n\n{table.caption}\n\n{grid}"


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text))
