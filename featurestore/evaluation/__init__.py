"""The protocol that fits, chooses and scores classifiers on setups."""
