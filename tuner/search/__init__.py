"""Choosing which configs to measure: the ranked space, Optuna samplers over it, and one search."""
