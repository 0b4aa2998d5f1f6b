"""Checking and timing on a GPU. A `Rig` does the work, inside the process that a `Worker` looks after."""
