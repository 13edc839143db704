"""The report's first paragraph: who leads, by how much, and whether that is more than luck."""

from collections.abc import Sequence

from featurestore.evaluation.runs.ranking import filters_of
from featurestore.evaluation.runs.run import Difference, Run
from featurestore.evaluation.runs.summary import decimal_places, number
from featurestore.reports.tables import method
from featurestore.scores.paired_test import SIGNIFICANT, is_clear

Words = tuple[str, bool]  # some text, and whether it is bold


def lead(runs: Sequence[Run]) -> list[Words]:
    """The paragraph for some ranked runs. Only those with as many shots and the same filters are rivals."""
    leader = runs[0]
    score = leader.scorer
    runs = [run for run in runs if run.shots == leader.shots and filters_of(run) == filters_of(leader)]
    tested = [run.difference for run in runs if run.difference]
    opening = "The best on val is " if tested and leader.val_score is not None else "Run 1 is "
    places = decimal_places(leader)
    low, high = (number(end, places) for end in leader.interval)
    words = [
        (opening, False),
        (leader.setup, True),
        (f" ({method(leader)}). On {_rows(leader)} its {score.title} is ", False),
        (number(leader.test_score, places), True),
        (f", with a 95% interval of {low} to {high}.", False),
    ]
    if not score.higher_is_better:
        words.append((" Lower is better.", False))
    if leader.score in leader.guessing:
        guess = "Guessing the mean" if leader.task == "regression" else "Guessing"
        words.append((f" {guess} scores {number(leader.guessing[leader.score], places)}.", False))
    if len(runs) > 1:
        words += _against_second(runs[1], places)
    if len(tested) > 1:
        words.append((_against_all(leader, tested), False))
    return words


def is_bold(gap: Difference | None) -> bool:
    """Whether a table stresses a difference."""
    return gap is not None and is_clear(gap.p_value, gap.interval)


def _rows(run: Run) -> str:
    split = "cross-validated" if run.test_split == run.train_split else run.test_split
    rows = f"{run.n_test:,} {split} rows"
    if run.n_groups and run.n_groups < run.n_test:
        rows += f" in {run.n_groups:,} group{'' if run.n_groups == 1 else 's'}"
    if run.n_cut:
        rows += f", {run.n_cut:,} of them truncated,"
    return rows


def _against_second(second: Run, places: int) -> list[Words]:
    name = f"run 2, {second.setup} ({method(second)})"
    gap = second.difference
    if gap is None:
        return [(f" It shares no test rows with {name}.", False)]
    merit = second.scorer.merit
    advantage = 0 - merit(gap.value)
    low, high = (number(end, places) for end in sorted(0 - merit(end) for end in gap.interval))
    p_value = "p < 0.001" if gap.p_value < 0.001 else f"p = {gap.p_value:.3f}"
    figures = f"its lead is {number(advantage, places)}, with an interval of {low} to {high} and {p_value}"
    verdict = "does not clearly beat"
    if is_bold(gap):
        verdict = "beats" if advantage > 0 else "loses to"
    return [(" On test it ", False), (verdict, True), (f" {name}: {figures}.", False)]


def _against_all(leader: Run, tested: Sequence[Difference]) -> str:
    clear = [leader.scorer.merit(gap.value) for gap in tested if is_bold(gap)]
    behind = sum(merit > 0 for merit in clear)
    sentence = f" At p < {SIGNIFICANT}, it is ahead of {len(clear) - behind} of the {len(tested)} compared with it"
    return sentence + (f", and behind {behind}." if behind else ".")
