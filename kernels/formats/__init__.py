"""Quantised weights: where each bit of a packed block lies, the parts that decode it, and packing by torch."""
