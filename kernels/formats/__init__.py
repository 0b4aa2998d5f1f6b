"""Quantised weights: where each bit of a packed block lies, the parts that load and decode it, and packing by torch."""
