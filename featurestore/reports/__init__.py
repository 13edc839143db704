"""Saved runs as a web page, or as Markdown, LaTeX or CSV tables."""
