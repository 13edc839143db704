"""Faster forms of a network's attention and linear layers."""
