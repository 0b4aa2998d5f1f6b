"""Checking and timing on a GPU. A `Harness` does the work, inside the process of a `SubprocessTimer`."""
