"""Dividing rows among train, val and test, and keeping them there."""
