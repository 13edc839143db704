"""Finding the rows that are nearest to a row, a text or an image."""
