"""The paper's neural probe, and the loop that trains it or any torch module."""
