"""Benchmarks: racing what dispatch chooses, the rows that come of it, and their tables."""
