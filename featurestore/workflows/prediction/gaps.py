"""Rows that lack some of a run's features, for a classifier that answers from the others."""

from collections.abc import Iterator, Sequence

import numpy as np

from featurestore.engine.stored_recipe import Embedded
from featurestore.probes.inputs.blocks import Cells
from featurestore.util.arrays.matrices import blocks


def with_gaps(
    features: Sequence[Embedded], widths: Sequence[int], cells: Cells, ids: np.ndarray
) -> tuple[list[Embedded], np.ndarray, dict[str, str], dict[str, str]]:
    """Fill the features' gaps with NaN.

    Returns:
        The features, the rows that have any feature or text, why the others are skipped, and what those kept lack.
    """
    usable = np.zeros(len(ids), bool)
    for feature in features:
        usable[feature.positions] = True
    for column in cells.values():
        usable |= column != ""
    reasons = {name: reason for feature in reversed(features) for name, reason in feature.skipped.items()}
    partial = {name: reasons[name] for name in ids[usable].tolist() if name in reasons}
    skipped = {name: reasons.get(name, "it is empty") for name in ids[~usable].tolist()}
    positions = np.flatnonzero(usable)
    return [_filled(*each, positions) for each in zip(features, widths, strict=True)], positions, skipped, partial


def _filled(feature: Embedded, width: int, positions: np.ndarray) -> Embedded:
    def filled(wanted: np.ndarray) -> Iterator[np.ndarray]:
        for span in blocks(len(wanted), width):
            found = np.isin(wanted[span], feature.positions)
            vectors = np.full((len(found), width), np.nan, np.float32)
            if found.any():
                vectors[found] = np.concatenate(list(feature.blocks(wanted[span][found])))
            yield vectors

    return Embedded(positions, filled, {})
