"""Warnings fail tests, so a test whose data provokes one of ours names it."""

import re

import pytest


def may_warn(*phrases):
    """A mark that lets through the `FstoreWarning`s that hold one of these phrases."""
    return pytest.mark.filterwarnings(*(f"ignore:.*{re.escape(each)}:featurestore.FstoreWarning" for each in phrases))
