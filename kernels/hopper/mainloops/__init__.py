"""Main loops drain the stages into wgmma's accumulators."""
