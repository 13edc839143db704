"""Setups: the rows and stored vectors behind a name such as `a:claim~a:image+table:party`."""

from featurestore.evaluation.setups.setup import Joined, Setup, count_truncated, side_by_side
from featurestore.evaluation.setups.terms import parse_setup

__all__ = ["Joined", "Setup", "count_truncated", "parse_setup", "side_by_side"]
