"""What `auto` returns, and the few lines that explain it."""

import html
from collections.abc import Iterator
from dataclasses import dataclass

from featurestore.evaluation.runs.ranking import Evaluation
from featurestore.evaluation.runs.run import Run
from featurestore.evaluation.runs.summary import all_scores, number, summary
from featurestore.util.plain_text import printable

SIGNIFICANT = 0.05
WIDEST_NAME = 70


@dataclass(frozen=True, repr=False)
class AutoEvaluation(Evaluation):
    """An `Evaluation` whose first run is `auto`'s answer, whatever val says. The second is the plain joined setup."""

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n\n{self.explanation}"

    def _repr_html_(self) -> str:
        return f"{super()._repr_html_()}<pre>{html.escape(self.explanation)}</pre>"

    def _tables(self, style: str) -> Iterator[str]:
        from tabulate import tabulate

        for headers, rows in (summary(self.runs), all_scores(self.runs)):
            named = [printable(header.replace("best on val", "auto")) for header in headers]
            cells = [[_shortened(printable(cell)) for cell in row] for row in rows]
            yield tabulate(cells, named, style, disable_numparse=True)

    @property
    def explanation(self) -> str:
        """What carries the signal, and how far the answer is ahead of the plain setup."""
        from tabulate import tabulate

        run, *others = self.runs
        details = run.details
        rows = []
        for block in details["blocks"]:
            lacking = details["n_rows"] - block["rows"]
            learners = ", ".join(block["learners"]) + (f"; {lacking:,} rows lack it" if lacking else "")
            rows.append([_shortened(block["name"]), f"{block['share']:.0%}", number(block["alone"]), learners])
        table = tabulate(rows, ["block", "share", "alone", "learners"], disable_numparse=True)
        lead = f"Of {details['n_blocks']:,} blocks it keeps {len(rows):,}:"
        lines = [*_while_choosing(run), *(_against(run, plain) for plain in others)]
        return "\n".join([lead, "", table, "", *lines, f"The run is {run.id or 'not saved'}."])


def _while_choosing(run: Run) -> Iterator[str]:
    details = run.details
    together = f"On the {details['n_rows']:,} rows that chose them, they score {number(details['together'])} together."
    if not run.features:
        yield f"{together} No model is needed: the texts' words and lengths do as well."
    elif details["without_models"] is None:
        yield together
    else:
        yield f"{together} Words and lengths, with no model, score {number(details['without_models'])}."


def _against(run: Run, plain: Run) -> str:
    gap = plain.difference
    if gap is None:
        return f"It shares no test row with the plain {plain.classifier}."
    if not round(gap.value, 3):
        return f"On {gap.n_paired:,} test rows it is level with the plain {plain.classifier} in {run.scorer.title}."
    side = "ahead of" if run.scorer.merit(-gap.value) >= 0 else "behind"
    p_value = "p < 0.001" if gap.p_value < 0.001 else f"p = {gap.p_value:.3f}"
    doubt = "" if gap.p_value < SIGNIFICANT else ", which may be chance"
    return (
        f"On {gap.n_paired:,} test rows it is {abs(gap.value):.3f} {side} the plain {plain.classifier} "
        f"in {run.scorer.title}{doubt} ({p_value})."
    )


def _shortened(name: str) -> str:
    """Long names end alike or start alike, so the middle goes."""
    half = WIDEST_NAME // 2
    return name if len(name) <= WIDEST_NAME else f"{name[: half - 1]}…{name[-half:]}"
