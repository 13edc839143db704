"""A run as a model that stays loaded, and answers rows that a program hands it."""
