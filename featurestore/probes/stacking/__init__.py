"""Stacking: cheap learners on each block of numbers, combined on predictions that leave whole groups out."""
