"""From a column's cells to labels: which task they pose, and the one way to write each."""
