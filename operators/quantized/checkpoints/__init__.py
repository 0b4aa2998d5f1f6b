"""Quantised checkpoints: what their configs say, how their tensors lie, and loading them through transformers."""
