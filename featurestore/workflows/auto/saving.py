"""Keep a fitted stack as an ordinary run."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from featurestore.evaluation.leaks import Side, copies, repeated
from featurestore.evaluation.runs.arrays import WEIGHTS, pack
from featurestore.evaluation.runs.run import Run
from featurestore.evaluation.runs.saving import save_predictions
from featurestore.evaluation.setups import count_truncated
from featurestore.scores.metrics import count_labels, describe_counts
from featurestore.store import Store
from featurestore.workflows.auto.fitting import Fitted, Fitter
from featurestore.workflows.auto.offers import as_transform
from featurestore.workflows.auto.pool import Pool
from featurestore.workflows.auto.sources import StoredFeature

NAMED_MODELS = 4


def save(
    store: Store, fitter: Fitter, fitted: Fitted, stored: Sequence[StoredFeature], options: dict[str, Any], key: str
) -> Run:
    """Score the test rows, which is the first use of their labels, and save the run."""
    pool = fitter.pool
    model = fitted.model
    transform, sources = as_transform(model.offers)
    by_name = {each.name: each for each in stored}
    kept = [by_name[source.name] for source in sources]
    features = [entry for each in kept for entry in each.setup.describe(pool.splits)]
    weights = transform.to_arrays() | {f"model.{name}": each for name, each in model.stack.to_arrays().items()}
    split = pool.splits[-1]
    thresholds = [] if model.thresholds is None else model.thresholds.tolist()
    copied, overlap = _leaks(pool)
    left_out = _left_out(pool)
    return save_predictions(
        store,
        pool.dataset,
        kind="auto",
        classifier="auto",
        setup=_setup_name(stored),
        target=pool.target,
        target_column=pool.dataset.target,
        score=fitter.score,
        split=split,
        ids=pool.ids(fitted.scored),
        predicted=fitted.outputs.predicted,
        probabilities=fitted.outputs.probabilities,
        classes=pool.classes.tolist(),
        thresholds=dict(zip(pool.classes.tolist(), thresholds, strict=False)),
        versions=[version for each in kept for version in each.setup.versions(pool.splits)],
        files={WEIGHTS: pack(weights)},
        copied=copied,
        overlap=overlap,
        val=fitted.val,
        val_split=(pool.plan.val or pool.plan.train)[0],
        n_cut=max((count_truncated(each.rows[split].selections) for each in kept), default=0),
        key=key,
        features=features,
        precision="+".join(dict.fromkeys(str(each["precision"]) for each in features)) or None,
        protocol=pool.plan.protocol,
        train_split=pool.splits[0],
        options=options,
        settings={"blocks": len(model.offers)},
        details=_details(fitter, fitted),
        n_train=len(pool.labels),
        n_val=len(fitted.val.ids),
        left_out=left_out,
        notes=[*pool.plan.notes, *_notes(fitted, left_out)],
    )


def _setup_name(stored: Sequence[StoredFeature]) -> str:
    models = list(dict.fromkeys(each.name.model for each in stored))
    named = ", ".join(models) if len(models) <= NAMED_MODELS else f"{len(models):,} models"
    return f"auto({named or 'no model'})"


def _details(fitter: Fitter, fitted: Fitted) -> dict[str, Any]:
    """What carries the signal. The scores are held out, but of the rows that chose the blocks."""
    choice = fitted.model.choice
    combination = choice.combination
    spreads = combination.spreads()

    def alone(candidates: Sequence[Any]) -> float | None:
        probabilities = choice.alone(candidates)
        return None if probabilities is None else fitter.score_of(choice.rows.numbers, probabilities)

    kept = []
    for offer in fitted.model.offers:
        candidate = offer.candidate
        kept.append(
            {
                "name": candidate.name,
                "learners": [trial.kind for trial in combination.trials if trial.candidate is candidate],
                "share": spreads[candidate] / (sum(spreads.values()) or 1),
                "alone": alone([candidate]),
                "rows": int(choice.rows.having(candidate).sum()),
            }
        )
    return {
        "blocks": kept,
        "n_blocks": len(fitter.offers),
        "n_rows": len(choice.rows),
        "together": fitter.score_of(choice.rows.numbers, choice.held_out()),
        "without_models": alone([candidate for candidate, offer in fitter.offers.items() if not offer.sources]),
        "fitted_on": [split for split, _ in fitter.pool.by_split(np.arange(len(fitter.pool.labels)))],
    }


def _leaks(pool: Pool) -> tuple[np.ndarray, dict[str, int]]:
    """Which scored rows are copies of rows that were fitted, and how many repeat a cell of theirs, by column."""
    count = len(pool.test) or len(pool)
    copied = np.zeros(count, bool)
    shared = {column: np.zeros(count, bool) for column in pool.columns}
    for rows, fit, held in _sides(pool):
        copied[rows] |= copies(pool.dataset, pool.columns, fit, held)
        for column, found in repeated(pool.dataset, pool.columns, fit, held).items():
            shared[column][rows] |= found
    return copied, {column: int(found.sum()) for column, found in shared.items() if found.any()}


def _sides(pool: Pool) -> Iterator[tuple[np.ndarray | slice, Side, Side]]:
    """Some of the scored rows, rows that were fitted before they were scored, and those scored rows."""
    if pool.plan.test:
        yield from ((slice(None), side, pool.plan.test) for side in (pool.plan.train, pool.plan.val) if side)
        return
    split, positions = pool.plan.train
    for fold in np.unique(pool.folds.numbers):
        held = pool.folds.numbers == fold
        yield held, (split, positions[~held]), (split, positions[held])


def _left_out(pool: Pool) -> dict[str, dict[str, int]]:
    """The rows of train and test with no label or nothing to show, by class. Numbers and sets are too many to list."""
    found = {}
    for split in dict.fromkeys([pool.splits[0], pool.splits[-1]]):
        labels = np.delete(pool.dataset.rows(split).labels, pool.positions[split])
        if pool.target.task == "classes":
            found[split] = count_labels(labels)
        else:
            found[split] = dict(Counter("labelled" if label else "" for label in labels.tolist()))
    return {split: counts for split, counts in found.items() if counts}


def _notes(fitted: Fitted, left_out: dict[str, dict[str, int]]) -> Iterator[str]:
    if left_out:
        skipped = "; ".join(f"{split} {describe_counts(counts)}" for split, counts in left_out.items())
        yield f"Rows skipped for a missing vector or label: {skipped}."
    if fitted.model.choice.hurried:
        yield "The time ran out before every block and learner was tried. Raise --budget."
