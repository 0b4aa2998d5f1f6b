"""Quantised weights: making them, multiplying by them, and loading them from checkpoints."""
