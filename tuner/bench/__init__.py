"""Benchmarks: who races whom, the rows that come of it, and their tables."""
