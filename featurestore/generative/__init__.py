"""Baselines that ask a generative model for the label: as it is, or after fine-tuning."""
