"""Measuring in a child process, so that a kernel that traps or hangs costs one trial."""
