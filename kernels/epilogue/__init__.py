"""Python functions of the accumulator, traced into programs that become device code."""
