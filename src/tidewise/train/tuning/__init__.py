"""Searching for a model's settings, on Optuna."""
