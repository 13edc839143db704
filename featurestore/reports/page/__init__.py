"""The report as a web page: its plots, the rows that it shows, and its templates."""
