"""Schedulers share out tiles and k-tiles, and add up what a split of K leaves."""
