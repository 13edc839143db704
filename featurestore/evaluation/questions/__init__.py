"""The questions that follow a first score: how many labels, on which rows, and where it fails."""
