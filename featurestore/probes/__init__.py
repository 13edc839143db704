"""Classifiers on stored vectors, the protocol that scores them, and the runs that they leave."""
