"""From a reader's rows to a dataset: roles, labels, ids and downloads."""
