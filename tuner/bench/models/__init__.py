"""Whole steps of transformers models, with our kernels and without.

A `Case` names a step (`cases`). Each side of it (`ways`) has a process (`race`), which builds the step (`building`,
`steps`), and compiles, checks and times it (`side`).
"""
