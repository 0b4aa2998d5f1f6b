"""Generates what the layouts determine, and joins it to the `.cuh` files."""
