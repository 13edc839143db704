"""Nearest rows: exactly, or through an index that knows its own recall."""

from featurestore.probes.neighbours.exact import nearest, nearest_in_blocks
from featurestore.probes.neighbours.metrics import Neighbours, checked_metric, distances, in_space

__all__ = ["Neighbours", "checked_metric", "distances", "in_space", "nearest", "nearest_in_blocks"]
