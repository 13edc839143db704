"""Working on arrays: joins, large matrices, strings, tokens and DataFrames."""
