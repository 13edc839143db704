"""Whether two features lie in one space, so that `~` may compare them."""

from featurestore.errors import InputError
from featurestore.evaluation.setups.terms import Pair
from featurestore.models.traits import Traits
from featurestore.store import Selection

PROJECTED = "projected"
SHARED_VIEWS = (PROJECTED, "sentence")  # trained for cosine, in one space for all of a model's towers


def check_one_space(pair: Pair, first: Selection, second: Selection) -> None:
    """Refuse a pair whose numbers plainly mean different things. Of imported vectors only the width is known."""
    if reason := _why_apart(pair, first, second):
        raise InputError(f"{pair} compares vectors of different spaces: {reason}")


def _why_apart(pair: Pair, first: Selection, second: Selection) -> str | None:
    if not (first.version.imported or second.version.imported):
        if first.version.recipe.get("weights") != second.version.recipe.get("weights"):
            return f"{pair.first.model} and {pair.second.model} are different models. Use one for both, or join by `+`."
        two_towers = _tower(first) != _tower(second)
        shared = first.view == second.view and first.view in SHARED_VIEWS
        one_projected = (first.view == PROJECTED) != (second.view == PROJECTED)
        if (two_towers and not shared) or one_projected:
            fixed = Pair(pair.first._replace(view=PROJECTED), pair.second._replace(view=PROJECTED))
            return f"they meet only in the view `projected`. Materialize with --pooling 'projected', and write {fixed}."
    if first.width != second.width:
        return f"one has {first.width:,} numbers and the other {second.width:,}. Join them by `+`."
    return None


def _tower(selection: Selection) -> str | None:
    """Which of its model's networks computed a feature."""
    traits = selection.version.settings.get("traits")
    return Traits.from_json(traits).tower_for(selection.dataset.kinds(selection.version.key.input)) if traits else None
