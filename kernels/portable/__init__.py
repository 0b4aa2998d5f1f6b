"""The portable family: mma.sync or FMA atoms behind a cp.async pipeline, for sm_80 and later."""
